"""Which family reads a config.json, and which part of it: `model_type` and the declared class decide together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from enginecheck.families import classes, names
from enginecheck.families.accounts import keys
from enginecheck.families.config import Config, ConfigError
from enginecheck.families.family import Family, Wrapper
from enginecheck.families.registry import declaration, text_family
from enginecheck.program.task import GENERATE
from enginecheck.refusals import Findings, Program


class Chosen(NamedTuple):
    """A family with the names that the declared class loads, and its config."""

    family: Family
    config: Config
    rival: str | None = None  # the other known family that the declared class belongs to


def choose(model_type: str, values: Mapping[str, Any], findings: Findings, redirect: bool = True) -> Chosen:
    """How to read a config of a known `model_type`. Only the Auto classes `redirect` one type to another."""
    found, named, loads_as = declaration(model_type), classes.declared(values), model_type
    if redirect and isinstance(found, Family) and found.redirect and (other := found.redirect(values)):
        found, loads_as = declaration(other), other
    if isinstance(found, Wrapper):
        outer = Config(values, {**found.outer, "text_config": None})
        family, config, text_type = _unwrap(found, outer, named, findings)
        loads_as = text_type if named.is_text_only else model_type
    else:
        own, prefix = found.section(values) if found.section else (values, "")
        family, config = found, Config(own, found.defaults, prefix, found.keys, found.aliases)
        whole = named.name.endswith("ForConditionalGeneration") or (named.is_bare and not named.is_text_only)
        if model_type.endswith("_text") and named.is_of(model_type) and whole:
            why = (
                f"architectures names the multimodal {named.name}, which cannot read a config of the type {model_type}"
            )
            findings.refuse(classes.mismatch(why))
    classes.account(values, (model_type, loads_as, *found.classes, *family.classes), findings)
    keys.other_config(values, findings)
    keys.other_aliases(config, family.aliases, findings)
    if family.task.encoder_decoder:
        keys.generation_keys(config, findings)
    if family.task != GENERATE:
        return Chosen(family, config, named.other_family(loads_as) if family.task.input != "images" else None)
    keys.generation_keys(config, findings)
    return Chosen(family if named.is_bare else names.with_head(family), config, named.other_family(loads_as))


def _unwrap(wrapper: Wrapper, outer: Config, named: classes.Declared, findings: Findings) -> tuple[Family, Config, str]:
    """The text model's family as the declared class stores it, its config and its `model_type`."""
    flat = wrapper.flat and outer.get("text_config") is None
    if wrapper.needs_text_config and not outer.block("text_config"):
        raise outer.invalid("text_config", "the text model's config")
    inner = dict(outer.values if flat else outer.block("text_config"))
    model_type = inner.get("model_type", wrapper.text) if wrapper.others else wrapper.text
    if model_type not in (wrapper.text, *wrapper.others):
        key = "text_config.model_type"
        raise ConfigError(key, f"the text model {str(model_type)[:80]!r} is not known", "program.unknown-family")
    family = wrapper.own or text_family(model_type)
    from_outer = {key: outer.get(key) for key in wrapper.outer}
    text_class = named.is_text_only and named.is_of(model_type, *family.classes)
    if text_class or (wrapper.auto_is_text and not named.name):
        if text_class and inner.get("model_type") != model_type and not wrapper.finds_text_config:
            why = f"architectures names {named.name}, which reads text_config only if its model_type is {model_type}"
            findings.refuse(classes.mismatch(why))
        inner |= {key: value for key, value in from_outer.items() if key == "quantization_config"}
    else:
        tied = {"tie_word_embeddings": True} if wrapper.tied_inside and inner.get("tie_word_embeddings") else {}
        inner |= {**from_outer, **wrapper.fixed, **tied}
        family = replace(family, bodies=wrapper.bodies, heads=wrapper.heads, multimodal=True, tower=wrapper.tower)
        family = replace(family, more_bodies=wrapper.more_bodies, more_heads=wrapper.more_heads)
        family = wrapper.adapt(family) if wrapper.adapt else family
    if outer.given("is_causal") and not outer.flag("is_causal"):
        if not flat and inner.get("is_causal") is not False:
            why = "is_causal is off outside text_config, and only some of transformers' classes pass it on to the text"
            findings.refuse(Program(why, code="program.stray-key", key="is_causal"))
        inner["is_causal"] = False
    if flat and wrapper.once_flat:
        why = "there is no text_config, without which transformers 5 cannot run it; the top level is read in its place"
        findings.note("config.no-text-config", why, "text_config")
    if not flat:
        keys.generation_keys(outer, findings)
        keys.unread_keys(outer, wrapper.inert, findings)
        keys.other_aliases(outer, {}, findings)
    family = replace(family, left_out={**family.left_out, **wrapper.left_out}, classes=(model_type, *family.classes))
    config = Config(inner, family.defaults, "" if flat else "text_config.", family.keys, family.aliases)
    return family, config, model_type
