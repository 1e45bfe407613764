"""The values that a model's program implies for config keys that transformers ignores or has a default for."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families.registry import text_family
from enginecheck.lowering import Plan
from enginecheck.lowering.units.attention import SelfAttention
from enginecheck.lowering.units.ffn import Experts
from enginecheck.lowering.units.parts import Rotation


def implied_values(examined: Examined, named: Collection[str], classes: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Keys by their paths, each with a value to try. `classes` are those that the engine takes in `architectures`.

    First come the keys that the program shows, then the family's defaults for the `named` ones.
    """
    config = examined.checkpoint.config or {}
    prefix = "text_config." if isinstance(config.get("text_config"), Mapping) else ""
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
