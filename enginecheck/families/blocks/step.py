"""What Step 3.5's config says of each layer, in the publisher's spelling and in transformers'."""

from collections.abc import Mapping, Sequence
from typing import Any

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.blocks.rope import Rotary, block, from_block
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config

_HEADS = "num_attention_heads"


def _kinds(m: Builder, key: str, allowed: tuple[str, str]) -> Sequence[str] | None:
    """A list with an entry for each layer, which may go on through the draft layers."""
    c = m.config
    if c.get(key) is None:
        return None
    kinds, drafts = c.items(key), c.count("num_nextn_predict_layers")
    if len(kinds) not in (m.depth, m.depth + drafts) or any(kind not in allowed for kind in kinds[: m.depth]):
        raise c.invalid(key, f"a list of {m.depth} times {' or '.join(allowed)}")
    return kinds[: m.depth]


def layer_types(m: Builder) -> Sequence[str]:
    """Each layer's kind of attention."""
    return _kinds(m, "layer_types", (FULL, SLIDING)) or [FULL] * m.depth


def _entry(m: Builder, key: str, layer: int) -> Config:
    """One layer's entry of a list, under the list's key. The list may be longer than the model."""
    c = m.config
    if len(values := c.items(key)) <= layer:
        raise c.invalid(key, f"a list of {m.depth}")
    return Config({key: values[layer]}, {}, c.prefix)


def is_sparse(m: Builder) -> bool:
    """Whether the current layer has experts."""
    c, key = m.config, "moe_layers_enum"
    if kinds := _kinds(m, "mlp_layer_types", ("dense", "sparse")):
        return kinds[m.layer] == "sparse"
    if (listed := c.get(key)) is not None:
        numbers = [str(each).strip() for each in (listed.split(",") if isinstance(listed, str) else c.items(key))]
        if not all(each.isdecimal() and len(each) < 9 for each in numbers if each):
            raise c.invalid(key, "the numbers of layers, as a list or separated by commas")
        return m.layer in map(int, filter(None, numbers))
    return m.layer >= 3 if c.get(key := "moe_layer_freq") is None else _entry(m, key, m.layer).flag(key)


def limit(m: Builder, key: str) -> float | None:
    """The bound on the current layer's SwiGLU. Null and 0 mean none."""
    if not m.config.get(key):
        return None
    return _entry(m, key, m.layer).number(key, 0.0, least=0) or None


def query_heads(m: Builder, kind: str) -> int:
    """The number of the current layer's query heads. `per_layer_config` replaces the keys for the sliding layers."""
    c = m.config
    if c.given("per_layer_config"):
        if "layer heads" not in m.memo:
            m.memo["layer heads"] = _overridden_heads(m)
        return int(m.memo["layer heads"].get(m.layer, c.size(_HEADS)))
    other = Config(c.block("attention_other_setting"), {_HEADS: c.size(_HEADS)}, f"{c.prefix}attention_other_setting.")
    return c.size("num_sliding_attention_heads", other.size(_HEADS)) if kind == SLIDING else c.size(_HEADS)


def _overridden_heads(m: Builder) -> dict[int, int]:
    c, found = m.config, {}
    every = Config(c.block("per_layer_config"), {}, c.path("per_layer_config") + ".")
    for name in every.values:
        if not (name.isdecimal() and len(name) < 9 and int(name) < m.depth):
            raise c.invalid("per_layer_config", f"keyed by the numbers of the {m.depth} layers")
        if every.block(name).keys() - {_HEADS}:
            raise every.invalid(name, f"limited to {_HEADS}")
        found[int(name)] = Config(every.block(name), {_HEADS: c.size(_HEADS)}, every.path(name) + ".").size(_HEADS)
    return found


def rotary(m: Builder, kind: str, size: int) -> Rotary:
    """The rope of one kind of layer: its block in `rope_parameters` if every kind has one, or else the lists'."""
    c = m.config
    if ("rope", kind) not in m.memo:
        for key in ("partial_rotary_factor", "original_max_position_embeddings"):
            if c.given(key) and c.get(key) is not None:
                raise c.invalid(key, "inside a rope block in this family")
        blocks = c.block("rope_parameters")
        if all(isinstance(blocks.get(each), Mapping) for each in layer_types(m)):
            p = block(m, {"rope_theta": 10000.0, **blocks[kind]}, f"rope_parameters.{kind}", blocks[kind])
            p.outer = Config(blocks, {"truncate": True}, f"{c.prefix}rope_parameters.")
        else:
            scaling = c.block("rope_scaling") if kind == FULL else {}
            p = block(m, {**_listed(m, kind), **scaling}, "rope_scaling", scaling)
            p.outer = Config({}, {"truncate": True})
        m.memo["rope", kind] = from_block(m, p, size, partial=True)
    found: Rotary = m.memo["rope", kind]
    return found


def _listed(m: Builder, kind: str) -> dict[str, Any]:
    """transformers gives all layers of a kind the theta and the rotated share of the first."""
    c, layers = m.config, [layer for layer, each in enumerate(layer_types(m)) if each == kind]

    def first(key: str) -> float:
        values = [_entry(m, key, layers[0]).positive(key), *(c.items(key)[n] for n in layers if n < len(c.items(key)))]
        if any(value != values[0] for value in values):
            why = f"transformers takes {c.path(key)} from the first layer of each kind; other engines read them all"
            m.findings.warn("config.rope-key", why, c.path(key))
        return float(values[0])

    theta = first("rope_theta") if isinstance(c.get("rope_theta"), list) else c.positive("rope_theta")
    share = first("partial_rotary_factors") if c.get("partial_rotary_factors") else 1.0
    return {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": share}
