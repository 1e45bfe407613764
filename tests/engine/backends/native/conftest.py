import os
import shlex
from functools import cache, partial

import pytest

from enginecheck.engine.backends.native import library, words
from enginecheck.engine.backends.native.backend import NativeBackend
from enginecheck.engine.backends.numpy.backend import NumpyBackend
from tests.engine.backends.native.bench import Bench
from tests.engine.backends.native.remote import Remote

# A command that starts a build of driver.c. With one, the kernels run there instead of in this process.
DRIVER = os.environ.get("KERNEL_DRIVER")


@cache
def native_library():
    loaded = library.load()
    if isinstance(loaded, str):
        return None
    return Remote(loaded, shlex.split(DRIVER)) if DRIVER else loaded


def pytest_generate_tests(metafunc):
    if "way" in metafunc.fixturenames:
        sets = native_library().instruction_sets if native_library() else []
        if DRIVER and not sets:
            raise RuntimeError("KERNEL_DRIVER needs the native library, for its declarations")
        metafunc.parametrize("way", sets if DRIVER or "native" in metafunc.fixturenames else ["numpy", *sets])


@pytest.fixture
def native():
    """Leaves out the NumPy backend."""
    if native_library() is None:
        pytest.skip("the native library was not built")
    return native_library()


@pytest.fixture
def bench(way, monkeypatch):
    if DRIVER:
        monkeypatch.setattr(words, "address", native_library().watch(words.address))
    native = partial(NativeBackend, native_library(), threads=3, instruction_set=way)
    bench = Bench(NumpyBackend if way == "numpy" else native)
    yield bench
    bench.close()
