"""Prompts and tokenizers that would take gigabytes are refused before they do."""

import dataclasses
import json

import pytest

import enginecheck
from enginecheck.text import from_files
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from fixtures.text import cases
from tests.support import fixture

HUGE = "word " * 4_000_000


def watched(codec):
    """The lengths of the texts that reach the tokenizer from now on."""
    lengths, encode = [], codec.lexicon.encode
    codec.lexicon = dataclasses.replace(codec.lexicon, encode=lambda text: lengths.append(len(text)) or encode(text))
    return lengths


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("prompt", "chat"),
    [
        (HUGE, False),
        (HUGE, None),
        ([{"role": "system", "content": HUGE}, {"role": "user", "content": "a"}], None),
        ([{"role": "user", "content": "a"}] * 1_000_000, None),
    ],
    ids=["text", "one message", "system", "many messages"],
)
def test_a_huge_prompt_is_refused_before_it_is_tokenised(container, prompt, chat):
    with enginecheck.load(fixture("llama-chat", container), "numpy") as engine:
        lengths = watched(engine.tokenizer)
        with pytest.raises(TextError, match="the context has room for 256"):
            engine.generate(prompt, chat=chat)
    assert lengths == []


def test_one_long_token_does_not_let_a_huge_prompt_through(folder):
    codec = Codec(folder(extra_special_tokens=["<" + "x" * 5000 + ">"]))
    lengths = watched(codec)
    with pytest.raises(TextError, match=r"at least [\d,]+ tokens, and the context has room for 8,192"):
        codec.prompt_ids(HUGE, room=8192)
    assert sum(lengths) < 100_000


def test_a_long_prompt_that_just_fits_is_taken(folder):
    codec = Codec(folder())
    for text in ("<|endoftext|>" * 5000, "Hello world, 123 é\n" * 3000):
        ids = codec.encode(text)
        assert codec.prompt_ids(text, room=len(ids)) == ids


def test_the_start_of_a_long_text(folder):
    codec = Codec(folder())
    want, lengths = codec.encode(HUGE[:200_000]), watched(codec)
    assert [codec.encode_start(HUGE, count) for count in (5, 20_000)] == [want[:5], want[:20_000]]
    assert max(lengths) < 200_000


def test_none_means_the_default():
    path = fixture("llama-chat")
    want = json.loads((path.parent / "replies.json").read_text())["chat"]
    nothing = dict.fromkeys(("max_tokens", "temperature", "seed", "top_k", "top_p", "stop", "chat"))
    with enginecheck.load(path, backend=None, target=None, ignore=None) as engine:
        assert "".join(engine.generate(want["messages"], **nothing)) == want["reply"]


def test_a_deep_load_parses_the_tokenizer_once(monkeypatch):
    calls, read = [], from_files.read_files
    monkeypatch.setattr(from_files, "read_files", lambda *given: calls.append(1) or read(*given))
    with enginecheck.load(fixture("llama-chat"), "numpy", deep=True) as engine:
        assert (engine.tokenizer.stop_ids, engine.report.unchecked, calls) == ({2}, (), [1])


def replace(pattern, content, kind="String"):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def with_stage(stage, key, steps):
    return json.dumps(json.loads(cases.tokenizer_json()) | {stage: {"type": "Sequence", key: steps}})


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
DOUBLING = with_stage("normalizer", "normalizers", [replace("o", "oo")] * 10)


@pytest.mark.parametrize(
    "file",
    [
        DOUBLING,
        DOUBLING.replace('"normalizer"', '"norm\\u0061\\u006Cizer"'),
        with_stage("normalizer", "normalizers", [replace("a", "bb"), replace("b", "aa")] * 5),
        with_stage("normalizer", "normalizers", [replace("a", "AA"), {"type": "Lowercase"}] * 10),
        with_stage("normalizer", "normalizers", [replace("x*", "y", "Regex")] * 10),
        with_stage("normalizer", "normalizers", [replace("a", "b" * 1000)]),
        with_stage("normalizer", "normalizers", [{"type": "ByteLevel"}] * 10),
        with_stage("pre_tokenizer", "pretokenizers", [BYTE_LEVEL] * 10),
        with_stage("decoder", "decoders", [replace("a", "aa")] * 10),
    ],
    ids=range(9),
)
def test_stages_that_grow_are_refused_before_they_run(file, folder):
    with pytest.raises(TextError, match=r"tokenizer\.json .* more than 64 times as long"):
        Codec(folder({"tokenizer.json": file}))


def test_replacements_that_do_not_feed_each_other_are_taken(folder):
    steps = [replace(letter, "1234") for letter in "abcdefgh"]
    codec = Codec(folder({"tokenizer.json": with_stage("normalizer", "normalizers", steps)}))
    assert codec.decode(codec.encode("a-h")) == "1234-1234"


def test_a_post_processor_that_adds_too_much(folder):
    table = json.loads(cases.tokenizer_json(bos=True))
    table["post_processor"]["special_tokens"]["<s>"] |= {"ids": [1] * 2000, "tokens": ["<s>"] * 2000}
    with pytest.raises(TextError, match="more than 1,024 tokens"):
        Codec(folder({"tokenizer.json": json.dumps(table)}))
