"""tekken.json and tiktoken.model give the ids of mistral-common and tiktoken."""

import json

import pytest

import enginecheck
from enginecheck.loader import open_config
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from tests.support import FIXTURES, copy_safetensors, read_tensors
from tests.text.ranks import kimi_files, tekken_files

RECORDED = json.loads((FIXTURES / "text" / "ranks.json").read_text())
TOKENS, PATTERN = RECORDED["tokens"], RECORDED["pattern"]
WRITERS = {"tekken": lambda folder: tekken_files(folder, TOKENS, PATTERN), "kimi": lambda at: kimi_files(at, TOKENS)}


def codec_of(folder):
    return Codec(open_config(folder, None))


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_the_makers_ids(kind, edited, tmp_path):
    for file in WRITERS[kind](tmp_path).glob("t*") if edited else WRITERS[kind](tmp_path).glob("none"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n"))
    codec = codec_of(tmp_path)
    assert [codec.encode(text) for text in RECORDED["texts"]] == RECORDED[kind]
    assert [codec.decode(ids, skip_special=True) for ids in RECORDED[kind]] == RECORDED["texts"]


def test_tekkens_special_tokens(tmp_path):
    codec = codec_of(WRITERS["tekken"](tmp_path))
    assert codec.encode("".join(RECORDED["special"]), add_special=False) == list(range(22))
    assert codec.stop_ids == {2}
    cut = tekken_files(tmp_path, TOKENS, PATTERN, ["<unk>", "<s>", "</s>", "[THINK]"], default_vocab_size=30 + 256)
    assert codec_of(cut).encode("[THINK]the") == [1, 3, *(30 + byte for byte in b"the")]


def test_kimis_special_tokens_and_template(tmp_path):
    codec = codec_of(kimi_files(tmp_path, TOKENS, chat_template="{{ messages[0].content }}<|im_end|><think>"))
    assert codec.prompt_ids("a") == [97, 702, 703]
    assert (codec.decode([97, 702, 703], skip_special=True), codec.stop_ids) == ("a<think>", {701})


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda at: kimi_files(at, TOKENS, auto_map={}), "how text is cut"),
        (lambda at: kimi_files(at, TOKENS[1:]), "256 bytes"),
        (lambda at: kimi_files(at, [*TOKENS, TOKENS[0]]), "twice"),
        (lambda at: kimi_files(at, TOKENS, added_tokens_decoder={10**12: {"content": "a"}}), "outside"),
        (lambda at: tekken_files(at, TOKENS, PATTERN, version="v13"), "special_tokens"),
        (lambda at: tekken_files(at, TOKENS, PATTERN, default_num_special_tokens=10**12), "do not fit"),
        (lambda at: tekken_files(at, TOKENS, r"\p{N}{1,3}+"), "possessive"),
    ],
)
def test_an_unusable_file_says_why(write, words, tmp_path):
    with pytest.raises(TextError, match=words):
        codec_of(write(tmp_path))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_model_takes_text(kind, tmp_path):
    tables = {name: each.repeat(14, 0) for name, each in read_tensors("llama").items() if len(each) == 72}
    stops = {"eos_token_id": 2, "bos_token_id": 1} if kind == "tekken" else {"eos_token_id": 701, "bos_token_id": 700}
    source = copy_safetensors("llama", tmp_path, config={"vocab_size": 72 * 14, **stops}, tensors=tables)
    for file in WRITERS[kind](tmp_path / "tokenizer").glob("t*"):
        file.rename(source / file.name)
    report = enginecheck.check(source, deep=True)
    assert (report.refusals, report.warnings) == ((), ())
    with enginecheck.load(source) as engine:
        assert engine.tokenizer.encode(RECORDED["texts"][0]) == RECORDED[kind][0]
