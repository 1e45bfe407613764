import dataclasses
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from enginecheck.refusals import Findings
from enginecheck.refusals.catalogue import table
from enginecheck.text.checks import check_text, check_text_headers
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from fixtures.text import cases

SIZE = Tokenizer.from_str(cases.tokenizer_json()).get_vocab_size()
CHATML = {"chat_template": cases.CHATML, "eos_token": "<|im_end|>"}
NO_TOKENIZER = {"tokenizer.json": None}
MODEL = (cases.HERE / "tokenizer.model").read_bytes()


def found(checkpoint, rows=SIZE):
    """The warnings and notes of both checks: the code without `text.`, and the message."""
    findings = Findings()
    check_text_headers(checkpoint, rows, findings)
    check_text(checkpoint, rows, findings)
    assert not findings.refusals
    for kind, notices in (("warning", findings.warnings), ("note", findings.notes)):
        assert all(table("text")[notice.code].kind == kind for notice in notices)
    return [(notice.code.removeprefix("text."), notice.message) for notice in findings.warnings + findings.notes]


def test_sound_checkpoints_give_nothing(folder, gguf_file):
    assert found(folder(**CHATML)) == found(folder(), rows=SIZE + 64) == []
    assert found(gguf_file(cases.gguf_metadata("gpt2", "qwen2") | {"tokenizer.chat_template": cases.CHATML}), 999) == []
    # The next turn's opening is the stop token, as in GLM.
    template = "{% for m in messages %}{{ '<s>' if m.role == 'user' else '<tool>' }}{{ m.content }}{% endfor %}"
    assert found(folder(chat_template=template, eos_token="<s>")) == []


@pytest.mark.parametrize(
    ("files", "options", "code", "words"),
    [
        (NO_TOKENIZER | {"config.json": {"eos_token_id": 50256}}, {}, "no-tokenizer", "tokenizer.json"),
        ({"config.json": {"text_config": {"eos_token_id": SIZE}}}, {}, "stop-beyond-embedding", "text_config"),
        ({"generation_config.json": {"eos_token_id": [2, 2**70]}}, {}, "stop-beyond-embedding", "generation_config"),
        ({}, {"eos_token": "<new>"}, "stop-beyond-embedding", "<new>"),
        ({}, {"image_token": "<new>", **CHATML}, "unused-ids", "<new>"),
        ({}, {"pad_token": "<new>", **CHATML}, "tokens-beyond-embedding", "pad token '<new>'"),
        (
            {},
            {"pad_token": "<new>", **CHATML, "chat_template": cases.CHATML + "{{ pad_token }}"},
            "template-beyond-embedding",
            "<new>",
        ),
        (
            {},
            {"pad_token": "<new>", **CHATML, "chat_template": cases.CHATML + "{{ '<new>' if tools }}"},
            "template-beyond-embedding",
            "<new>",
        ),
        ({}, {**CHATML, "eos_token": "</s>"}, "turn-end-not-stop", "<|im_end|>"),
        (
            {"tokenizer.json": cases.tokenizer_json(bos=True)},
            {**CHATML, "chat_template": "<s>" + cases.CHATML},
            "bos-twice",
            "BOS",
        ),
        ({}, {"chat_template": "{% for %}"}, "template-unusable", "line 1"),
        ({}, {"chat_template": "{{ messages[0].text }}"}, "template-unusable", "leaves out"),
        ({}, {"chat_template": [{"name": "rag", "template": "x"}]}, "template-unusable", "default"),
        ({"chat_template.jinja": b"\xff"}, {}, "template-unusable", "chat_template.jinja"),
        ({"generation_config.json": "{"}, {}, "file-damaged", "generation_config.json"),
        ({"added_tokens.json": "[" * 100_000}, {}, "file-damaged", "added_tokens.json"),
        ({"tokenizer_config.json": "[]"}, {}, "tokenizer-unusable", "tokenizer_config.json"),
        ({"tokenizer.json": cases.tokenizer_json()[:900]}, {}, "tokenizer-unusable", "tokenizer.json"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1"}, {}, "tokenizer-unusable", "LFS"),
        (NO_TOKENIZER | {"tokenizer.model": MODEL[:900]}, {}, "tokenizer-unusable", "SentencePiece"),
        (NO_TOKENIZER | {"vocab.json": {}, "merges.txt": ""}, {}, "tokenizer-unusable", "tokenizer_class"),
    ],
)
def test_each_fault_of_the_files_is_one_notice(files, options, code, words, folder):
    [(got, message)] = found(folder(files, **options))
    assert got == code and words in message


def test_another_models_tokenizer(folder):
    assert [code for code, _ in found(folder(), rows=300)] == ["tokens-beyond-embedding"]


@pytest.mark.parametrize(
    ("metadata", "code", "words"),
    [
        ({}, "no-tokenizer", "no tokenizer"),
        (cases.gguf_metadata("gpt2"), "pre-tokenizer-missing", "tokenizer.ggml.pre"),
        (cases.gguf_metadata("gpt2", "novel"), "pre-tokenizer-unknown", "novel"),
        (cases.gguf_metadata("rwkv"), "tokenizer-unusable", "rwkv"),
        (cases.gguf_metadata("gpt2", "qwen2", merges=None), "tokenizer-unusable", "merges"),
        (cases.gguf_metadata("llama", token_type=[1, 1]), "tokenizer-unusable", "2 entries"),
        (cases.gguf_metadata("llama", tokens=[1, 2]), "tokenizer-unusable", "array of str"),
        (cases.gguf_metadata("gemma4", bos_token_id=None), "tokenizer-unusable", "bos_token_id"),
    ],
)
def test_a_gguf_that_takes_no_text_says_why(metadata, code, words, gguf_file):
    checkpoint = gguf_file(metadata)
    [(got, message)] = found(checkpoint)
    assert got == code and words in message
    with pytest.raises(TextError, match=words):
        Codec(checkpoint)


def test_a_gguf_stop_id_beyond_the_embedding(gguf_file):
    [(code, message)] = found(gguf_file(cases.gguf_metadata("llama", eos_token_id=5000)), 999)
    assert code == "stop-beyond-embedding" and "5000" in message


def test_the_header_check_imports_nothing_heavy(folder, tmp_path):
    folder(**CHATML)
    cases.write_gguf(tmp_path / "a.gguf", cases.gguf_metadata("gpt2", "qwen2"))
    script = """
import sys
from enginecheck.text.checks import check_text_headers
from enginecheck.loader import open_checkpoint
for checkpoint in map(open_checkpoint, sys.argv[1:]):
    check_text_headers(checkpoint, 999, checkpoint.findings)
print([name for name in ("numpy", "tokenizers", "jinja2", "enginecheck.engine") if name in sys.modules])
"""
    command = [sys.executable, "-c", script, tmp_path / "0", tmp_path / "a.gguf"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


WORDS = st.sampled_from(["", "<s>", "content", "1", "default", "name", "LlamaTokenizer", "GemmaTokenizer", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 2**40, 0.5]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)
SETTINGS = (
    "tokenizer_class added_tokens_decoder bos_token eos_token unk_token x_token extra_special_tokens chat_template"
)
KEYS = [*cases.gguf_metadata("llama", "x", merges=1, bos_token_id=1, add_eos_token=1), "tokenizer.chat_template"]
FUZZ = settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))


def survives(checkpoint):
    """Text fails only where the check has said so."""
    codes = {code for code, _ in found(checkpoint)}
    if codes & {"tokenizer-unusable", "pre-tokenizer-missing", "pre-tokenizer-unknown", "no-tokenizer"}:
        with pytest.raises(TextError):
            Codec(checkpoint).encode("Hello")
    elif not codes & {"template-unusable", "round-trip"}:
        codec = Codec(checkpoint)
        assert "fox" in codec.decode(codec.prompt_ids("a fox"))


@FUZZ
@given(options=st.dictionaries(st.sampled_from(SETTINGS.split()), VALUES, max_size=3))
def test_any_settings_give_a_codec_or_a_warning(options, folder):
    survives(folder(**options))


@FUZZ
@given(
    changes=st.dictionaries(
        st.sampled_from(KEYS), VALUES.filter(lambda value: not isinstance(value, list) or len(value) < 2), max_size=2
    ),
    model=st.sampled_from(["llama", "gpt2"]),
)
def test_any_metadata_gives_a_codec_or_a_warning(changes, model, gguf_file):
    survives(dataclasses.replace(gguf_file({}), config=cases.gguf_metadata(model, "qwen2") | changes))


@FUZZ
@given(at=st.integers(0, len(MODEL) - 1), byte=st.binary(min_size=1, max_size=1))
def test_a_damaged_sentencepiece_model_gives_a_codec_or_a_warning(at, byte, folder):
    survives(folder(NO_TOKENIZER | {"tokenizer.model": MODEL[:at] + byte + MODEL[at + 1 :]}))
