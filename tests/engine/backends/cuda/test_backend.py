"""Choosing the backend, its memory, its graphs and its self-test, on the emulator."""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import enginecheck
from enginecheck.engine import calls
from enginecheck.engine.backends.base import Segment
from enginecheck.engine.backends.cuda import backend as cuda
from enginecheck.engine.backends.cuda import device, selftest, source
from enginecheck.engine.backends.cuda.source import PAGE
from enginecheck.refusals import Limit, Refused
from tests.engine.backends.cuda.fake_cupy import CUDARuntimeError
from tests.engine.backends.native.bench import Bench
from tests.engine.backends.native.test_mixers import attend
from tests.interrupts import survives_every_interrupt
from tests.support import decode, fixture, recorded, relative_error

LLAMA = fixture("llama")
SLOW = ("test_an_exception_at_any_bytecode",)


@pytest.fixture
def bench(gpu):
    bench = Bench(selftest.tested_backend)
    yield bench
    bench.close()


@pytest.fixture
def edit_kernels(gpu, monkeypatch):
    """Replaces some of the kernels' source, in a process that has not yet compiled or tested any."""

    def edit(old, new):
        assert any(old in source.source(module) for module in source.MODULES)
        monkeypatch.setattr(device, "source", lambda module: source.source(module).replace(old, new))
        monkeypatch.setattr(device, "_compiled", device._compiled.__wrapped__)
        monkeypatch.setattr(selftest, "_passed", set())

    return edit


def on_cpu_because(reason):
    with enginecheck.load(LLAMA) as engine:
        return engine.backend != "cuda" and reason in engine.detail


def test_auto_picks_a_device_that_works(gpu):
    with enginecheck.load(LLAMA) as engine:
        assert (engine.backend, engine.detail) == ("cuda", "Emulated GPU, CuPy fake")


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"pip install 'enginecheck\[cuda\]'"):
        enginecheck.load(LLAMA, backend="cuda")


def test_auto_imports_nothing_of_the_backend_without_cupy():
    code = f"""import sys, enginecheck
sys.modules["cupy"] = None
enginecheck.load({str(LLAMA)!r})
sys.exit("enginecheck.engine.backends.cuda" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_without_a_device(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "devices", 0)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU, and NVIDIA's driver"):
        enginecheck.load(LLAMA, backend="cuda")
    assert on_cpu_because("cudaErrorNoDevice")


def test_without_cublas(gpu, monkeypatch):
    monkeypatch.setattr(selftest, "_passed", set())
    monkeypatch.delattr(gpu.cupy.cuda, "cublas")
    with pytest.raises(RuntimeError, match="It needs NVRTC and cuBLAS"):
        enginecheck.load(LLAMA, backend="cuda")


def test_too_little_memory_is_refused_before_any_copy(gpu, monkeypatch):
    enginecheck.load(LLAMA, backend="cuda").close()  # after which the self-test is over
    gpu.counts.clear()
    gc.collect()
    monkeypatch.setattr(gpu, "capacity", gpu.device.used() + 1000)
    with pytest.raises(Refused) as raised:
        enginecheck.load(LLAMA, backend="cuda")
    (limit,) = raised.value.refusals
    assert (type(limit), limit.code, limit.has, gpu.counts["copies"]) == (Limit, "limit.memory", 1000, 0)
    assert on_cpu_because("device memory")

    # What it asked for is enough, even without the driver's share.
    gpu.capacity += limit.needs - limit.has - cuda.RESERVED_BYTES + 16  # a table of one row
    monkeypatch.setattr(cuda, "RESERVED_BYTES", 0)
    with enginecheck.load(LLAMA, backend="cuda") as engine:
        assert relative_error(engine.logits(recorded("llama").ids), recorded("llama").logits) < 1e-4


def test_a_head_that_fits_no_block_is_refused(bench):
    with pytest.raises(Refused, match="floats for one head"):
        bench.build(attend(bench, 1, 1, 8000, 8000))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("words[i / 2] << 16", "words[i / 2] << 15", r"Lookup \(BF16, 17 rows\) differs from NumPy"),
        ("shared[warp()] = value;\n    __syncthreads();", "shared[warp()] = value;", "Normalize .* differs"),
    ],
    ids=["decoding", "barrier"],
)
def test_a_wrong_kernel_fails_the_self_test(edit_kernels, old, new, message):
    edit_kernels(old, new)
    with pytest.raises(RuntimeError, match=message):
        enginecheck.load(LLAMA, backend="cuda")
    assert on_cpu_because("failed its self-test")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (lane() < 9) over_warp<Sum>(1);", "only some lanes"),
        ("if (warp()) __syncthreads();", "only some threads"),
        ("shared[threadIdx.x] = 0;", "past the block's shared memory"),
        ("__ldg((const float4 *)(shared + 1));", "misaligned"),
    ],
)
def test_the_emulator_finds_what_a_device_would_not_forgive(gpu, body, message):
    kernels = gpu.emulator.compile(f"{source._read('common.cuh')}\nKERNEL faulty(int unused) {{ {body} }}")
    with pytest.raises(RuntimeError, match=message):
        kernels["faulty"].bind((1,), 64, (np.int32(0),), 128)()


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_a_decode_step_is_one_graph_for_any_session_and_position(gpu, name):
    with enginecheck.load(fixture(name), backend="cuda") as engine:
        first, second = engine.session(), engine.session()
        first.feed([1])
        gpu.counts.clear()
        second.feed(list(range(20)))
        assert gpu.counts["sgemm"] and not gpu.counts["graphs"]
        gpu.counts.clear()
        for session in (first, second, first):
            session.feed([5])
        assert +gpu.counts == {"graphs": 3}


def test_weights_are_copied_once_in_their_stored_format(bench, gpu):
    table, _ = bench.matrix("Q4_0", 512, 64)
    (ids,), (x, out) = bench.buffers(1, integer=True), bench.buffers(64, 512)
    bias = bench.normal(512)
    sequence = calls.Lookup(x, ids, table), calls.MatMul(x, (calls.Product(out, table, bias),))
    bench.build(*sequence)  # after which the self-test is over
    gpu.counts.clear()
    backend = bench.build(*sequence)
    assert 0 <= gpu.counts["bytes to the device"] - table.raw.nbytes - bias.nbytes <= 256

    places = [(backend.address(weight), data) for weight, data in ((table, table.raw), (bias, bias))]
    backend.close()
    for (address, where, _owner), data in places:
        assert (gpu.device.view(address, data.nbytes).tobytes(), where) == (data.tobytes(), "cuda:0")


def test_a_weight_that_no_kernel_reads_stays_on_the_host(bench):
    matrix, _ = bench.matrix("IQ3_S", 4, 256)
    x, out = bench.buffers(256, 4)
    address, where, _owner = bench.build(calls.MatMul(x, (calls.Product(out, matrix),))).address(matrix)
    assert (ctypes.string_at(address, matrix.raw.nbytes), where) == (matrix.raw.tobytes(), "cpu")


def test_a_cache_grows_as_it_fills_and_a_full_device_loses_nothing(bench, gpu, monkeypatch):
    call = attend(bench, 1, 1, 4, 4, window=2)
    backend = bench.build(call, tokens=PAGE)
    backend.array(call.v)[:] = 2
    gc.collect()
    before, memory = gpu.device.used(), backend.memory()
    backend.step([Segment(memory, 0, PAGE)], "all")
    assert gpu.device.used() - before == PAGE * 8 * 4 + 16

    backend.array(call.v)[:] = 4
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(gpu, "capacity", gpu.device.used())
        backend.step([Segment(memory, PAGE, 1)], "all")
    backend.step([Segment(memory, PAGE, 1)], "all")
    assert backend.array(call.out)[0].tolist() == [3] * 4


def test_close_gives_back_all_memory(gpu):
    gc.collect()
    before = gpu.device.used(), gpu.pinned.used()
    with enginecheck.load(LLAMA, backend="cuda") as engine:
        decode(engine, list(range(20)), 18)
        assert gpu.device.used() > before[0]
    assert (gpu.device.used(), gpu.pinned.used()) == before


def test_an_interrupted_step_leaves_the_states_as_they_were(gpu, monkeypatch):
    want, launch = recorded("mamba2"), cuda.launches.launch

    def interrupted(to, call, rows, shape):
        if isinstance(call, calls.KeepRows):
            raise KeyboardInterrupt
        launch(to, call, rows, shape)

    with enginecheck.load(fixture("mamba2"), backend="cuda") as engine:
        session = engine.session()
        session.feed(want.ids[:3])
        for ids in ([1, 2, 3], [1]):  # launched, and captured
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(cuda.launches, "launch", interrupted)
                session.feed(ids)
        assert relative_error(session.feed(want.ids[3:4]), want.logits[3]) < 3e-4


def test_an_exception_at_any_bytecode_leaves_a_session_usable(gpu):
    with enginecheck.load(fixture("lfm2"), backend="cuda") as engine:
        survives_every_interrupt(engine, recorded("lfm2"), (9,), 1, stride=37)


def test_auto_falls_back_when_host_memory_cannot_be_pinned(gpu, monkeypatch):
    def refuse(size):
        raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")

    enginecheck.load(LLAMA, backend="cuda").close()  # after which the self-test is over
    monkeypatch.setattr(gpu.cupy.cuda, "PinnedMemory", refuse)
    for passed in (selftest._passed, set()):
        monkeypatch.setattr(selftest, "_passed", passed)
        with pytest.raises(MemoryError, match="cannot be pinned"):
            enginecheck.load(LLAMA, backend="cuda")
        assert on_cpu_because("cannot be pinned")


def test_any_thread_may_step_and_keeps_its_own_stream(gpu):
    want = recorded("llama")
    with enginecheck.load(LLAMA, backend="cuda") as engine, ThreadPoolExecutor(2) as pool:
        for got in pool.map(lambda prefix: decode(engine, want.ids[:5], prefix)[-1], (2, 3)):
            assert relative_error(got, want.logits[4]) < 1e-4
    assert gpu.thread.streams == gpu.thread.devices == []


def test_misuse_is_an_error(bench):
    x, out = bench.buffers(2, 2)
    backend, other = (bench.build(calls.Softmax(out, x)) for _ in range(2))
    with pytest.raises(ValueError, match="another backend"):
        backend.step([Segment(other.memory(), 0, 1)], "all")
    with pytest.raises(ValueError, match="at most 16 tokens"):
        backend.step([Segment(backend.memory(), 0, 17)], "all")
    backend.close()
    with pytest.raises(RuntimeError, match="closed"):
        backend.step([Segment(backend.memory(), 0, 1)], "all")
