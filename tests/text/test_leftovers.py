"""What a training run leaves in the text files of llama-chat: each fault warns, at the depth where it shows."""

import json
import shutil

import gguf
import pytest

import enginecheck
from tests.support import copy_gguf, fixture

CHAT = fixture("llama-chat").parent
REPLY = json.loads((CHAT / "replies.json").read_text())["chat"]
TEMPLATE = (CHAT / "chat_template.jinja").read_text()
ROWS = 288
BOM = b"\xef\xbb\xbf"
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
LISTED = {
    str(n): {"content": text, "special": True} for n, text in enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
}


def edited(tmp_path, changes):
    """A copy with, for each file, keys to set, a function that edits its JSON, new bytes, or None to delete it."""
    folder = shutil.copytree(CHAT, tmp_path / "model", ignore=shutil.ignore_patterns("*.gguf", "*.npz"))
    for name, change in changes.items():
        path = folder / name
        if change is None:
            path.unlink()
        elif isinstance(change, bytes):
            path.write_bytes(change)
        else:
            table = json.loads(path.read_bytes()) if path.exists() else {}
            change(table) if callable(change) else table.update(change)
            path.write_text(json.dumps(table))
    return folder


def added(text, special):
    return lambda table: table["added_tokens"].append(
        table["added_tokens"][0] | {"id": ROWS, "content": text, "special": special}
    )


def append_eos(table):
    table["post_processor"]["single"].append({"SpecialToken": {"id": "<|im_end|>", "type_id": 0}})
    table["post_processor"]["special_tokens"] = {
        "<|im_end|>": {"id": "<|im_end|>", "ids": [2], "tokens": ["<|im_end|>"]}
    }


def with_bom(name):
    return {name: BOM + (CHAT / name).read_bytes()}


def warnings(source, deep):
    report = enginecheck.check(source, deep=deep)
    assert report.admitted
    return [(each.code.removeprefix("text."), each.message) for each in report.warnings]


def expect(source, plain, code, words):
    [(got, message)] = warnings(source, deep=True)
    assert (got, words in message) == (code, True), message
    assert warnings(source, deep=False) == ([(got, message)] if plain else [])


TOKENIZER, SETTINGS, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
FAULTS = {
    "metaspace": ({TOKENIZER: {"pre_tokenizer": METASPACE}}, False, "round-trip", "every space"),
    "no decoder": ({TOKENIZER: {"decoder": None}}, False, "round-trip", "Ġ"),
    "lower case": ({TOKENIZER: {"normalizer": {"type": "Lowercase"}}}, False, "round-trip", "'the quick"),
    "no newline": ({TOKENIZER: lambda t: t["model"]["vocab"].pop("Ċ")}, False, "round-trip", "changes text"),
    "no merges": ({TOKENIZER: lambda t: t["model"].update(merges=[])}, False, "token-split", "merges"),
    "dropout": ({TOKENIZER: lambda t: t["model"].update(dropout=0.1)}, False, "token-split", "dropout is 0.1"),
    "single word": (
        {TOKENIZER: lambda t: t["added_tokens"][1].update(single_word=True)},
        False,
        "token-split",
        "<|im_start|>",
    ),
    "split": ({SETTINGS: {"split_special_tokens": True}}, True, "token-split", "split_special_tokens"),
    "add_eos_token": ({SETTINGS: {"add_eos_token": True}}, True, "prompt-ends-turn", "add_eos_token"),
    "post-processor": ({TOKENIZER: append_eos}, False, "prompt-ends-turn", "<|im_end|>"),
    "ordinary stop": ({GENERATION: {"eos_token_id": [2, 265]}}, False, "stop-ordinary-token", "' the' (id 265)"),
    "overridden stop": ({"config.json": {"eos_token_id": 58}}, False, "stop-ordinary-token", "overrides"),
    "other stop": ({GENERATION: {"eos_token_id": 0}}, False, "turn-end-not-stop", "in generation_config.json"),
    "other stop, listed": (
        {GENERATION: {"eos_token_id": 0}, SETTINGS: {"added_tokens_decoder": LISTED}},
        True,
        "turn-end-not-stop",
        "(id 2)",
    ),
    "no stop": ({GENERATION: {"eos_token_id": None}}, True, "turn-end-not-stop", "transformers runs past"),
    "no generation config": (
        {GENERATION: None, "config.json": {"eos_token_id": 0}},
        False,
        "turn-end-not-stop",
        "in config.json",
    ),
    "another template": (
        {"chat_template.jinja": TEMPLATE.replace("im_end", "eot_id").encode()},
        False,
        "turn-end-not-stop",
        "no token",
    ),
    "pad": ({SETTINGS: {"pad_token": "[PAD]"}}, False, "tokens-beyond-embedding", "pad token '[PAD]'"),
    "pad, listed": (
        {SETTINGS: {"pad_token": "[PAD]"}, "added_tokens.json": {"[PAD]": ROWS}},
        True,
        "tokens-beyond-embedding",
        "padded batches",
    ),
    "pad id": ({GENERATION: {"pad_token_id": ROWS}}, True, "tokens-beyond-embedding", GENERATION),
    "added word": ({TOKENIZER: added("enginecheck", False)}, False, "tokens-beyond-embedding", "'enginecheck'"),
    "gap": ({TOKENIZER: lambda t: t["model"]["vocab"].update(gh=5000)}, False, "tokens-beyond-embedding", "(id 5000)"),
    "BOM in the template's text": (
        {"chat_template.jinja": None, SETTINGS: {"chat_template": "\ufeff" + TEMPLATE}},
        True,
        "byte-order-mark",
        "every prompt",
    ),
    "UTF-16": ({SETTINGS: (CHAT / SETTINGS).read_text().encode("utf-16")}, True, "tokenizer-unusable", "UTF-16"),
    **{
        f"BOM in {name}": (with_bom(name), True, "byte-order-mark", name)
        for name in (TOKENIZER, SETTINGS, GENERATION, "chat_template.jinja")
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_of_the_files_is_one_warning(fault, tmp_path):
    changes, *want = FAULTS[fault]
    expect(edited(tmp_path, changes), *want)


def retyped(token):
    kinds = gguf.GGUFReader(CHAT / "model.gguf").fields["tokenizer.ggml.token_type"].contents()
    return {"tokenizer.ggml.token_type": [*kinds[:token], 1, *kinds[token + 1 :]]}


@pytest.mark.parametrize(
    ("metadata", "plain", "code", "words"),
    [
        (retyped(1), False, "token-split", "<|im_start|>"),
        ({"tokenizer.ggml.add_eos_token": True}, True, "prompt-ends-turn", "add_eos_token"),
        ({"tokenizer.ggml.eos_token_id": 265}, False, "stop-ordinary-token", "' the'"),
        ({"tokenizer.ggml.padding_token_id": ROWS}, True, "tokens-beyond-embedding", "padding_token_id"),
        ({"tokenizer.chat_template": "\ufeff" + TEMPLATE}, True, "byte-order-mark", "every prompt"),
    ],
)
def test_each_fault_of_a_gguf_is_one_warning(metadata, plain, code, words, tmp_path):
    expect(copy_gguf("llama-chat", tmp_path, metadata=metadata), plain, code, words)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {GENERATION: None},
        {SETTINGS: {"added_tokens_decoder": LISTED}},
        {TOKENIZER: added("<image_soft_token>", True)},  # as in Gemma 3 1B
        {TOKENIZER: append_eos, "modules.json": b"[]"},  # as in Qwen3-Embedding
        {SETTINGS: {"add_eos_token": True}, "chat_template.jinja": None},
    ],
)
def test_what_publishers_ship_does_not_warn(changes, tmp_path):
    assert warnings(edited(tmp_path, changes), deep=True) == []


def test_llama_cpp_knows_the_end_of_a_turn_by_its_text(tmp_path):
    assert warnings(copy_gguf("llama-chat", tmp_path, metadata=retyped(2)), deep=True) == []


@pytest.mark.parametrize(
    "changes",
    [{"config.json": {"eos_token_id": REPLY["reply_ids"][2]}}, with_bom("chat_template.jinja"), with_bom(TOKENIZER)],
)
def test_the_engine_still_gives_the_whole_reply(changes, tmp_path):
    with enginecheck.load(edited(tmp_path, changes), "numpy") as engine:
        assert "".join(engine.generate(REPLY["messages"])) == REPLY["reply"]
        assert len(engine.report.warnings) == 1
