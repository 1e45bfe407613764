"""Sweeps 1 and 2: whatever transformers computes, enginecheck refuses or computes too."""

import concurrent.futures
import multiprocessing
import os

import pytest

from tests import support
from tests.oracle import judge

pytestmark = pytest.mark.oracle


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
    names = selected if len(selected) == len(tests) else support.fixture_names()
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


@pytest.mark.parametrize("name", support.fixture_names())
def test_every_config_mutant_is_refused_or_matches(name, mutants):
    unchanged, *others = mutants[name].result()
    print(judge.table(name, [unchanged, *others]))
    assert unchanged.outcome is judge.Outcome.MATCH, str(unchanged)
    assert judge.defects(others) == []


def test_most_config_mutants_are_admitted(mutants):
    results = [result for future in mutants.values() for result in future.result()]
    print(judge.table("all fixtures", results, shown=()))
    assert judge.admitted_share([result for result in results if not result.added]) >= 0.95
    assert judge.admitted_share(results) >= 0.95


def test_transformers_loads_every_name_that_a_family_accepts(workers):
    from enginecheck.families import FAMILIES

    pending = {name: workers.submit(call, "sweep_names", name) for name in support.fixture_names() if name in FAMILIES}
    assert [f"{name}: {each}" for name, future in pending.items() for each in judge.defects(future.result())] == []
