"""The rope settings of a config.json, in the spellings of transformers 4 and 5 at once."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.families.registry import text_family
from enginecheck.lowering import Plan
from enginecheck.lowering.units.parts import Rotation
from enginecheck.program import Rope
from enginecheck.program.attributes import float32
from enginecheck.writer.drafts import Draft

_THETA, _SHARE, _ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
_OLD_NAMES = {"gpt_neox": {_THETA: "rotary_emb_base", _SHARE: "rotary_pct"}}  # what version 4 read instead
_LAYERED_IN_4 = {
    "gemma3",
    "gemma3_text",
    "olmo3",
}  # later families with a rope for each kind of layer have one spelling


def rotations(plan: Plan | None) -> list[Rotation]:
    """Every use of rope in a plan."""
    return [part for step in (plan.steps if plan else ()) for part in step.unit.parts() if isinstance(part, Rotation)]


def _given(draft: Draft, key: str) -> Any:
    value = draft.settings.get(key)
    return text_family(str(draft.examined.traced.family)).defaults.get(key) if value is None else value


def block(draft: Draft, rope: Rope, size: int, pinned: bool = False) -> dict[str, Any]:
    """Version 5's block for a model's one rope. A `pinned` one does not depend on max_position_embeddings."""
    found = dict(_given(draft, "rope_scaling") or _given(draft, "rope_parameters") or {})
    kind = found.pop("type", "default")
    kind = "longrope" if rope.scaling == "longrope" else found.get("rope_type", kind)
    if kind == "dynamic" and rope.scaling == "none" and pinned:
        found, kind = {}, "default"
    thetas = (found.get(_THETA), _given(draft, _THETA))
    # Hunyuan's alpha multiplies the stated theta.
    own = thetas[0] or thetas[1] if found.get("alpha") and not pinned else rope.theta
    theta = next((each for each in thetas if isinstance(each, int | float) and float32(each) == rope.theta), own)
    found |= {"rope_type": "default" if kind == "mrope" else kind, _THETA: theta}
    share = found.get(_SHARE, _given(draft, _SHARE))
    if rope.dims < size or share == 1:
        found[_SHARE] = share if share and int(size * share) == rope.dims else rope.dims / size
    if kind in ("llama3", "yarn", "longrope"):
        limit = _given(draft, "max_position_embeddings")
        found[_ORIGINAL] = _given(draft, _ORIGINAL) or found.get(_ORIGINAL) or limit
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


def _by_layer_type(draft: Draft) -> dict[str, Any]:
    """Version 4 had one scaling, for the layers without a window, and in Gemma 3 a second theta."""
    old, blocks = draft.settings.get("rope_scaling"), draft.settings.get("rope_parameters") or {}
    local = "rope_local_base_freq" if _given(draft, "rope_local_base_freq") else _THETA
    full, sliding = (
        {"rope_type": "default", _THETA: _given(draft, key), **(blocks.get(kind) or {})}
        for kind, key in ((FULL, _THETA), (SLIDING, local))
    )
    if old:
        full |= {"rope_type": old.get("type", "default"), **old}
    return {local: sliding[_THETA]} | spellings(full, "") | {"rope_parameters": {FULL: full, SLIDING: sliding}}


def both_spellings(draft: Draft) -> Draft:
    """The draft with both spellings, where its family has both and they give the very same program."""
    found = rotations(draft.examined.plan)
    if draft.gguf or not found:
        return draft
    blocks = _given(draft, "rope_parameters") or {}
    layered = FULL in blocks or SLIDING in blocks or _given(draft, "rope_local_base_freq")
    family = str(draft.settings.get("model_type"))
    choices = [] if layered else [spellings(block(draft, found[0].rope, found[0].size), family)]
    if {family, draft.examined.traced.family} & _LAYERED_IN_4:
        choices.append(_by_layer_type(draft))
    for changes in choices:
        if all(draft.settings.get(key) == value for key, value in changes.items()):
            break
        after = draft.edited(changes)
        examined = after.examined
        same = [each.rope for each in rotations(examined.plan)] == [each.rope for each in found]
        read = any(key.startswith(f"{draft.prefix}rope_") for key in examined.traced.given)
        if same and read and len(examined.findings.refusals) <= len(draft.examined.findings.refusals):
            return after.noting("fix.rope", "write the rope settings in the spellings of transformers 4 and 5")
    return draft
