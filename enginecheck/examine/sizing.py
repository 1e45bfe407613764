"""`Sizing`: what one engine takes for one model, as a function of the context, the sessions and the devices.

This base class is the builtin engine's. Another engine has a subclass in `runtimes/<engine>/memory.py`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from enginecheck.examine import footprint
from enginecheck.examine.examined import Examined
from enginecheck.examine.parts import parts_bytes
from enginecheck.families.config import MOST
from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.types import FLOATS, GGML_BY_NAME, SPECIALISED
from enginecheck.lowering import Plan, Target
from enginecheck.lowering.admission import roles
from enginecheck.lowering.caches import caches, is_cross, sliding_caches, state_size, windows
from enginecheck.program import Graph, TracedTensor
from enginecheck.program.shapes import volume
from enginecheck.program.task import TRANSCRIBE
from enginecheck.refusals import Program, Refusal

_LIVE = 3  # buffers of one width that a step holds at once
# As measured by `python -m benchmarks.engine FOLDER memory`.
_RUNTIME = 30 << 20  # NumPy and the engine's own code
_TOKENIZER = 4 << 20  # its libraries
_TOKEN_BYTES = 550  # one entry of a parsed vocabulary


class Sizing:
    """Every figure is in bytes, on the fullest device. `limit` is the memory of a device, if it was given."""

    engine = "builtin"
    most_devices = 1
    budget = 100  # the percentage of a device that the engine uses

    def __init__(self, examined: Examined, plan: Plan, target: Target) -> None:
        self.examined, self.plan, self.target = examined, plan, target
        self.limit = min(filter(None, (examined.options.memory_limit, target.limits.get("memory"))), default=None)

    @property
    def kv_dtypes(self) -> Sequence[str]:
        """The types that its cache can have for this model, the default first."""
        return ("f16",) if self._is_rounded and not self.examined.parts else ("f32",)

    @property
    def kv_dtype(self) -> str:
        """The type that was asked for, if the engine has it, or else the default."""
        asked = self.examined.options.kv_dtype
        return asked if asked and asked in self.kv_dtypes else self.kv_dtypes[0]

    @property
    def most_sessions(self) -> int:
        """The most that the engine would take at once, if there were memory."""
        return MOST

    @property
    def longest(self) -> int:
        """The longest context that the engine would take, if there were memory."""
        return self.examined.traced.limit or self.plan.context or 0

    def unsplittable(self, devices: int) -> list[Refusal]:
        """What keeps this many devices from sharing the model."""
        if devices <= self.most_devices:
            return []
        most = f"at most {self.most_devices} devices" if self.most_devices > 1 else "one device"
        why = f"the memory of {self.engine} is known for {most}, not for {devices:,}"
        return [Program(why, code="limit.devices", key="--tensor-parallel")]

    def bounds(self, devices: int) -> tuple[str, ...]:
        """The parts whose figures are only bounds."""
        return ()

    def weights(self, devices: int) -> int:
        """The weights, as the engine holds them."""
        return self.stored_bytes + self.parts[0] + self._widening

    def cache(self, context: int, sessions: int, devices: int) -> int:
        """The KV caches and the recurrent states."""
        source = max((plan.context or 0 for _, plan in self.examined.parts), default=0)
        source = source if self.examined.traced.task == TRANSCRIBE else min(source, context)
        across = footprint.position_bytes(caches(filter(is_cross, self._nodes), self.is_float))
        window, sliding = self._sliding
        step = max(footprint.step_tokens(context), self._picture_tokens)
        dropped = max(context - footprint.sliding_positions(window, step), 0)
        return sessions * (self._position * context - sliding * dropped + across * source + self._states)

    def working(self, context: int, sessions: int, devices: int) -> int:
        """A step's buffers, the tokenizer and the engine's code."""
        generates = self.examined.traced.generates or self.examined.parts  # an encoder takes one step
        step = min(context, footprint.native_step_tokens(self.plan.graph)) if generates else context
        # A long step keeps a copy of the states, in case it is interrupted.
        fixed = _RUNTIME + self._states + self.tokenizer + self.parts[1]
        return fixed + step * footprint.row_bytes(self.widths, self._is_rounded)

    @cached_property
    def parts(self) -> tuple[int, int]:
        """The weights and the buffers of the streams beside the main one, such as a vision tower."""
        plans = [plan for _, plan in self.examined.other_parts(self.target)]
        return parts_bytes(self.plan, plans, self.examined.traced.tensors)

    @cached_property
    def float_bytes(self) -> int:
        """What a value takes that is not stored."""
        return 4 if self.examined.setting("dtype", "torch_dtype") == "float32" else 2

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo] | None:
        """Those that are stored. A config alone is sized by its scheme, and gives None if its size is not known."""
        checkpoint = self.examined.checkpoint
        if checkpoint.tensors or checkpoint.container != "safetensors":
            return self.examined.traced.tensors
        from enginecheck.loader.formats.sizes import declared_sizes

        return declared_sizes(checkpoint, *matrices(self.plan.graph), self.float_bytes)

    @cached_property
    def stored(self) -> dict[str, int]:
        """The bytes of each weight in the files."""
        tensors, size = self.tensors or {}, self.float_bytes
        shapes = self.plan.graph.weights.items()
        return {name: tensors[name].nbytes if name in tensors else size * volume(shape)[0] for name, shape in shapes}

    @cached_property
    def stored_bytes(self) -> int:
        """Their sum."""
        return sum(self.stored.values())

    def is_float(self, name: str) -> bool:
        """Whether a weight is stored as plain floats."""
        info = (self.tensors or {}).get(name)
        return info is None or info.format in FLOATS

    @property
    def tokenizer(self) -> int:
        """What a parsed tokenizer takes."""
        return _TOKENIZER + _TOKEN_BYTES * (self.examined.traced.vocabulary or 0) if self.examined.has_tokenizer else 0

    @cached_property
    def widths(self) -> list[int]:
        """The values for each token in the buffers that a step holds at once, but for the logits."""
        widths = Counter([width for node in self._nodes for width in _widths(node)])
        return [width for width, count in widths.items() for _ in range(min(count, _LIVE))]

    @cached_property
    def _nodes(self) -> list[TracedTensor]:
        end = self.plan.steps[-1].input.depth if self.plan.steps else 0
        return [node for node in self.plan.graph if 0 < node.depth <= end and node.op != "reshape"]

    @cached_property
    def _widening(self) -> int:
        """What the native backend's form of a quantisation scheme takes beyond the stored one."""
        infos = [info for info in map((self.tensors or {}).get, self.stored) if info and info.parts is not None]
        if not infos:
            return 0
        from enginecheck.examine.native_formats import widening

        return widening(infos)

    @cached_property
    def _is_rounded(self) -> bool:
        if self.examined.options.precision == "fast":
            return True
        tensors = self.tensors or {}
        infos = [tensors.get(names[0]) for role, names, _ in roles(self.plan.graph) if role == "matrix"]
        return any(format in GGML_BY_NAME for format in {info.format for info in infos if info}.difference(FLOATS))

    @cached_property
    def _position(self) -> int:
        own = (node for node in self._nodes if not is_cross(node))
        return footprint.position_bytes(caches(own, self.is_float), self._is_rounded and not self.examined.parts)

    @cached_property
    def _sliding(self) -> tuple[int, int]:
        """The window that the sliding caches keep, and their share of `_position`."""
        nodes = self._nodes if self.examined.traced.generates and not self.examined.parts else []
        shapes = sliding_caches(nodes, self.is_float)
        return max(windows(nodes).values(), default=0), footprint.position_bytes(shapes, self.kv_dtype == "f16")

    @cached_property
    def _picture_tokens(self) -> int:
        """The most that see each other, and so take one step."""
        programs = (tower.on(self.target).program for tower in self.examined.towers)
        return max((program.splice.longest for program in programs if program), default=0)

    @cached_property
    def _states(self) -> int:
        return 4 * sum(map(state_size, self._nodes))


def held_tensors(examined: Examined) -> Mapping[str, TensorInfo]:
    """The tensors whose formats a target must read. Of a config alone, those that it declares in a special scheme."""
    checkpoint = examined.checkpoint
    if checkpoint.tensors or checkpoint.container != "safetensors" or not examined.plan:
        return examined.traced.tensors
    from enginecheck.loader.formats.sizes import declared_sizes

    declared = declared_sizes(checkpoint, *matrices(examined.plan.graph), 2) or {}
    return {name: info for name, info in declared.items() if info.format in SPECIALISED}


def matrices(graph: Graph) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """The shape of each weight that a scheme could quantise, and the names of the embeddings among them."""
    uses = [(role, name) for role, names, _ in roles(graph) if role != "vector" for name in names]
    shapes = {name: tuple(map(int, graph.weights[name])) for _, name in uses}
    return shapes, [name for role, name in uses if role == "embedding"]


def _widths(node: TracedTensor) -> list[int]:
    if node.op == "experts":
        picks, up = node.inputs[1].attrs["routing"].top, node.inputs[3]
        return [*[picks * up.size(1)] * _LIVE, picks * up.size(2), up.size(2)]
    if node.op == "latent_attend":
        return [*[node.size(-2) * node.inputs[2].size()] * _LIVE, volume(node.shape)[0]]
    return [volume(node.shape)[0]]
