"""Sweeps 1, 2 and 4, and that of names: whatever the declared class computes, enginecheck refuses or computes too."""

import concurrent.futures
import multiprocessing
import os

import pytest

from tests import support
from tests.oracle import judge

pytestmark = pytest.mark.oracle

NAMED = (
    *("llama", "gpt2", "gpt_neox", "opt", "biogpt", "mamba2", "nemotron_h", "mixtral", "qwen3_moe", "granitemoe"),
    *("olmo_hybrid", "gemma3", "mistral3", "gemma4", "llama4", "llama4_text", "qwen2_vl", "qwen3_vl", "qwen3_5"),
    *("qwen3_5_text", "qwen3_5_moe"),
)
# For sweep 4: fixtures with nested ropes, a text_config or aliases. The first two get each rope key at every level.
COMBINED = ("olmo3", "mimo_v2_flash", "gemma3_text", "gemma4_text", "gemma3", "llama4", "qwen3_5", "llama", "gpt2")
SWEPT = support.fixture_names()[::3]  # all of them take a quarter of an hour: `python -m tests.oracle.sweep`


def call(function, *arguments):
    """Run a function of the sweep module. Only the workers import it, and torch with it."""
    from tests.oracle import sweep

    return getattr(sweep, function)(*arguments)


@pytest.fixture(scope="module")
def workers():
    context = multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(min(os.cpu_count() or 1, 4), context, call, ("prepare",))
    yield pool
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="module")
def model_types(workers):
    names = workers.submit(call, "causal_model_types").result()
    pending = {name: workers.submit(call, "sweep_model_type", name) for name in names}
    return {name: future.result() for name, future in pending.items()}


@pytest.fixture(scope="module")
def mutants(request, workers):
    """The future results of each fixture that has a test selected, or of all if the overall share is."""
    tests = [item for item in request.session.items if "mutants" in item.fixturenames and item.module is request.module]
    selected = [item.callspec.params["name"] for item in tests if hasattr(item, "callspec")]
    names = selected if len(selected) == len(tests) else SWEPT
    return {name: workers.submit(call, "sweep_config", name) for name in names}


def test_every_model_type_is_refused_or_matches(model_types):
    assert judge.defects(filter(None, model_types.values())) == []


def test_sixty_model_types_match(model_types):
    matching = [result.label for result in model_types.values() if result and result.outcome is judge.Outcome.MATCH]
    assert len(matching) >= 60, matching


def test_every_family_matches_with_other_weights(model_types):
    from enginecheck.families import FAMILIES

    results = [model_types[name] or name for name in FAMILIES if name in model_types]
    assert [str(each) for each in results if getattr(each, "outcome", None) is not judge.Outcome.MATCH] == []


@pytest.mark.parametrize("name", SWEPT)
def test_every_config_mutant_is_refused_or_matches(name, mutants):
    unchanged, *others = mutants[name].result()
    print(judge.table(name, [unchanged, *others]))
    assert unchanged.outcome is judge.Outcome.MATCH, str(unchanged)
    assert "token by token" in unchanged.detail
    assert judge.defects(others) == []


def test_most_config_mutants_are_admitted(mutants):
    results = [result for future in mutants.values() for result in future.result()]
    print(judge.table("all fixtures", results, shown=()))
    assert judge.admitted_share([result for result in results if not result.added]) >= 0.95
    assert judge.admitted_share(results) >= 0.95


def test_names_are_admitted_if_and_only_if_the_declared_class_loads_them(workers):
    """One family for each way in which transformers renames tensors. `sweep --names` tries them all."""
    pending = {name: workers.submit(call, "sweep_names", name) for name in NAMED}
    results = {name: future.result() for name, future in pending.items()}
    agreed = (judge.Outcome.MATCH, judge.Outcome.REJECTED)
    assert [f"{name}: {each}" for name in NAMED for each in results[name] if each.outcome not in agreed] == []
    assert [name for name in NAMED if sum(each.outcome is judge.Outcome.MATCH for each in results[name]) < 5] == []


def test_several_keys_at_once_are_refused_or_match(workers):
    pending = {
        name: workers.submit(call, "sweep_combinations", name, 10, 0, "numpy", name in COMBINED[:2])
        for name in COMBINED
    }
    results = [each._replace(label=f"{name}: {each.label}") for name in pending for each in pending[name].result()]
    print(judge.table("several keys", results))
    assert judge.defects(results) == []
    assert sum(each.outcome is judge.Outcome.MATCH for each in results) >= len(results) / 2
