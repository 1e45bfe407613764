"""Folders with a tekken.json or a tiktoken.model, from tokens in base64."""

import json


def _folder(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def tekken_files(folder, tokens, pattern, special=None, **settings):
    config = {"pattern": pattern, "default_vocab_size": len(tokens) + 30, "default_num_special_tokens": 30}
    vocab = [{"rank": rank, "token_bytes": token, "token_str": None} for rank, token in enumerate(tokens)]
    document = {"config": config | {"version": "v3"} | settings, "vocab": vocab}
    if special:
        document["special_tokens"] = [{"rank": rank, "token_str": each} for rank, each in enumerate(special)]
    return _folder(folder, {"tekken.json": document})


def kimi_files(folder, tokens, **changes):
    added = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<think>": False}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(tokens) + place: {"content": text, "special": added[text]} for place, text in enumerate(added)
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    lines = "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens))
    return _folder(folder, {"tiktoken.model": lines, "tokenizer_config.json": settings | changes})
