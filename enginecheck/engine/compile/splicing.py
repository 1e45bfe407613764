"""The calls by which a tower's rows enter a language model's step."""

from functools import partial
from typing import NamedTuple

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.lowering import Plan
from enginecheck.program.towers import Splice


class SpliceBuffers(NamedTuple):
    """What is filled before each step."""

    is_text: Buffer  # 1 for a token, and 0 for a picture's row
    rows: tuple[Buffer, ...]  # those rows, then DeepStack's; zeros for a token
    span: Buffer | None  # as in Attend


def splice_into(e: Emitter, plan: Plan, splice: Splice) -> list[Buffer]:
    """Make the emitter splice, as it comes to each place. Gives the buffers to fill."""
    embedded = plan.steps[0].output
    is_text, rows = e.buffer(1), [e.buffer(embedded.size()) for _ in range(1 + splice.deepstack)]

    def added(x: Buffer, to: Buffer) -> Buffer:
        return e.call(calls.Combine, x.width, x, to, "add")

    e.hooks[embedded] = lambda x: added(e.call(calls.Combine, x.width, x, is_text, "mul"), rows[0])
    ends = {step.layer: step.output for step in plan.steps}
    e.hooks.update({ends[layer]: partial(added, to=more) for layer, more in enumerate(rows[1:])})
    spans = [e.buffer(2, integer=True)] if splice.unmasked else []
    layers = embedded.tracer.layers
    e.spans.update({node: spans[0] for node in plan.graph if node.op == "attend" and layers[node] in splice.unmasked})
    return [is_text, *rows, *spans]


def splice_buffers(placed: list[Buffer], splice: Splice) -> SpliceBuffers:
    """Those buffers, once they have their slots."""
    return SpliceBuffers(placed[0], tuple(placed[1 : 2 + splice.deepstack]), placed[-1] if splice.unmasked else None)
