"""Each family's declaration against its config class in transformers."""

import dataclasses
import inspect

import pytest

from enginecheck.families import FAMILIES
from enginecheck.families.accounts.keys import INERT
from enginecheck.families.family import Wrapper
from enginecheck.families.registry import declaration, text_family

pytestmark = [pytest.mark.oracle, pytest.mark.parametrize("model_type", FAMILIES)]


def config_class(model_type):
    from fixtures.shrink import CONFIG_MAPPING

    return CONFIG_MAPPING[model_type]


def declared_defaults(model_type):
    fields = dataclasses.fields(config_class(model_type))
    return {each.name: each.default_factory() if callable(each.default_factory) else each.default for each in fields}


def test_every_key_of_the_config_class_is_read_or_inert(model_type):
    family = declaration(model_type)
    own = {"text_config", *family.outer} if isinstance(family, Wrapper) else {"rope_parameters", *family.defaults}
    own |= {getattr(family, "aliases", {}).get(key, key) for key in own}
    keys = {getattr(family, "aliases", {}).get(key, key) for key in declared_defaults(model_type)}
    assert sorted(key for key in keys - own - set(family.inert) if not INERT.fullmatch(key)) == []


def test_an_absent_key_means_what_it_does_in_transformers(model_type):
    family, theirs = declaration(model_type), declared_defaults(model_type)
    ours = family.outer if isinstance(family, Wrapper) else family.defaults
    if isinstance(family, Wrapper):  # the text model's defaults too, which may have no file of their own
        inner = declared_defaults(family.text)
        ours = {key: value for key, value in text_family(model_type).defaults.items() if key in inner} | ours
        theirs = inner | {key: theirs.get(key) for key in family.outer}
    # Null there often stands for a default that the class fills in later, which the sweeps check.
    shared = [key for key in ours if theirs.get(key) is not None]
    assert len(shared) >= 4
    plain = {key: list(theirs[key]) if isinstance(theirs[key], tuple) else theirs[key] for key in shared}
    assert {key: list(ours[key]) if isinstance(ours[key], tuple) else ours[key] for key in shared} == plain


def test_aliases_are_those_of_transformers(model_type):
    family = declaration(model_type)
    theirs = {frozenset(pair) for pair in config_class(model_type).attribute_map.items()}
    if isinstance(family, Wrapper):  # a wrapper follows no alias, so none may reach a key that it reads
        assert [pair for pair in theirs if pair & {"text_config", *family.outer}] == []
        return
    ours = {frozenset(pair) for pair in family.aliases.items()}
    # An old name that the class pops from its arguments wins just as an alias does.
    source = inspect.getsource(config_class(model_type))
    assert [pair for pair in ours - theirs if not any(f'pop("{key}"' in source for key in pair)] == []
    assert [pair for pair in theirs - ours if pair & family.defaults.keys()] == []
