"""What a serving process does to an engine: Ctrl-C, signal handlers, forks, copies and threads."""

import copy
import itertools
import json
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from enginecheck import load
from enginecheck.engine.executor import Executor
from tests import support
from tests.interrupts import at_bytecode, interrupt, survives_every_interrupt
from tests.support import fixture, recorded, relative_error

LLAMA = recorded("llama")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals and rlimits")


@pytest.fixture(params=support.BACKENDS)
def backend(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "lengths", "count"),
    [
        ("lfm2", (9,), 1),
        ("mamba2", (9, 11), 1),
        ("qwen3_5_text", (9, 10, 11), 11),  # enough rows for the native backend to return to Python midway
        ("phi3-longrope", (16,), 1),
    ],
)
def test_an_exception_at_any_bytecode_leaves_sessions_usable(backend, name, lengths, count):
    every = (backend, name) == ("native", "lfm2")
    with load(fixture(name), backend, threads=1) as engine:
        survives_every_interrupt(engine, recorded(name), lengths, count, stride=1 if every else 13)


def test_a_session_need_not_cross_after_an_interrupted_refill(backend):
    want = recorded("phi3-longrope")
    with load(fixture("phi3-longrope"), backend, threads=1) as engine:
        for index in itertools.count(0, 13):
            session = engine.session()
            session.feed(want.ids[:12])
            with pytest.raises(KeyboardInterrupt):
                at_bytecode(index, interrupt, lambda session=session: session.feed(want.ids[12:20]))
            if session.length == 20:
                break
            assert relative_error(session.feed(want.ids[12:13]), want.decoded[13 - want.prefix]) < 1e-4


def test_close_from_a_signal_handler_at_any_bytecode(backend):
    outcomes = set()
    for index in itertools.count(0, 7 if backend == "native" else 29):
        engine = load(fixture("llama"), backend, threads=1)
        session = engine.session()
        try:
            reached, got = at_bytecode(index, engine.close, lambda session=session: session.feed(LLAMA.ids[:1]))
        except RuntimeError as error:
            outcomes.add(str(error))
            continue
        assert relative_error(got, LLAMA.logits[0]) < 1e-4
        if not reached:
            break
        outcomes.add("finished")
        with pytest.raises(RuntimeError, match="closed"):
            session.feed([1])
    assert outcomes == {"the engine is closed", "finished"}


def test_a_signal_handler_cannot_feed_in_the_middle_of_a_step(backend):
    outcomes = set()

    def handler():
        try:
            assert relative_error(engine.session().feed(LLAMA.ids[:5]), LLAMA.logits[4]) < 1e-4
            outcomes.add("fed")
        except RuntimeError as error:
            outcomes.add("signal handler" in str(error))

    with load(fixture("llama"), backend, threads=1) as engine:
        for index in itertools.count(0, 29):
            reached, got = at_bytecode(index, handler, lambda: engine.session().feed(LLAMA.ids[:2]))
            assert relative_error(got, LLAMA.logits[1]) < 1e-4
            if not reached:
                break
    assert outcomes == {"fed", True}


def test_a_feed_between_the_steps_of_another_is_an_error(backend, monkeypatch):
    def intruding(self, work):
        monkeypatch.undo()
        self.locked(work)
        session.feed([1])

    with load(fixture("llama"), backend, context=600) as engine:
        session = engine.session()
        monkeypatch.setattr(Executor, "locked", intruding)
        with pytest.raises(RuntimeError, match="another thread fed the session"):
            session.feed([2] * 300)
        ids = [2] * (session.length - 1) + [1, 3]
        assert relative_error(session.feed([3]), engine.logits(ids)[-1]) < 1e-4


def test_threads_may_share_a_session_for_short_feeds(backend):
    with load(fixture("mamba2"), backend, context=64) as engine, ThreadPoolExecutor(4) as pool:
        session = engine.session()
        list(pool.map(session.feed, [[5]] * 60))
        assert relative_error(session.feed([7]), engine.logits([5] * 60 + [7])[-1]) < 1e-4


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_nothing_is_copied(backend, duplicate):
    with load(fixture("llama"), backend) as engine:
        for each in (engine, engine.session()):
            with pytest.raises(TypeError, match="cannot be copied or pickled"):
                duplicate(each)


def in_new_process(body):
    """A process that hangs is ended by its alarm."""
    code = f"""
import os, resource, signal, threading
import enginecheck
from tests.support import fixture, recorded, relative_error
signal.alarm(100)
{textwrap.dedent(body)}"""
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@posix
def test_fork_while_another_thread_steps(backend):
    in_new_process(f"""
        engine, want = enginecheck.load(fixture("mamba2"), {backend!r}, threads=2), recorded("mamba2")
        session, over = engine.session(), threading.Event()

        def serve():
            global session
            while not over.is_set():
                session = engine.session()
                for token in want.ids[:-1]:
                    session.feed([token])

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        for _ in range(10):
            over.wait(0.002)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                error = relative_error(session.feed(want.ids[session.length :]), want.logits[-1])
                engine.close()
                os._exit(error > 3e-4)
            assert os.waitpid(child, 0)[1] == 0
        assert thread.is_alive()
        over.set()
        thread.join()
        """)


@posix
def test_more_shards_than_descriptors(tmp_path):

    tensors, config = support.read_tensors("llama"), support.read_config("llama")
    shards = {name: f"model-{index + 1:05}-of-{len(tensors):05}.safetensors" for index, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, tmp_path / shard, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(shards) > 16
    in_new_process(f"""
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
        source, want = {str(tmp_path)!r}, recorded("llama")
        assert relative_error(enginecheck.load(source, deep=True).logits(want.ids), want.logits) < 1e-4
        assert enginecheck.diff(source, fixture("llama"), deep=True).same
        assert enginecheck.fix(source, source + "-fixed", context=30).written
        """)
