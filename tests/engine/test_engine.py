"""Sessions, their errors, threads, and generation."""

import gc
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import enginecheck
from enginecheck import ContextFull, Engine, Refused, TextError, load
from enginecheck.examine.options import Options
from tests import support
from tests.support import MODELS, copy_safetensors, fixture, recorded, relative_error

LLAMA = recorded("llama")


@pytest.fixture(params=support.BACKENDS)
def backend(request):
    return request.param


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([1, 72], "72 is out of range"),
        ([-1], "-1 is out of range"),
        ([2**70], "out of range"),
        ([], "at least one"),
        ([[1, 2]], "flat list"),
        (3, "flat list"),
        ([1.0], "whole numbers"),
        ([True], "whole numbers"),
        ("12", "flat list"),
        ([0] * 9, "context is full"),
    ],
)
def test_bad_ids_leave_the_session_usable(backend, ids, words):
    with load(fixture("llama"), backend, context=12) as engine:
        session = engine.session()
        session.feed(LLAMA.ids[:4])
        with pytest.raises(ValueError, match=words):
            session.feed(ids)
        assert session.length == 4
        last = session.feed(np.array(LLAMA.ids[4:12]))
        assert (last.dtype, last.shape) == (np.float32, (72,))
        assert relative_error(last, LLAMA.logits[11]) < 1e-4
        with pytest.raises(ContextFull):
            session.feed([0])


@pytest.mark.parametrize("name", ["llama-dynamic", "gemma2", "qwen3_5_text", "mamba2"])
def test_an_input_of_several_steps_is_one_pass(backend, name):
    """The interpreter sees the whole input at once, and matches transformers on the recorded ids."""
    from enginecheck.examine.headers import examine

    graph, weights = examine(fixture(name), Options(context=600)).traced.graph, support.read_tensors(name)
    want = recorded(name)
    assert relative_error(enginecheck.interpret(graph, {**weights, "ids": want.ids}), want.logits) < 1e-4
    ids = np.random.default_rng(0).integers(72, size=530)
    whole = enginecheck.interpret(graph, {**weights, "ids": ids})
    with load(fixture(name), backend, context=600) as engine:
        assert relative_error(engine.logits(ids), whole) < 1e-4
        assert relative_error(engine.session().feed(ids), whole[-1]) < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text", "deepseek_v3", "mamba2"])
def test_sessions_fed_together_give_what_lone_ones_do(backend, name):
    want = recorded(name)
    with load(fixture(name), backend) as engine:
        sessions = [engine.session() for _ in range(12)]
        first = engine.feed_many([(each, want.ids[: 14 + index]) for index, each in enumerate(sessions)])
        second = engine.feed_many({each: [want.ids[each.length]] for each in sessions})
        with pytest.raises(ValueError, match="only once"):
            engine.feed_many([(sessions[0], [1])] * 2)
        with pytest.raises(ValueError, match="out of range"):
            engine.feed_many([(sessions[0], [1]), (sessions[1], [999])])
        assert sessions[0].length == 15
    assert relative_error(first, want.logits[13:25]) < 1e-4
    assert relative_error(second, want.logits[14:26]) < 1e-4


def test_threads_give_the_logits_of_lone_sessions(backend):
    prompts = [LLAMA.ids[start:] for start in range(8)]
    with load(fixture("llama"), backend) as engine, ThreadPoolExecutor(8) as pool:
        alone = [support.decode(engine, ids, 3) for ids in prompts]
        together = list(pool.map(lambda ids: support.decode(engine, ids, 3), prompts))
    for got, want in zip(together, alone, strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_closed_engine_says_so(backend):
    with load(fixture("llama"), backend) as engine, load(fixture("llama"), backend) as other:
        session = engine.session()
        kept = engine.logits(LLAMA.ids)
        with pytest.raises(ValueError, match="another engine"):
            other.feed_many([(session, [1])])
    engine.close()
    for use in (engine.session, lambda: session.feed([1]), lambda: engine.logits([1])):
        with pytest.raises(RuntimeError, match="closed"):
            use()
    assert relative_error(kept, LLAMA.logits) < 1e-4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loads_and_closes_leak_nothing(backend):
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps, open("/proc/self/statm") as statm:
            mapped, pages = maps.read().count("model.gguf"), int(statm.read().split()[1])
        counts = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), threading.active_count(), mapped
        return counts, pages * os.sysconf("SC_PAGE_SIZE")

    def cycle(times):
        for _ in range(times):
            with load(fixture("llama-chat", "gguf"), backend, threads=2) as engine:
                engine.session().feed([1, 2, 3])
        return engine  # a closed engine that is still referred to holds nothing either

    cycle(10)
    counts, resident = held()
    engine = cycle(200)
    after = held()
    assert (after[0], engine.backend) == (counts, backend)
    assert after[1] - resident < 4 << 20


def test_load_checks_first(tmp_path):
    with pytest.raises(Refused) as caught:
        load(fixture("qwen2"), target="minimal")
    assert caught.value.refusals == enginecheck.check(fixture("qwen2"), target="minimal").refusals
    # A target may list more than the builtin engine computes.
    generous = tmp_path / "generous.toml"
    generous.write_text('extends = "builtin"\n[units]\nattention = ["grouped", "bidirectional"]\n')
    folder = copy_safetensors("llama", tmp_path / "model", config={"is_causal": False})
    assert enginecheck.check(folder, target=generous).admitted
    with pytest.raises(Refused, match="not causal"):
        load(folder, target=generous)
    with pytest.raises(ValueError, match="unknown backend"):
        load(fixture("llama"), backend="tpu")


@pytest.mark.parametrize("spelling", support.SPELLINGS)
def test_greedy_replies_are_those_of_transformers(backend, spelling):
    replies = json.loads((MODELS / "llama-chat" / "replies.json").read_text())
    with load(fixture("llama-chat", spelling), backend) as engine:
        chat, plain, most = replies["chat"], replies["plain"], replies["max_tokens"]
        assert "".join(engine.generate(chat["messages"], max_tokens=most)) == chat["reply"]
        assert "".join(engine.generate(chat["messages"][0]["content"], max_tokens=most)) == chat["reply"]
        assert "".join(engine.generate(plain["prompt"], max_tokens=most, chat=False)) == plain["reply"]


def test_sampling_follows_its_seed():
    with load(fixture("llama-chat")) as engine:
        texts = ["".join(engine.generate("Hi", 12, 1.5, seed, top_k=40, top_p=0.98)) for seed in (1, 1, 2)]
        assert texts[0] == texts[1] != texts[2]
        assert "".join(engine.generate("Hi", 5, 9.0, 1, top_k=1)) == "".join(engine.generate("Hi", 5))


def test_ids_work_without_a_tokenizer():
    with load(fixture("llama")) as engine:
        with pytest.raises(TextError, match="tokenizer"):
            engine.generate("Hi")
        assert engine.logits([1]).shape == (1, 72)


DECODER_CALLS = {
    "generate": lambda engine: engine.generate("a"),
    "logits": lambda engine: engine.logits([1]),
    "outputs": lambda engine: engine.outputs([1]),
    "feed_many": lambda engine: engine.feed_many([]),
    "session": lambda engine: engine.session(),
    "tokenizer": lambda engine: engine.tokenizer,
}
ENCODER_CALLS = {
    name: lambda engine, name=name: getattr(engine, name)(np.zeros((1, 3, 12, 12), "f4"))
    for name in ("encode", "classify", "preprocess")
}


@pytest.mark.parametrize(
    ("source", "task", "fitting", "wrong"),
    [
        ("models/llama", "generate", "generate", ENCODER_CALLS),
        ("vision/vit", "classify", "classify", DECODER_CALLS),
        ("vision/clip", "embed", "encode", DECODER_CALLS | {"classify": ENCODER_CALLS["classify"]}),
    ],
)
def test_a_call_for_another_task_names_the_task_and_a_call_that_fits(source, task, fitting, wrong):
    with load(MODELS.parent / source) as engine:
        assert (type(engine), engine.task) == (Engine, task)
        for name, call in wrong.items():
            with pytest.raises(TypeError, match=f"`{name}` does not apply .* task is '{task}': use `{fitting}`"):
                call(engine)
