"""The values that a model's program implies for config keys that transformers ignores or has a default for."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from enginecheck.examine import editing
from enginecheck.examine.examined import Examined
from enginecheck.families.blocks.layers import FULL
from enginecheck.families.registry import text_family
from enginecheck.lowering import Plan
from enginecheck.lowering.units.attention import SelfAttention
from enginecheck.lowering.units.ffn import Experts
from enginecheck.lowering.units.parts import Rotation

_TIE = "tie_word_embeddings"
# Names for one value, beside a family's own aliases. An engine may read the one that transformers does not.
_SYNONYMS = (
    ("hidden_act", "hidden_activation"),
    ("sliding_window_pattern", "_sliding_window_pattern"),
    ("num_experts", "num_local_experts"),
    ("experts_per_token", "num_experts_per_tok"),
)


def implied_values(examined: Examined, named: Collection[str], classes: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Keys by their paths, each with a value to try. `classes` are those that the engine takes in `architectures`.

    First come the other names of the `named` ones, then the keys that the program shows, then the family's defaults.
    """
    config, prefix = examined.checkpoint.config or {}, editing.prefix(examined)
    yield from other_names(examined, named)
    for key, value in _shown(examined.plan, examined.traced.limit) if examined.plan else ():
        yield prefix + key, value
    defaults = text_family(str(examined.traced.family)).defaults
    for path in named:
        yield path, defaults.get(path.removeprefix(prefix))
    if "architectures" in named:
        endings = "ForConditionalGeneration" if prefix else ("ForCausalLM", "LMHeadModel")
        start = str(config.get("model_type"))[:3]
        for name in classes:
            if name.lower().startswith(start) and name.endswith(endings):
                yield "architectures", [name]


def other_names(examined: Examined, named: Collection[str]) -> Iterator[tuple[str, Any]]:
    """For each named key, the absent one of a pair of names for it, with the value of the one that is there."""
    own, prefix = editing.settings(examined), editing.prefix(examined)
    keys = {path.removeprefix(prefix) for path in named}
    for pair in (*text_family(str(examined.traced.family)).aliases.items(), *_SYNONYMS):
        for given, absent in (pair, pair[::-1]) if keys.intersection(pair) else ():
            if own.get(given) is not None and absent not in own:
                yield prefix + absent, own[given]
    kinds = own.get("layer_types")
    if keys & {"layer_types", "sliding_window_pattern"} and isinstance(kinds, list) and FULL in kinds:
        yield f"{prefix}sliding_window_pattern", kinds.index(FULL) + 1
    if prefix and _TIE in keys:  # engines differ in the level at which they read it
        tied = bool(examined.traced.tied_copy) or not any("lm_head" in name for name in examined.traced.tensors)
        yield from ((path, tied) for path in (_TIE, prefix + _TIE))


def same_model(old: Examined, new: Examined) -> bool:
    """Whether an edit of the config left the program as it was, and brought no new refusal or warning."""
    if not (old.plan and new.plan and old.plan.context == new.plan.context):
        return False
    grown = {*new.findings.refusals, *new.findings.warnings} - {*old.findings.refusals, *old.findings.warnings}
    return not grown and str(old.traced.graph) == str(new.traced.graph)


def _shown(plan: Plan, limit: int | None) -> Iterator[tuple[str, Any]]:
    yield "n_ctx", limit
    routings = [node.attrs["routing"] for node in plan.graph if "routing" in node.attrs]
    if routings:
        yield "scoring_func", routings[0].scoring
    parts = [(step.layer, part) for step in plan.steps for part in step.unit.parts()]
    yield "first_k_dense_replace", next((layer for layer, part in parts if isinstance(part, Experts)), None)
    if attention := next((unit for unit in plan.units if isinstance(unit, SelfAttention)), None):
        yield "head_dim", attention.q.size
        yield "num_key_value_heads", getattr(attention.k, "count", None)
    if rotation := next((part for _, part in parts if isinstance(part, Rotation)), None):
        yield "rotary_pct", rotation.rope.dims / rotation.size
