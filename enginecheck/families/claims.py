"""`as_family`: the user's claim that a checkpoint of an unknown type computes what a known family does."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from enginecheck.families import classes
from enginecheck.families.accounts import keys
from enginecheck.families.builder import Builder
from enginecheck.families.family import Wrapper
from enginecheck.families.registry import ENCODERS, FAMILIES, OTHERS, declaration
from enginecheck.loader import Checkpoint
from enginecheck.refusals import Findings, Program
from enginecheck.refusals.words import shown

# transformers' own switches. A model's own code may act on any other output_* key, as Grok's does.
_OUTPUT_SWITCH = re.compile(r"output_(attentions|hidden_states|past|router_logits|scores)")


@cache
def transformers_types() -> frozenset[str]:
    """Every `model_type` of transformers 5.27.1, as `python -m fixtures.transformers_types` wrote them."""
    return frozenset(json.loads(Path(__file__).with_name("transformers_types.json").read_bytes()))


def parse_family(name: object) -> str:
    """Raises ValueError unless it is the `model_type` of a known text model."""
    if not isinstance(name, str) or name not in FAMILIES | ENCODERS:
        from difflib import get_close_matches

        near = get_close_matches(str(name)[:80].lower(), FAMILIES | ENCODERS, 1)
        hint = f"did you mean {near[0]!r}?" if near else "name a model_type such as llama"
        raise ValueError(f"no text model's family is called {str(name)[:80]!r}; {hint}")
    if isinstance(found := declaration(name), Wrapper):
        raise ValueError(f"{name} is multimodal; name a text model's family, such as {found.text}")
    return name


def claimed(checkpoint: Checkpoint, family: str) -> Checkpoint:
    """The checkpoint with the family's type and class. If the claim does not apply, it is as it was, with a warning."""
    findings = Findings()
    findings.extend(checkpoint.findings)
    config = dict(checkpoint.config or {})
    own = config.get("model_type")
    if checkpoint.config is None:
        return checkpoint
    if checkpoint.container == "gguf" or (isinstance(own, str) and own != family and own in FAMILIES | OTHERS):
        why = "a GGUF computes what its architecture does" if checkpoint.container == "gguf" else f"{own} is known"
        findings.warn("claim.unused", f"--as-family {family} was not used: {why}")
        return replace(checkpoint, findings=findings)
    if isinstance(own, str) and own != family and own in transformers_types():
        message = f"transformers has a class of its own for {own}, which may compute something else than {family}"
        findings.warn("claim.own-class", message, "model_type")
    what = f"the type {shown(own)}" if isinstance(own, str) else "this checkpoint"
    findings.note("claim.family", f"that {what} computes what {family} does is your claim, and was not checked")
    if own == family and not config.get("auto_map"):
        return replace(checkpoint, findings=findings, claimed_family=family)
    config.pop("auto_map", None)
    config |= {"model_type": family, "architectures": classes.declared(config).renamed(family)}
    return replace(checkpoint, config=config, findings=findings, claimed_family=family)


def refuse_unread_keys(m: Builder) -> None:
    """The model's real code may read what the claimed family does not."""
    c = m.config
    switches = [key for key in c.values if key.startswith("output_") and not _OUTPUT_SWITCH.fullmatch(key)]
    unread = [*keys.stray_keys(c, m.family.inert), *(c.prefix + key for key in switches if key not in c.read)]
    unread += [block.prefix + key for block in m.blocks for key in block.values if key not in block.read]
    for key in unread:
        why = f"the claimed family does not read the key {key[:120]}, which may change the model"
        m.findings.refuse(Program(why, code="program.unknown-key", key=key))
