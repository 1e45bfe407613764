"""What one request takes and gives."""

import asyncio
import json

import numpy as np
import pytest

from enginecheck import ContextFull, TextError, Usage, load
from enginecheck.engine.decoder.sampling import Penalties, Sampler
from tests.engine.serving.support import held
from tests.support import FIXTURES, MODELS, SPELLINGS, copy_gguf, copy_safetensors, fixture, recorded, relative_error

REPLIES = json.loads((MODELS / "llama-chat" / "replies.json").read_text())
CHAT, PLAIN = REPLIES["chat"], REPLIES["plain"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_messages_text_and_ids_get_the_replies_of_transformers(spelling):
    with load(fixture("llama-chat", spelling)) as engine:
        for want, prompt, options in (
            (CHAT, CHAT["messages"], {}),
            (CHAT, np.array(CHAT["prompt_ids"]), {}),
            (PLAIN, PLAIN["prompt"], {"chat": False}),
        ):
            got = engine.complete(prompt, cache=False, **options)
            assert (got.text, list(got.ids), got.finish_reason) == (want["reply"], want["reply_ids"], "stop")
            assert got.usage == Usage(len(want["prompt_ids"]), len(want["reply_ids"]), 0)


def test_events_add_up_and_only_the_last_ends(engine):
    stream = engine.stream(CHAT["messages"])
    *events, last = stream
    assert "".join(each.text for each in (*events, last)) == stream.result().text == CHAT["reply"]
    assert {(each.finish_reason, each.usage) for each in events} == {(None, None)}
    assert last.usage.total_tokens == stream.prompt_tokens + len(events) + 1
    assert list(stream) == []


@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({"max_tokens": 0}, "", 0, "length"),
        ({"max_tokens": 3}, "o)X", 3, "length"),
        ({"max_tokens": 13}, CHAT["reply"], 13, "stop"),
        ({"stop": ["tJK", "zz"]}, "o)Xa", 6, "stop"),
        ({"stop": "tJK", "max_tokens": 6}, "o)Xa", 6, "stop"),
        ({"stop": "tJK", "max_tokens": 5}, "o)XatJ", 5, "length"),
        ({"ignore_eos": True, "max_tokens": 13}, CHAT["reply"], 13, "length"),
    ],
)
def test_ends(engine, options, text, count, reason):
    got = engine.complete(CHAT["messages"], **options)
    assert (got.text, got.usage.completion_tokens, got.finish_reason) == (text, count, reason)


def test_a_reply_ends_with_the_context(engine):
    got = engine.complete([5] * 760, max_tokens=None, ignore_eos=True)
    assert (len(got.ids), got.finish_reason) == (9, "length")


def test_logprobs_are_those_of_transformers_whatever_is_drawn():
    want = recorded("llama")
    logs = want.logits[-1] - np.log(np.exp(want.logits[-1].astype(np.float64)).sum())
    worst = int(logs.argmin())
    with load(fixture("llama")) as engine:
        got = engine.complete(want.ids, max_tokens=1, logprobs=4, temperature=0.5, logit_bias={worst: 100})
    (token,) = got.logprobs
    assert (got.text, token.id, [each.id for each in token.top]) == ("", worst, np.argsort(-logs)[:4].tolist())
    assert relative_error([each.logprob for each in (token, *token.top)], [logs.min(), *-np.sort(-logs)[:4]]) < 1e-4


def test_logprobs_spell_their_tokens(engine):
    *tokens, end = engine.complete(CHAT["messages"], logprobs=0).logprobs
    assert b"".join(each.bytes for each in tokens).decode() == "".join(each.token for each in tokens) == CHAT["reply"]
    assert (end.token, end.top) == ("<|im_end|>", ())


def test_a_checkpoint_without_a_tokenizer_stops_at_its_own_token(tmp_path):
    folder = copy_safetensors("llama", tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7]}')
    with load(folder) as engine:
        got = engine.complete([1, 2], logit_bias={7: 100})
        assert (got.ids, got.finish_reason) == ((7,), "stop")
        with pytest.raises(TextError, match="tokenizer"):
            engine.complete([1, 2], stop="a")


def test_penalties_by_hand():
    penalties = Penalties(5, [0, 1, 9], repetition=2, presence=0.5, frequency=0.25, bias={3: -np.inf, 1: -1})
    for token in (2, 2, 0):
        penalties.add(token)
    logits = np.array([4, -1, 6, 9, 1], np.float32)
    got = penalties.applied(logits)
    assert got[[0, 1, 2, 4]].tolist() == [2 - 0.75, -4, 3 - 1, 1]
    assert 3 not in {Sampler(5, seed=seed)(got) for seed in range(30)}
    assert logits.tolist() == [4, -1, 6, 9, 1]


def test_min_p_is_a_share_of_the_likeliest():
    logits = np.log(np.array([0.5, 0.06, 0.3, 0.04, 0.1], np.float32))
    assert Sampler(1, min_p=0.1).candidates(logits)[0].tolist() == [0, 1, 2, 4]
    assert Sampler(0.5, min_p=0.1).candidates(logits)[0].tolist() == [0, 2]


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_a_heavy_penalty_ends_repeats(engine, penalty):
    got = engine.complete(CHAT["messages"], max_tokens=20, ignore_eos=True, **{penalty: 1000})
    assert len(set(got.ids)) == 20 and len(set(CHAT["reply_ids"])) < len(CHAT["reply_ids"])


@pytest.mark.oracle
def test_penalties_and_min_p_are_those_of_transformers(engine):
    import torch
    from transformers import AutoModelForCausalLM, MinPLogitsWarper, TemperatureLogitsWarper, TopPLogitsWarper

    model = AutoModelForCausalLM.from_pretrained(MODELS / "llama-chat", dtype=torch.float32)
    ids, bias = CHAT["prompt_ids"], {2: -9.0, 69: 0.5}
    options = {"repetition_penalty": 1.3, "sequence_bias": [[[token], value] for token, value in bias.items()]}
    want = model.generate(torch.tensor([ids]), max_new_tokens=60, **options)[0, len(ids) :]
    assert list(engine.complete(ids, max_tokens=60, repetition_penalty=1.3, logit_bias=bias).ids) == want.tolist()

    logits = np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)
    scores = torch.from_numpy(logits)[None].double()
    for warper in (TemperatureLogitsWarper(1.5), TopPLogitsWarper(0.9), MinPLogitsWarper(0.05)):
        scores = warper(None, scores)
    kept = Sampler(1.5, top_p=0.9, min_p=0.05).candidates(logits)[0]
    assert kept.tolist() == np.flatnonzero(scores[0].isfinite()).tolist()


@pytest.mark.parametrize(
    ("stored", "same"),
    [
        ({"do_sample": True}, {"temperature": 1.0, "top_k": 50}),
        ({"do_sample": True, "temperature": 3, "top_k": 0, "min_p": 0.4}, {"temperature": 3, "min_p": 0.4}),
        ({"temperature": 3, "repetition_penalty": 5}, {"repetition_penalty": 5}),
        ({"general.sampling.temp": 3.0, "general.sampling.top_p": 0.5}, {"temperature": 3, "top_p": 0.5}),
    ],
)
def test_the_checkpoints_defaults_apply_on_request(stored, same, tmp_path):
    if "general.sampling.temp" in stored:
        source = copy_gguf("llama-chat", tmp_path, metadata=stored)
    else:
        source = copy_safetensors("llama-chat", tmp_path)
        (source / "generation_config.json").write_text(json.dumps(stored | {"eos_token_id": 2}))
    with load(source) as engine:

        def ids(**options):
            return list(engine.complete(CHAT["messages"], max_tokens=24, seed=1, **options).ids)

        assert ids(checkpoint_defaults=True) == ids(**same) != ids() == CHAT["reply_ids"]
        assert ids(checkpoint_defaults=True, temperature=0, repetition_penalty=1) == CHAT["reply_ids"]


def test_a_bad_default_is_the_checkpoints_fault(tmp_path):
    source = copy_safetensors("llama-chat", tmp_path)
    (source / "generation_config.json").write_text('{"do_sample": true, "top_p": 7}')
    with load(source) as engine:
        with pytest.raises(ValueError, match="the checkpoint's sampling settings cannot be used: top_p"):
            engine.complete("a", checkpoint_defaults=True)
        assert engine.complete("a", checkpoint_defaults=True, top_p=1, max_tokens=1).ids


def test_arguments_reach_the_template(engine):
    engine.tokenizer = engine.tokenizer.with_template("{{ messages[0].content }}{{ ending }}")
    got = engine.complete("The capital", template_args={"ending": " of France is"})
    assert got.text == PLAIN["reply"]


def test_bad_arguments_raise_at_the_call(engine):
    for prompt, options, error, words in [
        ("a", {"temprature": 1}, TypeError, "no setting 'temprature'"),
        ("a", {"min_p": 2}, ValueError, "min_p"),
        ("a", {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ("a", {"presence_penalty": np.nan}, ValueError, "presence_penalty"),
        ("a", {"frequency_penalty": "1"}, ValueError, "frequency_penalty"),
        ("a", {"logit_bias": {9999: 1}}, ValueError, "logit_bias names 9999"),
        ("a", {"logit_bias": {1: np.inf}}, ValueError, "logit_bias for 1"),
        ("a", {"logit_bias": [1]}, ValueError, "logit_bias must map"),
        ("a", {"logprobs": True}, ValueError, "logprobs"),
        ("a", {"max_tokens": -1}, ValueError, "max_tokens"),
        ("a", {"stop": [""]}, ValueError, "stop"),
        ("a", {"cache": "no"}, ValueError, "cache must be True or False"),
        ("a", {"schema": {"type": "null"}, "ignore_eos": True}, ValueError, "ignore_eos cannot go with a schema"),
        ("a " * 999, {}, TextError, "the context has room for 768"),
        ([1] * 769, {}, ContextFull, "the context has room for 768"),
        ([1, 9999], {}, ValueError, "out of range"),
        ([1, 2.5], {}, ValueError, "whole numbers"),
        ([1], {"chat": True}, ValueError, "token ids takes no chat"),
        ([], {}, TextError, "a prompt is"),
    ]:
        with pytest.raises(error, match=words):
            engine.stream(prompt, **options)
    assert engine.stats() == (0, 0, 0, 0)


@pytest.mark.parametrize(("source", "fitting"), [("encoder_decoders/t5", "generate"), ("encoders/bert", "embed")])
def test_only_a_language_model_takes_requests(source, fitting):
    with load(FIXTURES / source) as engine:
        for call in ("complete", "stream"):
            with pytest.raises(TypeError, match=f"`{call}` does not apply .* use `{fitting}`"):
                getattr(engine, call)("a")


def test_under_asyncio(engine):
    async def pieces():
        async with engine.stream(CHAT["messages"]) as events:
            return "".join([each.text async for each in events])

    async def main():
        with held(engine):
            work = asyncio.gather(
                pieces(), engine.acomplete(PLAIN["prompt"], chat=False), engine.stream(CHAT["messages"])
            )
            await asyncio.sleep(0.01)  # the loop runs while they wait
        return await work

    text, plain, chat = asyncio.run(main())
    assert (text, plain.text, chat.text) == (CHAT["reply"], PLAIN["reply"], CHAT["reply"])


def test_a_cancelled_task_cancels_its_request(engine):
    async def main():
        with held(engine):
            stream = engine.stream("a", max_tokens=None, ignore_eos=True)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream, 0.01)
        return await stream

    assert asyncio.run(main()).finish_reason == "cancelled"
    assert engine.stats() == (0, 0, 0, 0)
