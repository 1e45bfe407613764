"""A file that is no checkpoint is named for what it is, and is not called a damaged one."""

import io
import struct

import pytest
from PIL import Image

from tests.loader.files import error_of, put


def image(format):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), format)
    return file.getvalue()


EVENT = b"\x09" + struct.pack("<d", 1.7e9) + b"\x1a\x0dbrain.Event:2"
FILES = [
    *(
        ("README.md", text.encode(), "Markdown")
        for text in ("# Hi\n", "GGUF quants", "<!-- card -->", "模型 🤗\n" * 99)
    ),
    ("README.md", "# Model".encode("utf-16"), "Markdown"),
    ("README.md", b"", "an empty file"),
    ("LICENSE", b"MIT\n", "is text"),
    ("notes.txt", "GGUF für alle Modelle".encode("latin-1"), "is text"),
    ("settings.cfg", b'config ={"a": 1}', "is text"),
    ("model.safetensors", "Zugriff für Sie gesperrt".encode(), "is text"),
    ("chat_template.jinja", b"{% for message in messages %}", "Jinja"),
    ("train.jsonl", b'{"a": 1}\n{"a": 2}\n', "JSON Lines"),
    ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02", "SentencePiece"),
    ("events.out.tfevents.1", struct.pack("<QI", len(EVENT), 0xA3) + EVENT, "TensorBoard"),
    *((f"cat.{format}", image(format), "an image") for format in ("png", "jpeg", "gif")),
    ("paper.pdf", image("pdf"), "PDF"),
    ("train.idx", struct.pack("<3Q", 4096, 1, 2), "begins with the bytes 00 10"),
    ("short.dat", b"\1\2\3", "begins with the bytes 01 02 03"),
]


@pytest.mark.parametrize(("name", "data", "what"), FILES, ids=[name for name, *_ in FILES])
def test_it_is_named(tmp_path, name, data, what):
    message = error_of(put(tmp_path, data, name)).removeprefix(str(tmp_path / name))
    assert what in message
    assert "not a safetensors or GGUF checkpoint" in message
    assert "truncated" not in message
