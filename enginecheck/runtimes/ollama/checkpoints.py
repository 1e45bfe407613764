"""The checkpoints that script.py gives to Ollama, which takes only text: in each, token 17 is the text `<017>`.

It is loaded by its path, and imports no enginecheck.
"""

from __future__ import annotations

import json
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

_UINT32, _INT32, _BOOL, _STRING, _ARRAY = 4, 5, 7, 8, 9  # GGUF's value types
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_USER_DEFINED = 4  # a token that is matched whole, and is shown when it is generated


def text_of(token: int) -> str:
    """The text of a token id."""
    return f"<{token:03d}>"


def copy_safetensors(source: Path, target: Path) -> int:
    """Copy a folder and add the tokenizer. Returns the number of tokens."""
    shutil.copytree(source, target)  # Ollama follows no link out of a folder
    config = json.loads((source / "config.json").read_bytes())
    size: int = (config.get("text_config") or config).get("vocab_size") or config["vocab_size"]
    tokens = [{"id": token, "content": text_of(token)} for token in range(size)]
    special = {"bos_token": text_of(1), "eos_token": text_of(2), "add_bos_token": False, "add_eos_token": False}
    (target / "tokenizer.json").write_text(json.dumps({"added_tokens": tokens, "model": {"merges": ["a b"]}}))
    (target / "tokenizer_config.json").write_text(json.dumps(special))
    return size


def copy_gguf(source: Path, target: Path) -> int:
    """Copy a file with the tokenizer in place of its own. Returns the number of tokens."""
    with source.open("rb") as file, target.open("wb") as copy:
        magic, tensors, keys = struct.unpack("<8sQQ", file.read(24))
        pairs = {_read_text(file): _read_value(file) for _ in range(keys)}
        infos = b"".join(_read_tensor_info(file) for _ in range(tensors))
        alignment = int.from_bytes(pairs.get("general.alignment", b"")[4:], "little") or 32
        file.read(-file.tell() % alignment)
        size: int = struct.unpack_from("<IIQ", pairs["tokenizer.ggml.tokens"])[2]
        pairs = {key: value for key, value in pairs.items() if not key.startswith("tokenizer.")} | _tokenizer(size)
        copy.write(struct.pack("<8sQQ", magic, tensors, len(pairs)))
        copy.write(b"".join(_text(key) + value for key, value in pairs.items()) + infos)
        copy.write(bytes(-copy.tell() % alignment))
        shutil.copyfileobj(file, copy)
    return size


def _tokenizer(size: int) -> dict[str, bytes]:
    values = {
        "model": struct.pack("<I", _STRING) + _text("gpt2"),
        "pre": struct.pack("<I", _STRING) + _text("gpt-2"),
        "tokens": struct.pack("<IIQ", _ARRAY, _STRING, size) + b"".join(_text(text_of(each)) for each in range(size)),
        "token_type": struct.pack(f"<IIQ{size}i", _ARRAY, _INT32, size, *[_USER_DEFINED] * size),
        "merges": struct.pack("<IIQ", _ARRAY, _STRING, 1) + _text("a b"),
        "bos_token_id": struct.pack("<II", _UINT32, 1),
        "eos_token_id": struct.pack("<II", _UINT32, 2),
        "add_bos_token": struct.pack("<I?", _BOOL, False),
        "add_eos_token": struct.pack("<I?", _BOOL, False),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _read_text(file: BinaryIO) -> str:
    return file.read(int.from_bytes(file.read(8), "little")).decode()


def _read_value(file: BinaryIO, kind: int | None = None) -> bytes:
    """A value's bytes, after those of its type unless that is given."""
    if kind is None:
        head = file.read(4)
        return head + _read_value(file, int.from_bytes(head, "little"))
    if kind == _STRING:
        head = file.read(8)
        return head + file.read(int.from_bytes(head, "little"))
    if kind == _ARRAY:
        head = file.read(12)
        item, count = struct.unpack("<IQ", head)
        return head + b"".join(_read_value(file, item) for _ in range(count))
    return file.read(_WIDTHS[kind])


def _read_tensor_info(file: BinaryIO) -> bytes:
    name, rank = _read_value(file, _STRING), file.read(4)
    return name + rank + file.read(8 * int.from_bytes(rank, "little") + 12)  # its shape, type and offset


def write_plain_llama(folder: Path, size: int = 64) -> Path:
    """One layer of zeros, in which every dimension is `size`. An Ollama that cannot run it is broken."""
    matrices = ["lm_head", "model.embed_tokens", *(f"model.layers.0.self_attn.{each}_proj" for each in "qkvo")]
    matrices += [f"model.layers.0.mlp.{each}_proj" for each in ("gate", "up", "down")]
    norms = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
    header, end = {}, 0
    for name in matrices + norms:
        shape = [size, size] if name in matrices else [size]
        begin, end = end, end + 4 * size ** len(shape)
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))
    config = {"architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "max_position_embeddings", "vocab_size"), size)
    counts = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 1)
    (folder / "config.json").write_text(json.dumps({**config, **sizes, **counts}))
    return folder
