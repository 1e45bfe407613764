"""The real CuPy has what the fake one offers. This needs the cuda extra, and no device."""

import inspect
from operator import attrgetter

import pytest

from tests.engine.backends.cuda.fake_cupy import Gpu

PARAMETERS = {
    "runtime.memcpyAsync": "dst src size kind stream",
    "runtime.memsetAsync": "ptr value size stream",
    "runtime.getDeviceProperties": "device",
    "runtime.memGetInfo": "",
    "cublas.gemmEx": "handle transa transb m n k alpha A Atype lda B Btype ldb beta C Ctype ldc computeType algo",
    "MemoryPool.malloc": "self size",
    "MemoryPool.free_all_blocks": "self stream",
    "PinnedMemory": "size flags",
    "Stream.record": "self event",
    "Stream.begin_capture": "self mode",
    "Stream.end_capture": "self",
    "Graph.launch": "self stream",
}


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy", exc_type=ImportError)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(cupy, name):
    function = attrgetter(name)(cupy.cuda)
    if inspect.isclass(function):
        found = list(inspect.signature(function).parameters)
    else:  # Cython writes the signature into the docstring
        listed = function.__doc__.split("(", 1)[1].split(")")[0]
        found = [each.split("=")[0].split()[-1] for each in listed.split(",") if each]
    assert found == PARAMETERS[name].split()


def test_names_and_errors(cupy):
    fake = Gpu(emulator=None).cupy.cuda
    assert [name for name in vars(fake) if name != "cublas" and not hasattr(cupy.cuda, name)] == []
    for module in ("runtime", "cublas"):
        for name, value in vars(getattr(fake, module)).items():
            real = getattr(getattr(cupy.cuda, module), name)
            assert callable(real) if callable(value) else real == value, name
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
