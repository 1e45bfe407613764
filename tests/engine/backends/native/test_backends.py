"""Choosing a backend, and what it does around the kernels: threads, memory, failures."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from enginecheck.engine import calls
from enginecheck.engine.backends import choice, slots
from enginecheck.engine.backends.base import Segment
from enginecheck.engine.backends.native import library
from enginecheck.engine.backends.native.cores import usable_cores
from enginecheck.engine.backends.native.memory import PAGE
from enginecheck.engine.backends.numpy.backend import KERNELS
from enginecheck.examine import footprint
from enginecheck.loader.formats.blocks import Blocks
from tests.engine.backends.native.bench import feed, feed_together

EMPTY = calls.Routine((), (), (), (), 1)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_every_call_has_both_kernels(native):
    assert set(KERNELS) == set(get_args(calls.Call))
    assert set(native.kernels) == {call.__name__ for call in KERNELS}


@pytest.mark.parametrize(("name", "threads"), [("gpu", 1), ("auto", 0), ("numpy", -1), ("auto", 1.5), ("auto", True)])
def test_bad_arguments(name, threads):
    with pytest.raises(ValueError, match="unknown backend 'gpu'" if name == "gpu" else "threads must be"):
        choice.create(name, EMPTY, threads)


def test_auto_is_native(native):
    backend = choice.create("auto", EMPTY, 2)
    assert (backend.name, backend.fallbacks, choice.native_missing()) == ("native", (), None)
    assert re.fullmatch(r"\S+, 2 threads", backend.detail)


@pytest.mark.parametrize(("content", "cause"), [(None, "was not built"), (b"not a library", "does not load")])
def test_without_the_library(monkeypatch, tmp_path, content, cause):
    if content:
        (tmp_path / "lib.so").write_bytes(content)
    monkeypatch.setattr(library, "PATH", tmp_path / "lib.so")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    assert cause in choice.native_missing()
    assert choice.create("auto", EMPTY, None).name == "numpy"
    with pytest.raises(RuntimeError, match=cause):
        choice.create("native", EMPTY, None)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("platform", "win32", "built for Windows"), ("maxsize", (1 << 31) - 1, "64-bit"), ("byteorder", "big", "endian")],
)
def test_no_compiler_is_advised_where_none_would_help(monkeypatch, tmp_path, name, value, cause):
    monkeypatch.setattr(library, "PATH", tmp_path / "lib.so")
    with monkeypatch.context() as patch:
        patch.setattr(sys, name, value)
        why = library.load.__wrapped__()
    assert cause in why and "compiler" not in why


def layer(bench, format="Q4_0", matrix=None):
    """A product, a convolution and attention, large enough to be shared between threads."""
    x, projected, mixed, out = bench.buffers(256, 256, 256, 256)
    sequence = (
        calls.MatMul(x, (calls.Product(projected, matrix or bench.matrix(format, 256, 256)[0]),)),
        calls.Convolve(mixed, projected, bench.normal(3, 256) / 16, None, bench.state(2 * 256)),
        calls.Attend(out, mixed, mixed, projected, bench.cache(8, 32, 32), 8, 0.01),
    )
    return sequence, x, out


@pytest.mark.parametrize("format", ["BF16", "Q4_0"])
def test_results_depend_on_neither_threads_nor_other_sessions(bench, native, format):
    sequence, x, out = layer(bench, format)
    sessions = [{x: bench.normal(40, 256)} for _ in range(3)]
    together = feed_together(bench.build(*sequence, tokens=128, threads=8), sessions, out, [[39, 1, 5], [1, 39, 35]])
    alone = bench.build(*sequence, tokens=40, threads=1)
    for inputs, got in zip(sessions, together, strict=True):
        np.testing.assert_array_equal(got, feed(alone, inputs, out, [40]))


@pytest.mark.parametrize("segments", [[(0, 17)], [(0, 9), (0, 8)], [(-1, 1)], [(0, 0)]])
def test_a_step_must_fit(bench, segments):
    backend = bench.build(*layer(bench)[0])
    with pytest.raises(ValueError, match=r"at most 16 tokens|at least one token"):
        backend.step([Segment(backend.memory(), *segment) for segment in segments], "all")


def test_an_interrupted_step_changes_no_state(bench):
    class Interrupting(Blocks):
        def decode(self, rows):
            if interrupts:
                raise interrupts.pop()
            return super().decode(rows)

    interrupts = []
    sequence, x, mixed = layer(bench)
    (out,) = bench.buffers(4)
    last = calls.MatMul(mixed, (calls.Product(out, Interrupting("IQ1_M", bench.matrix("IQ1_M", 4, 256)[0].raw, 256)),))
    backend, rows = bench.build(*sequence, last), bench.normal(8, 256)
    want = feed(backend, {x: rows}, out, [4, 4])[4:]

    memory = backend.memory()
    backend.array(x)[:4] = rows[:4]
    backend.step([Segment(memory, 0, 4)], "all")
    backend.array(x)[:4] = rows[4:]
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        backend.step([Segment(memory, 4, 4)], "all")
    backend.step([Segment(memory, 4, 4)], "all")
    np.testing.assert_array_equal(backend.array(out)[:4], want)


def test_a_long_step_runs_every_call(bench):
    buffers = bench.buffers(*[3] * 71)
    adds = (calls.Affine(buffers[i + 1], buffers[i], None, np.float32([1, 2, i])) for i in range(70))
    got = feed(bench.build(*adds, tokens=40), {buffers[0]: np.zeros((40, 3))}, buffers[-1], [40])
    assert got.tolist() == [[70, 140, 69 * 35]] * 40


def test_the_estimate_is_what_a_cache_takes(bench, native):
    backend = bench.build(*layer(bench, "BF16")[0])
    assert backend.memory().layout.page_bytes == PAGE * footprint.position_bytes([(8, 32, 32)]) == PAGE * 2048
    assert footprint.position_bytes([(8, 32, 32)], half=True) == 1024


def test_the_estimate_needs_no_numpy():
    code = "import sys, enginecheck.examine.footprint; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_more_memory_than_there_is():
    with pytest.raises(MemoryError, match="no room"):
        slots.pages(1 << 60)


def in_new_process(name, body):
    """Runs `body` with a backend, so that limits and forks touch no other test."""
    code = f"""
import os, resource, signal, time
import numpy as np
from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Segment
from tests.engine.backends.native.bench import Bench, feed
from tests.engine.backends.native.test_backends import EMPTY, layer
signal.alarm(100)
bench = Bench(lambda routine, threads=4: choice.create({name!r}, routine, threads))
sequence, x, out = layer(bench, "F32")
backend, rows = bench.build(*sequence), bench.normal(16, 256)
def status(key):
    return int(next(line for line in open("/proc/self/status") if line.startswith(key)).split()[1])
{textwrap.dedent(body)}"""
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@linux
def test_threads_sleep_survive_fork_and_end(native):
    in_new_process(
        "native",
        """
        before = set(os.listdir("/proc/self/task"))
        want = feed(backend, {x: rows}, out, [15, 1])
        workers = set(os.listdir("/proc/self/task")) - before
        assert len(workers) == 3
        while any("(sleeping)" not in open(f"/proc/self/task/{each}/status").read() for each in workers):
            time.sleep(0.01)

        for step_first in (True, False):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                if step_first:
                    assert (feed(backend, {x: rows}, out, [15, 1]) == want).all() and status("Threads") == 4
                backend.array(out)[:] = 0
                backend.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert (backend.array(out)[0] == want[15]).all()

        backend.close()
        backend.close()
        while workers & set(os.listdir("/proc/self/task")):
            time.sleep(0.01)
        """,
    )


@linux
def test_far_more_threads_than_cores(native):
    in_new_process(
        "native",
        """
        want = feed(backend, {x: rows}, out, [1] * 16)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        crowded = bench.build(*sequence, threads=64)
        assert (feed(crowded, {x: rows}, out, [1] * 16) == want).all() and status("Threads") >= 64
        assert choice.create("native", EMPTY, None).detail.endswith(", 1 thread")
        """,
    )


def test_a_signal_cuts_a_long_step_short(native):
    """The step has a trillion operations, and the signal comes after 10 ms of CPU time."""
    in_new_process(
        "native",
        """
        from enginecheck.engine import calls
        wide, other, last = bench.buffers(1024, 1024, 1024)
        product = calls.MatMul(wide, (calls.Product(other, bench.matrix("F32", 1024, 1024)[0]),))
        long = bench.build(*sequence, *[product] * 2000, calls.Affine(last, other, None, None), tokens=256)
        memory = long.memory()
        long.array(x)[:] = 1
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        long.array(last)[:] = 7
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            long.step([Segment(memory, 0, 256)], "all")
        except KeyboardInterrupt:
            assert (long.array(last) == 7).all() and not memory.states.any()
        else:
            raise AssertionError("the step was not interrupted")
        """,
    )


@linux
@pytest.mark.parametrize("name", ["numpy", "auto"])
def test_a_session_outlives_running_out_of_memory(name):
    in_new_process(
        name,
        """
        want = feed(backend, {x: rows}, out, [8, 8])[8:]
        memory = backend.memory()
        backend.array(x)[:8] = rows[:8]
        backend.step([Segment(memory, 0, 8)], "all")
        backend.array(x)[:8] = rows[8:]
        resource.setrlimit(resource.RLIMIT_AS, ((status("VmSize") << 10) + (64 << 20), -1))
        try:
            backend.step([Segment(memory, 10**6, 8)], "all")
        except MemoryError:
            assert memory.length == 8
        else:
            raise AssertionError("the step found room")
        backend.step([Segment(memory, 8, 8)], "all")
        assert (backend.array(out)[:8] == want).all()
        """,
    )


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}, 3),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "1000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/1\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
    ],
)
def test_usable_cores(monkeypatch, tmp_path, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
