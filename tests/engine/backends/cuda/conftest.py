"""A test that takes `gpu` runs on the emulator. One that takes `anywhere` also runs on a real device."""

import sys
from functools import cache

import pytest

from enginecheck.engine.backends.cuda.device import Device, Unusable
from enginecheck.engine.backends.cuda.selftest import tested_backend
from tests.engine.backends.cuda.emulator import COMPILER, HERE, Emulator
from tests.engine.backends.cuda.fake_cupy import Gpu
from tests.engine.backends.native.bench import Bench


@cache
def missing_device():
    try:
        Device()
    except Unusable as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What a module calls SLOW runs in the emulator only with the oracle tests, which have more time."""
    for item in items:
        slow = item.path.parent == HERE and item.name.startswith(getattr(item.module, "SLOW", ()))
        if slow and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.oracle)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and missing_device():
        pytest.skip(missing_device())


@pytest.fixture(scope="session")
def emulated(request, tmp_path_factory):
    if not COMPILER or sys.platform != "linux":
        pytest.skip("the emulator needs Linux and g++")
    kept = getattr(request.config, "cache", None)
    return Gpu(Emulator(kept.mkdir("cuda") if kept else tmp_path_factory.mktemp("cuda")))


@pytest.fixture
def gpu(emulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", emulated.cupy)
    emulated.counts.clear()
    return emulated


@pytest.fixture(params=["emulated", pytest.param("device", marks=pytest.mark.gpu)])
def anywhere(request):
    if request.param == "emulated":
        request.getfixturevalue("gpu")


@pytest.fixture
def bench(anywhere):
    bench = Bench(tested_backend)
    yield bench
    bench.close()
