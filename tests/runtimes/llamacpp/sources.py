"""Safetensors checkpoints with a tokenizer, as the lines of fixtures/conversions/sources.jsonl describe them."""

import json
import string
import struct

import numpy as np

from tests import support

ROWS = 72  # of each fixture's embedding
_NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GLM = ("<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]")
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def write(line, folder):
    """Write a line's checkpoint, and return its folder."""
    tensors = {name: np.ones(shape, np.float32) for name, shape in line.get("tensors", {}).items()}
    support.copy_safetensors(line["fixture"], folder, config=line.get("set"), tensors=tensors)
    return write_tokenizer(line, folder)


def write_tokenizer(line, folder):
    """Write a line's tokenizer and other files, and return the folder."""
    special = [*_NAMED.values(), *(_GLM if line.get("glm") else ())]
    size = ROWS + line.get("more", 0)
    pairs = [first + second for first in "ab" for second in string.ascii_lowercase]
    tokens = [*special, "▁", *string.ascii_lowercase, *pairs][:size]
    ids = {text: place for place, text in enumerate(tokens)} | ({tokens[-1]: line["last"]} if "last" in line else {})
    added = {ids[text]: text for text in special} | ({line["added"]: "<extra>"} if "added" in line else {})
    listed = {token: {"content": text, **_FLAGS} for token, text in added.items()}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **_NAMED, "added_tokens_decoder": listed}
    files = {"tokenizer_config.json": settings | line.get("settings", {}), **line.get("files", {})}
    if "sentencepiece" in line["tokenizer"]:
        (folder / "tokenizer.model").write_bytes(_sentencepiece(tokens))
    if line["tokenizer"] != "sentencepiece":
        files["tokenizer.json"] = _definition(ids, listed, "fallback" in line["tokenizer"])
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value), encoding="utf-8")
    if name := line.get("bom"):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes())
    if name := line.get("cut"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-3])
    return folder


def _definition(ids, listed, fallback):
    merges = [list(text) for text in ids if len(text) == 2]
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, **entry} for token, entry in listed.items()],
        "pre_tokenizer": None if fallback else _BYTE_LEVEL,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]} if fallback else _BYTE_LEVEL,
        "model": {"type": "BPE", "byte_fallback": fallback, "vocab": ids, "merges": merges},
    }


def _sentencepiece(tokens):
    """A BPE ModelProto: each piece with its score and type, then the trainer's and the normalizer's settings."""

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3}
    pieces = (
        field(1, field(1, text.encode()) + struct.pack("<BfBB", 0x15, -place, 0x18, kinds.get(text, 1)))
        for place, text in enumerate(tokens)
    )
    return b"".join(pieces) + field(2, b"\x18\x02") + field(3, field(1, b"identity"))
