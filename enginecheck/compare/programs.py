"""Whether two plans are the same function of their weights.

The units are compared field by field. How a weight is stored (fused, transposed, permuted, minus one) is a view, and so
makes no difference; only its shape does.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from enginecheck.lowering import Plan
from enginecheck.lowering.admission import key_among
from enginecheck.lowering.units.attention import Borrowed, Heads
from enginecheck.lowering.units.base import Unit, leaf, name_of
from enginecheck.lowering.units.parts import Rotation
from enginecheck.lowering.units.stream import Embedding, Head
from enginecheck.program import TracedTensor as Node
from enginecheck.refusals.comparison import Difference
from enginecheck.refusals.features import features


def _keys_of(*codes: str) -> tuple[str, ...]:
    return tuple(key for code in codes for key in features()[code].keys)


_EPS = ("rms_norm_eps", "layer_norm_rms_epsilon", "norm_eps", *_keys_of("norm.layer"))
_ROPE = (
    *("rope_theta", "rope.freq_base", "rope_local_base_freq", "rope.freq_base_swa", "rotary_emb_base"),
    *_keys_of("rope.linear", "rope.partial", "rope.adjacent", "rope.magnitude", "attention.no-rope"),
)
_SHAPE = ("hidden_size", "embedding_length", "intermediate_size", "feed_forward_length", "head_dim", "key_length")

# What a field is called, by the end of its path, with the keys that can lie behind it. The longest end wins.
_FIELDS: dict[str, tuple[str, str, Sequence[str]]] = {
    "window": ("window", "sliding window", (*_keys_of("attention.sliding-window"), "layer_types")),
    "chunk": ("window", "attention chunk", _keys_of("attention.chunked")),
    "causal": ("attention", "causal mask", _keys_of("attention.bidirectional")),
    "SelfAttention.scale": ("attention", "score scale", _keys_of("attention.scale")),
    "LatentAttention.scale": ("attention", "score scale", ("mscale_all_dim", "yarn_log_multiplier")),
    "SelfAttention.softcap": ("attention", "cap on the scores", _keys_of("attention.softcap")),
    "temperature": ("attention", "query temperature", _keys_of("attention.temperature")),
    "late_norm": ("attention", "QK norm after rope", _keys_of("attention.qk-norm-after-rope")),
    "head_norm": ("attention", "QK norm", _keys_of("attention.qk-norm")),
    "clip": ("attention", "clip on queries, keys and values", _keys_of("attention.clip")),
    "count": (
        "shape",
        "number of heads",
        ("num_attention_heads", "num_key_value_heads", "head_count", "head_count_kv"),
    ),
    "rotation": ("rope", "rope", _ROPE),
    "Pool.tokens": ("structure", "pooling", ("pooling_mode", "pooling_type", "classifier_pooling")),
    "relative": ("attention", "relative positions", ("relative_attention", "pos_att_type")),
    "eps": ("epsilon", "norm epsilon", _EPS),
    "centered": ("structure", "norm's subtraction of the mean", ("architectures",)),
    "jitter": ("routing", "router's margin", ("router_jitter_noise",)),
    "activation": ("activation", "activation", _keys_of("activation.silu")),
    "scoring": ("routing", "router's scoring", ("scoring_func", "expert_gating_func")),
    "normalize": ("routing", "normalising of the experts' weights", _keys_of("experts.normalized")),
    "top": ("routing", "experts for each token", ("num_experts_per_tok", "expert_used_count", "top_k_experts")),
    "groups": ("routing", "groups of experts", _keys_of("experts.groups")),
    "keep": ("routing", "groups kept", ("topk_group", "expert_group_used_count")),
    "Routing.scale": ("routing", "scale on the experts' weights", _keys_of("experts.scale")),
    "limit": ("activation", "clamp in the experts", _keys_of("experts.clamped")),
    "Embedding.scale": ("scale", "embedding scale", _keys_of("embedding.scale")),
    "Branch.scale": ("scale", "residual scale", _keys_of("block.scale")),
    "Branch.input_scale": ("scale", "input scale", ("ssm_in_multiplier", "attention_in_multiplier")),
    "Linear.scale": ("scale", "scale on a projection", ("ssm_multipliers", "mlp_multipliers")),
    "Head.scale": ("scale", "logit scale", _keys_of("head.scale")),
    "Head.softcap": ("scale", "cap on the logits", _keys_of("head.softcap")),
    "rope_theta": ("rope", "rope's theta", ("rope_theta", "rope_parameters")),
    "TowerBlock.window": ("window", "window of patches", ("window_size", "fullatt_block_indexes")),
    "sources": ("structure", "projector's input", _keys_of("vision-tower.several-layers")),
    "stages": ("structure", "projector", ()),
    "feature_layer": ("structure", "feature layer", _keys_of("vision-tower.several-layers")),
    "merge_size": (
        "structure",
        "patches merged",
        ("spatial_merge_size", "scale_factor", "pooling_kernel_size", "mm_tokens_per_image"),
    ),
    "first_token": ("structure", "tokens dropped", ("vision_feature_select_strategy",)),
    "Pointwise.op": ("activation", "projector's activation", ("projector_hidden_act",)),
    "biases": ("bias", "bias", _keys_of("experts.bias")),
    "bias": ("bias", "bias", (*_keys_of("attention.bias"), *_keys_of("ffn.bias"))),
}
_NEGLIGIBLE_EPS = 1e-5
_FACTORS = ("scale", "input_scale", "factor", "table_scale", "projection_scale")  # each could be in a weight instead


@dataclass(frozen=True)
class Side:
    """One of the two programs. `read` gives the values of a small stored tensor."""

    plan: Plan
    gguf: bool
    keys: Collection[str]  # those that the checkpoint has, of the keys that were read
    read: Callable[[str], Sequence[float]]
    tied_copy: bool = False  # the head is stored, and equal to the embedding


@dataclass
class Compared:
    """`near` holds what differs by less than llama.cpp's own rounding, between a GGUF and a safetensors checkpoint."""

    differences: list[Difference] = field(default_factory=list)
    near: list[Difference] = field(default_factory=list)
    weights: dict[tuple[Node, Node], None] = field(default_factory=dict)  # those that stand in the same place
    lone_biases: list[tuple[int, Node]] = field(default_factory=list)  # that one side has, with that side's number
    orders: dict[Node, list[int]] = field(default_factory=dict)  # A's rows in the order of B's rope pairs


def compare_programs(a: Side, b: Side) -> Compared:
    """Every difference between two plans that were lowered for the same context, each with its layers."""
    walk = _Walk(a, b)
    places = [_places(side.plan) for side in (a, b)]
    depths = [len({layer for layer, _ in each} - {None}) for each in places]
    if depths[0] != depths[1]:
        walk.differ("shape", "number of layers", depths[0], depths[1], ("num_hidden_layers", "block_count", "n_layer"))
    for place in {**places[0], **places[1]}:
        walk.layer = place[0]
        if place[0] is None or place[0] < min(depths):
            walk.compare(places[0].get(place), places[1].get(place), ())
    walk.layer = None
    ties = [_tied(side) for side in (a, b)]
    if None not in ties and ties[0] != ties[1]:
        words = ["tied to the embedding" if tie else "its own matrix" for tie in ties]
        walk.differ("tying", "head", words[0], words[1], ("tie_word_embeddings",), certain=False)
    differences = _merged(walk.found)
    if any(each.code == "diff.scale" and not each.certain for each in differences):
        # A stream that is scaled as a whole needs another epsilon.
        differences = [replace(each, certain=False) if each.code == "diff.epsilon" else each for each in differences]
    return Compared(differences, _merged(walk.near), walk.weights, walk.lone_biases, walk.orders)


def _places(plan: Plan) -> dict[tuple[int | None, object], Unit]:
    places: dict[tuple[int | None, object], Unit] = {}
    counts: dict[tuple[int | None, type], int] = {}
    for step in plan.steps:
        kind = (step.layer, type(step.unit))
        counts[kind] = counts.get(kind, 0) + 1
        places[step.layer, (kind[1], counts[kind])] = step.unit
    return places


def _tied(side: Side) -> bool | None:
    first, last = side.plan.steps[0].unit, side.plan.steps[-1].unit
    if side.tied_copy or not isinstance(first, Embedding) or not isinstance(last, Head):
        return None
    return leaf(first.table) is leaf(last.projection.weight)


def _merged(found: Mapping[Difference, dict[int | None, None]]) -> list[Difference]:
    return [replace(each, layers=tuple(n for n in layers if n is not None)) for each, layers in found.items()]


class _Walk:
    def __init__(self, a: Side, b: Side) -> None:
        self.sides = a, b
        self.layer: int | None = None
        self.found: dict[Difference, dict[int | None, None]] = {}
        self.near: dict[Difference, dict[int | None, None]] = {}
        self.weights: dict[tuple[Node, Node], None] = {}
        self.lone_biases: list[tuple[int, Node]] = []
        self.orders: dict[Node, list[int]] = {}
        self._ropes: dict[tuple[Rotation, Rotation], bool] = {}

    def differ(
        self, code: str, what: str, a: Any, b: Any, names: Sequence[str], near: bool = False, certain: bool = True
    ) -> None:
        keys = [key for side in self.sides for name in names if (key := key_among(side.keys, (name,)))]
        # An absent key can be the cause too: llama.cpp's converter acts on `scoring_func`, and transformers does not.
        if not keys or names[0] == "scoring_func":
            keys = [*names[:1], *keys]
        found = Difference(f"diff.{code}", what, _words(a), _words(b), keys=tuple(dict.fromkeys(keys)), certain=certain)
        (self.near if near else self.found).setdefault(found, {})[self.layer] = None

    def compare(self, a: Any, b: Any, path: tuple[str, ...]) -> None:
        if isinstance(a, Node) and isinstance(b, Node):
            self._weights(a, b, path)
        elif isinstance(a, Rotation) and isinstance(b, Rotation):
            if (a, b) not in self._ropes:
                self._ropes[a, b] = self._same_rope(a, b)
            if not self._ropes[a, b]:
                self._fields_differ(a, b, path)
        elif isinstance(a, Embedding) and isinstance(b, Embedding) and a.skip_padding and self.sides[1].gguf:
            self.compare(_from_zero(a), b, path)
        elif isinstance(a, Embedding) and isinstance(b, Embedding) and b.skip_padding and self.sides[0].gguf:
            self.compare(a, _from_zero(b), path)
        elif isinstance(a, Borrowed) and isinstance(b, Borrowed):
            self.compare(a.node.tracer.layers.get(a.node), b.node.tracer.layers.get(b.node), (*path, "shared layer"))
        elif type(a) is type(b) and is_dataclass(a):
            if isinstance(a, Heads):
                self._pair_rows(a, b)
            for name, value in vars(a).items():
                self.compare(value, getattr(b, name), (*path, f"{type(a).__name__}.{name}"))
        elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            for pair in zip(a, b, strict=True):
                self.compare(*pair, path)
        elif not (math.isclose(a, b, rel_tol=1e-5) if isinstance(a, float) and isinstance(b, float) else a == b):
            self._fields_differ(a, b, path)

    def _pair_rows(self, a: Heads, b: Heads) -> None:
        """Scores are sums over a head, so Q and K may both store their rope's pairs in the other order."""
        if a.rotation and b.rotation and a.rotation.rope.adjacent != b.rotation.rope.adjacent:
            dims = a.rotation.rope.dims
            halves = [*range(0, dims, 2), *range(1, dims, 2)]
            head = [*(halves if a.rotation.rope.adjacent else sorted(range(dims), key=halves.__getitem__))]
            head += range(dims, a.size)
            order = [index * a.size + place for index in range(a.count) for place in head]
            self.orders |= {node: order for node in (a.projection.weight, a.projection.bias) if node}

    def _is_foldable(self, a: Any, b: Any, name: str) -> bool:
        """Whether other weights could make up for this difference."""
        if isinstance(a, Rotation) and isinstance(b, Rotation):
            return self._same_rope(replace(a, rope=replace(a.rope, adjacent=b.rope.adjacent)), b)
        if name in ("bias", "biases") and (lone := [(side, each) for side, each in enumerate((a, b)) if each]):
            self.lone_biases += lone
            return True
        return name in _FACTORS and all(each is None or isinstance(each, float) for each in (a, b))

    def _weights(self, a: Node, b: Node, path: tuple[str, ...]) -> None:
        if not a.constant:
            return
        ends = path[0] in ("Embedding.table", "Head.projection")
        if a.shape == b.shape or (ends and a.shape[1:] == b.shape[1:]):
            self.weights[a, b] = None
        if ends and a.shape[0] != b.shape[0]:
            self.differ(
                "vocabulary-size", "rows of the embedding and the head", a.shape[0], b.shape[0], ("vocab_size",)
            )
        if a.shape[ends:] != b.shape[ends:]:
            self.differ("shape", "shape of a weight", list(a.shape), list(b.shape), _SHAPE)

    def _fields_differ(self, a: Any, b: Any, path: tuple[str, ...]) -> None:
        last = path[-1] if path else "unit"
        ends = (
            last,
            last.rpartition(".")[2],
            *(step.rpartition(".")[2] for step in path[-2:-1] if "temperature" in step),
        )
        code, what, keys = next(
            (_FIELDS[end] for end in ends if end in _FIELDS), ("structure", ends[1].replace("_", " "), ())
        )
        small = last.endswith(".eps") and max(a, b) <= _NEGLIGIBLE_EPS * 1.001
        if small and last == "Routing.eps":
            return
        # llama.cpp has one GELU, a float16 table, and one epsilon, also for the inner norms that transformers fixes.
        inner = last in ("DeltaNet.eps", "KimiDelta.eps") or any(step.startswith("LatentAttention.") for step in path)
        near = (small and inner) or (last.endswith("activation") and {a, b} == {"gelu", "gelu_tanh"})
        near = near and self.sides[0].gguf != self.sides[1].gguf
        self.differ(code, what, a, b, keys, near, certain=not self._is_foldable(a, b, ends[1]))

    def _same_rope(self, a: Rotation, b: Rotation) -> bool:
        """Compares the frequencies, since one container may store them where the other has a formula."""
        if a.rope == b.rope and not (a.divisors or b.divisors):
            return True
        if (a.rope.dims, a.rope.adjacent) != (b.rope.dims, b.rope.adjacent):
            return False
        import numpy as np

        from enginecheck.program.positional import frequencies

        def turns(each: Rotation, side: Side, length: int) -> Any:
            name = name_of(each.divisors) if each.divisors else None
            stored = np.array(side.read(name), np.float32)[: each.rope.dims // 2] if name else None
            return frequencies(each.rope, stored, length)

        context = self.sides[0].plan.context or 1
        lengths = {min(length, context) for each in (a, b) for length in (1, each.rope.original + 1, context)}
        return math.isclose(a.rope.magnitude, b.rope.magnitude, rel_tol=1e-5) and all(
            np.allclose(turns(a, self.sides[0], length), turns(b, self.sides[1], length), rtol=2e-5, atol=1e-20)
            for length in lengths
        )


def _from_zero(unit: Embedding) -> Embedding:
    """RoBERTa's embedding without the positions of its padding, as conversion to GGUF stores it."""
    table = unit.positions and unit.positions.narrow(0, unit.offset, unit.positions.size(0) - unit.offset)
    return replace(unit, positions=table, offset=0, skip_padding=False)


def _words(value: Any) -> str:
    if isinstance(value, Unit):
        return value.describe()
    if isinstance(value, Node):
        return "stored"
    if isinstance(value, tuple):
        return " + ".join(map(_words, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
