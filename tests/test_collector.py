"""Loading leaves the garbage collector as it found it."""

import gc

import pytest

import enginecheck
from enginecheck.collector import RARELY, collecting_rarely
from tests.support import fixture


@pytest.fixture(params=[700, 0, 2 * RARELY])
def threshold(request):
    usual = gc.get_threshold()
    gc.set_threshold(request.param)
    yield request.param
    gc.set_threshold(*usual)


def test_a_load_puts_the_threshold_back_also_when_it_fails(threshold):
    with enginecheck.load(fixture("llama-chat")) as engine:
        assert engine.tokenizer.encode("a")
    with pytest.raises(enginecheck.Refused):
        enginecheck.load(fixture("mamba2"), target="minimal")
    assert gc.get_threshold()[0] == threshold


def test_uses_that_overlap(threshold):
    first, second = collecting_rarely(), collecting_rarely()
    first.__enter__(), second.__enter__()
    assert gc.get_threshold()[0] == (RARELY if threshold == 700 else threshold)
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.get_threshold()[0] == threshold
