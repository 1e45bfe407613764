"""NVIDIA's compiler accepts every kernel. This needs the nvrtc extra, and no device."""

import ctypes
import re
from functools import cache
from importlib.metadata import files

import pytest

from enginecheck.engine.backends.cuda.source import MODULES, OPTIONS, signatures, source

pytestmark = pytest.mark.oracle


@cache
def nvrtc():
    paths = {file.name: str(file.locate()) for file in files("nvidia-cuda-nvrtc-cu12")}
    (builtins,) = (path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so"))
    ctypes.CDLL(builtins)  # NVRTC opens it by name
    return ctypes.CDLL(paths["libnvrtc.so.12"])


def output(program, kind):
    size = ctypes.c_size_t()
    assert nvrtc()[f"nvrtcGet{kind}Size"](program, ctypes.byref(size)) == 0
    data = ctypes.create_string_buffer(size.value)
    assert nvrtc()[f"nvrtcGet{kind}"](program, data) == 0
    return data


def compiled(text, architecture):
    """The log, the PTX and the machine code."""
    program = ctypes.c_void_p()
    assert nvrtc().nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None) == 0
    # CuPy adds -ftz. Without the cache the assembler always runs, and reports.
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    try:
        failed = nvrtc().nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
        )
        log = output(program, "ProgramLog").value.decode()
        assert not failed, log
        return log, output(program, "PTX").value.decode(), output(program, "CUBIN").raw
    finally:
        nvrtc().nvrtcDestroyProgram(ctypes.byref(program))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("module", MODULES)
def test_compiles_without_warnings_or_spills(module, architecture):
    log, ptx, code = compiled(source(module), architecture)
    kernels = signatures(source(module))
    assert code.startswith(b"\x7fELF")
    assert "warning" not in log
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"] * len(kernels)
    # A block's threads share 65,536 registers, and the largest block has 512 threads where a row is reduced.
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= (128 if module == "general" else 255)

    entries = dict(re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx))
    assert entries.keys() == kernels.keys()
    for name, types in kernels.items():
        declared = [re.search(r"\.(u32|u64|f32|b8) ", each)[1] for each in entries[name].split(",")]
        passed = {"int32": "u32", "int64": "u64", "uint64": "u64", "float32": "f32"}
        assert declared == [passed.get(each.__name__, "b8") for each in types], name
    if module in ("F32", "F16", "BF16"):
        assert "ld.global.nc.v4.u32" in ptx
