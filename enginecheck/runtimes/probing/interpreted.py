"""A twin of a known family, with the reference interpreter."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from enginecheck.examine.examined import Examined
from enginecheck.families import choosing, trace_checkpoint
from enginecheck.loader.formats.blocks import decode
from enginecheck.loader.weights import Weights
from enginecheck.program import Graph, Rope
from enginecheck.program.canonical import canonical
from enginecheck.program.interpreter import steps
from enginecheck.program.positional import frequencies
from enginecheck.program.reference import OPS, Array
from enginecheck.refusals import Findings, Program
from enginecheck.runtimes.probing.agreement import Logits, ProbeInput
from enginecheck.runtimes.probing.edits import Edit, KeyPath, Values, applied, leaves
from enginecheck.runtimes.probing.subjects import UNVERIFIED, Subject
from enginecheck.runtimes.twins import NoTwin, write_twin
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import float_bytes, stored
from enginecheck.writer.writers import write_gguf

_LONG = 512  # tokens from which attention is computed one head at a time
_OPTIONAL_TENSORS = ("bias", "sinks")


class Interpreted(Subject):
    """Raises NoTwin."""

    reference = "the reference interpreter"

    def __init__(self, source: Examined, scratch: Path, tokenizer: bool, keep: Sequence[str] = ()) -> None:
        self.scratch, self._source, self._tokenizer, self._keep = scratch, source, tokenizer, keep
        # One token would leave nothing to decode.
        longer = replace(source, options=replace(source.options, context=2)) if source.options.context == 1 else source
        twin = write_twin(longer, self.new_folder(), keep=keep, tokenizer=tokenizer)
        self.path, self.ids, self.prefix, self._twin = Path(twin.path), twin.ids, twin.prefix, twin.examined
        self.config, self.real = self._twin.checkpoint.config or {}, source.checkpoint.config or {}
        self.context = source.options.context or source.traced.limit or 1
        self.parameters, self.real_parameters = self._twin.model().parameters, source.model().parameters
        unreached = [f"the twin's input is too short to reach {code}" for code in twin.unreached]
        self.faults = [*twin.waived, *(Program(why, code=UNVERIFIED) for why in unreached)]
        self._weights = Weights(self._twin.checkpoint)
        self._gguf = self._twin.checkpoint.container == "gguf"
        self._graph = _required(self._twin.traced.graph)
        self.heads = sum(int(node.shape[-2]) for node in self._graph if "mask" in node.attrs)
        self.routed = any(node.op == "route" for node in self._graph)
        self._plain: dict[tuple[ProbeInput, int], Logits] = {}
        self._last: tuple[object, Graph | None] = None, None

    def keeping(self, keys: Sequence[str]) -> Self | None:
        with suppress(NoTwin):
            return type(self)(self._source, self.scratch, self._tokenizer, [*self._keep, *keys])
        return None

    def _edited(self, edits: Sequence[Edit]) -> Graph | None:
        if not edits:
            return self._graph
        if self._last[0] != list(edits):
            graph = _traced(self._twin, applied(self.config, edits))
            fits = graph and graph.weights.items() <= self._graph.weights.items()
            self._last = list(edits), graph if fits else None
        return self._last[1]

    def program(self, edits: Sequence[Edit]) -> Hashable | None:
        graph = self._edited(edits)
        others = frozenset(each.path for each in edits if each.kind != "key")
        return graph and (hash(_spelled_out(graph, len(self.ids))), others)

    def logits(self, feed: ProbeInput, edits: Sequence[Edit] = ()) -> Logits | None:
        if not (graph := self._edited(edits)):
            return None
        feed = feed if rope_switches(graph) else ProbeInput(feed.ids)
        is_plain = tuple(edits) == self.near
        if is_plain and (key := (feed, len(edits))) in self._plain:
            return self._plain[key]
        rope = partial(cached_rope, prefix=feed.prefix, swapped=any(each.kind == "pairs" for each in edits))
        ops: dict[str, Callable[..., Any]] = {**OPS, "rope": rope}
        if len(feed.ids) > _LONG:
            ops["attend"] = _attend_by_head
        if any(each.kind == "rounding" for each in edits):
            ops["scale"] = partial(_scale, rounded=_embedding_scales(graph))
        values = _Values(self._weights, feed.ids, tuple(each.key for each in edits if each.kind == "tensors"))
        with np.errstate(all="ignore"):
            found = next(value for node, value in steps(graph, values, ops=ops) if node is graph.output)
        if is_plain:
            self._plain[key] = found
        return found

    def matters_from(self, edits: Sequence[Edit]) -> int | None:
        ours, theirs = _required(self._source.traced.graph), _traced(self._source, applied(self.real, edits, True))
        if not theirs or any(each.kind != "key" for each in edits):
            return 1
        limit = max(self.context, self._source.traced.limit or 1)
        lengths = sorted({1, *(each + 1 for graph in (ours, theirs) for each in _thresholds(graph) if each < limit)})
        return next((each for each in lengths if _spelled_out(ours, each) != _spelled_out(theirs, each)), None)

    def thresholds(self) -> Collection[int]:
        originals = [value for path, value in leaves(self.real) if "original_" in path[-1] and path in self.changed]
        return {*_thresholds(_required(self._source.traced.graph)), *(each for each in originals if type(each) is int)}

    def switches(self) -> Collection[int]:
        return rope_switches(self._graph)

    def defaults(self) -> Mapping[KeyPath, Any]:
        return self._defaults

    @cached_property
    def _defaults(self) -> Mapping[KeyPath, Any]:
        if self._gguf:
            return {}
        config = choosing.choose(str(self._twin.traced.family), self.config, Findings()).config
        start = tuple(filter(None, config.prefix.split(".")))
        values = {"rope_theta": 10000.0, **config.defaults}
        return {(*start, key): value for key, value in values.items() if not isinstance(value, Mapping)}

    def other_edits(self) -> Sequence[Edit]:
        names = [tuple(name.split(".")[-2:]) for name in self._graph.weights if name.endswith(_OPTIONAL_TENSORS)]
        ends = dict.fromkeys([*(name[-1:] for name in names), *(name for name in names if not name[0].isdigit())])
        rounding = [Edit(("embedding",), kind="rounding")] if _embedding_scales(self._graph) else []
        return [*rounding, *(Edit(end, kind="tensors") for end in ends), Edit(("rope",), kind="pairs")]

    def variant(self, edits: Sequence[Edit]) -> Path:
        if not self._gguf:
            return super().variant(edits)
        checkpoint, path = self._twin.checkpoint, self.new_folder().with_suffix(".gguf")
        tensors = {name: stored(self._weights, name, info) for name, info in checkpoint.tensors.items()}
        draft = Draft(self._twin, self.config, checkpoint.types, tensors)
        write_gguf(path, draft.with_keys({each.key: each.value for each in edits}), lambda *_: None)
        return path


class _Values:
    """The interpreter's inputs. Tensors whose names have one of the `zeroed` ends are as good as absent."""

    def __init__(self, weights: Weights, ids: Sequence[int], zeroed: tuple[str, ...]) -> None:
        self._weights, self._ids, self._zeroed = weights, np.array(ids), zeroed

    def __getitem__(self, name: str) -> Array:
        if name == "ids":
            return self._ids
        values = self._weights.array(name)
        if name.endswith(self._zeroed):
            values[...] = -np.inf if name.endswith("sinks") else 0
        return values


def _required(graph: Graph | None) -> Graph:
    if graph is None:
        raise ValueError("a checkpoint with no program has no twin")
    return graph


def _traced(examined: Examined, config: Values) -> Graph | None:
    checkpoint = replace(examined.checkpoint, config=config, findings=Findings())
    return trace_checkpoint(checkpoint, examined.options.context, config_only=True).graph


def _spelled_out(graph: Graph, length: int) -> Hashable:
    """Equal for two programs that are the same function of `length` tokens."""
    ropes: dict[Rope, Hashable] = {}

    def plain(value: Any) -> Hashable:
        if isinstance(value, Rope) and value not in ropes:
            turns = (frequencies(value, None, each).tobytes() for each in (1, length))
            ropes[value] = value.adjacent, value.magnitude, *turns
        return ropes[value] if isinstance(value, Rope) else value

    graph = canonical(graph, length)
    numbers = {node: number for number, node in enumerate(graph)}
    return tuple((node.op, *map(plain, node.attrs.values()), *map(numbers.get, node.inputs)) for node in graph)


def rope_switches(graph: Graph) -> set[int]:
    ropes = {node.attrs["rope"] for node in graph if node.op == "rope"}
    return {rope.original for rope in ropes if rope.scaling in ("dynamic", "longrope")}


def _thresholds(graph: Graph) -> set[int]:
    masks = {node.attrs["mask"] for node in graph if "mask" in node.attrs}
    heats = {node.attrs["temperature"] for node in graph if node.op == "temperature"}
    spans = {span for mask in masks for span in (mask.window, mask.chunk) if span}
    spans |= {node.attrs["top"] * node.attrs["ratio"] for node in graph if node.op == "select"}
    return spans | rope_switches(graph) | {each.length - each.offset for each in heats}


def _embedding_scales(graph: Graph) -> set[float]:
    return {node.attrs["factor"] for node in graph if node.op == "scale" and node.inputs[0].op == "embed"}


def _scale(x: Array, factor: float, rounded: Collection[float]) -> Array:
    if factor in rounded:
        factor = decode("BF16", float_bytes(np.full((1, 1), factor, np.float32), "BF16"), 1).item()
    return np.asarray(OPS["scale"](x, factor))


def cached_rope(x: Array, divisors: Array | None, rope: Rope, prefix: int | None, swapped: bool) -> Array:
    """A cached key keeps the rotation of the length at which it was fed."""
    rope = replace(rope, adjacent=rope.adjacent != swapped)
    if prefix is None or rope.scaling not in ("dynamic", "longrope"):
        return np.asarray(OPS["rope"](x, divisors, rope))
    out = np.empty_like(x)
    for end in range(x.shape[-3], prefix - 1, -1):
        out[..., :end, :, :] = OPS["rope"](x[..., :end, :, :], divisors, rope)
    return out


def _attend_by_head(q: Array, k: Array, v: Array, sinks: Array | None, **attrs: Any) -> Array:
    """The scores of a long input would not fit in memory for all heads at once."""
    group, slopes, heads = q.shape[-2] // k.shape[-2], attrs.pop("slopes", ()), []
    for at in range(q.shape[-2]):
        own = q[..., [at], :], k[..., [at // group], :], v[..., [at // group], :]
        heads.append(OPS["attend"](*own, None if sinks is None else sinks[[at]], slopes=slopes[at : at + 1], **attrs))
    return np.concatenate(heads, -2)
