"""What the builtin engine takes for a text encoder, which keeps nothing from one step to the next."""

from enginecheck.examine import footprint
from enginecheck.examine.sizing import Sizing
from enginecheck.lowering.caches import caches

# Each place in a step keeps the cache of the longest sequence that it has held, and the nth is at most 1/n of a step.
_STEPS_CACHED = 5


class EncoderSizing(Sizing):
    """Sequences take turns, so that the number of sessions changes nothing."""

    def cache(self, context: int, sessions: int, devices: int) -> int:
        return 0

    def working(self, context: int, sessions: int, devices: int) -> int:
        """A step's buffers, the keys and values of one layer, and the head's rows."""
        step, graph = max(context, footprint.PACKED_TOKENS), self.plan.graph
        position = footprint.position_bytes(set(caches(self._nodes, self.is_float)), self._is_rounded)
        # Disentangled attention projects each layer's table of distances once, and multiplies every token by it.
        tables = [table for node in graph if node.op == "attend" for table in node.inputs[5:] if table]
        projected = sum(4 * table.size(0) * table.size(1) * table.size(2) for table in tables)
        by_token = sum(4 * table.size(0) * table.size(1) for table in tables[:2])
        cached = position * (step + (_STEPS_CACHED - 1) * footprint.PACKED_TOKENS)
        tail = 4 * footprint.TAIL_ROWS * graph.output.size()
        return super().working(step, sessions, devices) + cached + projected + step * by_token + tail
