"""A twin's tokenizer, for engines that take only text. Each token is a user-defined one that spells its id: <017>."""

import json
from typing import Any

_BOS, _EOS = 1, 2


def token_text(token: int) -> str:
    """The text that a twin's tokenizer encodes as this one id."""
    return f"<{token:03d}>"


def gguf_tokenizer(vocabulary: int) -> dict[str, tuple[Any, str]]:
    """Its GGUF keys, each with its value and type."""
    user_defined = 4
    keys = {
        "model": ("gpt2", "str"),
        "pre": ("gpt-2", "str"),
        "tokens": ([token_text(token) for token in range(vocabulary)], "array[str]"),
        "token_type": ([user_defined] * vocabulary, "array[i32]"),
        "merges": (["a b"], "array[str]"),  # llama.cpp requires the key, and no text reaches a merge
        "bos_token_id": (_BOS, "u32"),
        "eos_token_id": (_EOS, "u32"),
        "add_bos_token": (False, "bool"),
        "add_eos_token": (False, "bool"),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tokenizer_files(vocabulary: int) -> dict[str, bytes]:
    """Its files beside a safetensors twin."""
    ids = {token_text(token): token for token in range(vocabulary)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **flags} for text, token in ids.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": False}
    settings |= {"bos_token": token_text(_BOS), "eos_token": token_text(_EOS)}
    return {"tokenizer.json": json.dumps(definition).encode(), "tokenizer_config.json": json.dumps(settings).encode()}
