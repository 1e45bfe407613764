"""Every fixture, in each spelling, against the logits recorded from transformers and llama.cpp."""

import numpy as np
import pytest

import enginecheck
from fixtures.recipe import read_recipe, recipe_names
from tests import faults, support
from tests.support import decode, fixture, fixture_names, load_for, oracle_unless, recorded, relative_error

FILES = [(name, spelling) for spelling in support.SPELLINGS for name in fixture_names(spelling)]
every_file = pytest.mark.parametrize(("name", "spelling"), FILES)


def is_plain(name, spelling):
    """A family's first fixture, in safetensors."""
    return "-" not in name and spelling == "safetensors"


def references(name, spelling, backend):
    """(reference, its single pass, its cached decoding, tolerance) for each reference that binds this file."""
    want = recorded(name)
    exact = support.tolerance(support.read_tensors(name))
    if spelling == "safetensors":
        return [("transformers", want.logits, want.decoded, exact)]
    allowed = support.LLAMA_CPP_TOLERANCE
    if want.llama_cpp_rounded is not None and backend != "numpy":
        # Rows of 32 values magnify the rounding of int8 activations, so llama.cpp's own rounding sets the scale.
        allowed = max(allowed, 1.5 * relative_error(want.llama_cpp_rounded, want.llama_cpp))
    # What a GGUF computes at a position does not depend on the length so far.
    found = [("llama.cpp", want.llama_cpp, want.llama_cpp[want.prefix - 1 :], allowed)]
    if want.kept:
        found.append(("transformers", want.logits, want.logits[want.prefix - 1 :], exact))
    return found


@every_file
def test_admitted_without_warnings(name, spelling):
    report = enginecheck.check(fixture(name, spelling), target="builtin")
    assert [str(refusal) for refusal in report.refusals] == []
    assert [str(warning) for warning in report.warnings] == []
    assert report.admitted


@pytest.mark.parametrize(
    ("backend", "name", "spelling"),
    [oracle_unless(each != "numpy" or is_plain(*file), each, *file) for each in support.BACKENDS for file in FILES],
)
def test_logits(name, spelling, backend):
    want = recorded(name)
    with load_for(fixture(name, spelling), len(want.ids), backend=backend) as engine:
        logits, decoded = engine.logits(want.ids), decode(engine, want.ids, want.prefix)
    for reference, one_pass, cached, tolerance in references(name, spelling, backend):
        assert relative_error(logits, one_pass) <= tolerance, f"one pass against {reference}"
        assert relative_error(decoded, cached) <= tolerance, f"token by token against {reference}"


@pytest.mark.parametrize("name", [name for name in recipe_names() if read_recipe(name).long])
@pytest.mark.parametrize("backend", support.BACKENDS)
def test_logits_of_an_input_of_several_steps(name, backend):
    with np.load(support.MODELS / name / "long.npz") as want:
        ids, tolerance = want["ids"].tolist(), support.tolerance(support.read_tensors(name))
        with load_for(fixture(name), len(ids), backend=backend) as engine:
            assert relative_error(engine.logits(ids)[want["rows"]], want["logits"]) <= tolerance
            assert relative_error(decode(engine, ids, int(want["prefix"])), want["decoded"]) <= tolerance


@pytest.mark.parametrize(("name", "spelling"), [oracle_unless(at % 3 == 1, *file) for at, file in enumerate(FILES)])
def test_a_faulty_tensor_is_named(name, spelling, tmp_path):
    assert faults.unnamed(name, spelling, tmp_path, every_pattern=False) == []


@pytest.mark.oracle
@pytest.mark.parametrize(("name", "spelling"), FILES[::3])  # `python -m tests.oracle.sweep --tensors` takes them all
def test_each_kind_of_faulty_tensor_is_named(name, spelling, tmp_path):
    assert faults.unnamed(name, spelling, tmp_path, every_pattern=True) == []


def test_recipes_and_fixtures_correspond():
    assert fixture_names() == recipe_names()
    assert fixture_names("gguf") == [name for name in recipe_names() if read_recipe(name).gguf]


def test_every_family_has_a_fixture():
    from enginecheck.families import FAMILIES

    configs = [support.read_config(name) for name in fixture_names()]
    proved = {each.get("model_type") for config in configs for each in (config, config.get("text_config") or {})}
    assert sorted(set(FAMILIES) - proved) == []


def test_fixtures_stay_under_26_megabytes():
    files = [path for path in support.FIXTURES.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert sum(path.stat().st_size for path in files) < 26_000_000
