"""The rope settings of a config.json, in the spellings of transformers 4 and 5 at once."""

from collections.abc import Mapping
from typing import Any

from enginecheck.examine.editing import edited, prefix, settings
from enginecheck.examine.examined import Examined
from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.registry import text_family
from enginecheck.lowering import Plan
from enginecheck.lowering.units.parts import Rotation
from enginecheck.program import Rope
from enginecheck.program.attributes import float32

_THETA, _SHARE, _ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
_OLD_NAMES = {"gpt_neox": {_THETA: "rotary_emb_base", _SHARE: "rotary_pct"}}  # what version 4 read instead
# Later families with a rope for each kind of layer have one spelling.
_LAYERED_IN_4 = {"gemma3", "gemma3_text", "olmo3"}


def rotations(plan: Plan | None) -> list[Rotation]:
    """Every use of rope in a plan."""
    return [part for step in (plan.steps if plan else ()) for part in step.unit.parts() if isinstance(part, Rotation)]


def _given(examined: Examined, key: str) -> Any:
    value = settings(examined).get(key)
    return text_family(str(examined.traced.family)).defaults.get(key) if value is None else value


def block(examined: Examined, rope: Rope, size: int, pinned: bool = False) -> dict[str, Any]:
    """Version 5's block for a model's one rope. A `pinned` one does not depend on max_position_embeddings."""
    found = dict(_given(examined, "rope_scaling") or _given(examined, "rope_parameters") or {})
    kind = found.pop("type", "default")
    kind = "longrope" if rope.scaling == "longrope" else found.get("rope_type", kind)
    if kind == "dynamic" and rope.scaling == "none" and pinned:
        found, kind = {}, "default"
    thetas = (found.get(_THETA), _given(examined, _THETA))
    # Hunyuan's alpha multiplies the stated theta.
    own = thetas[0] or thetas[1] if found.get("alpha") and not pinned else rope.theta
    theta = next((each for each in thetas if isinstance(each, int | float) and float32(each) == rope.theta), own)
    found |= {"rope_type": "default" if kind == "mrope" else kind, _THETA: theta}
    share = found.get(_SHARE, _given(examined, _SHARE))
    if rope.dims < size or share == 1:
        found[_SHARE] = share if share and int(size * share) == rope.dims else rope.dims / size
    if kind in ("llama3", "yarn", "longrope"):
        limit = _given(examined, "max_position_embeddings")
        found[_ORIGINAL] = _given(examined, _ORIGINAL) or found.get(_ORIGINAL) or limit
        if pinned and found.get("factor") is None:
            found["factor"] = limit / found[_ORIGINAL]
        if pinned and kind == "longrope" and found.get("attention_factor") is None:
            found["attention_factor"] = rope.magnitude  # version 4 would work it out from the limit
    return found


def spellings(new: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """The keys that say a block to both versions. Version 5 prefers rope_scaling, and then takes the outer theta."""
    outer = {key: new[key] for key in (_THETA, _SHARE) if key in new}
    outer |= {old: outer[key] for key, old in _OLD_NAMES.get(model_type, {}).items() if key in outer}
    old = {key: value for key, value in new.items() if key not in outer} | {"type": new["rope_type"]}
    if new["rope_type"] == "longrope" and _ORIGINAL in new:
        outer[_ORIGINAL] = new[_ORIGINAL]
        if model_type == "phi3":  # version 4 takes no key here but the type and the two lists
            del old["rope_type"], old[_ORIGINAL]
    plain = new["rope_type"] == "default" and "mrope_section" not in new
    return outer | {"rope_scaling": None if plain else old, "rope_parameters": dict(new)}


def _by_layer_type(examined: Examined) -> dict[str, Any]:
    """Version 4 had one scaling, for the layers without a window, and in Gemma 3 a second theta."""
    old, blocks = settings(examined).get("rope_scaling"), settings(examined).get("rope_parameters") or {}
    local = "rope_local_base_freq" if _given(examined, "rope_local_base_freq") else _THETA
    full, sliding = (
        {"rope_type": "default", _THETA: _given(examined, key), **(blocks.get(kind) or {})}
        for kind, key in ((FULL, _THETA), (SLIDING, local))
    )
    if old:
        full |= {"rope_type": old.get("type", "default"), **old}
    return {local: sliding[_THETA]} | spellings(full, "") | {"rope_parameters": {FULL: full, SLIDING: sliding}}


def with_both_spellings(examined: Examined) -> Examined | None:
    """None if it has both already, or unless its family has both and they give the very same program."""
    found, own = rotations(examined.plan), settings(examined)
    if examined.checkpoint.container == "gguf" or not found:
        return None
    blocks = _given(examined, "rope_parameters") or {}
    layered = FULL in blocks or SLIDING in blocks or _given(examined, "rope_local_base_freq")
    family = str(own.get("model_type"))
    choices = [] if layered else [spellings(block(examined, found[0].rope, found[0].size), family)]
    if {family, examined.traced.family} & _LAYERED_IN_4:
        choices.append(_by_layer_type(examined))
    for changes in choices:
        if all(own.get(key) == value for key, value in changes.items()):
            break
        after = edited(examined, {prefix(examined) + key: value for key, value in changes.items()})
        same = [each.rope for each in rotations(after.plan)] == [each.rope for each in found]
        read = any(key.startswith(f"{prefix(examined)}rope_") for key in after.traced.given)
        if same and read and len(after.findings.refusals) <= len(examined.findings.refusals):
            return after
    return None
