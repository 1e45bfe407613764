"""What a file is, by its content. The name only chooses the words for one that is no checkpoint."""

import os
import re
from typing import Literal

from enginecheck.loader.faults import Damaged
from enginecheck.loader.filenames import has_file_ending
from enginecheck.loader.other_files import AGAIN, NO_CHECKPOINT, reject_other_file
from enginecheck.loader.sources.folders import FileStart

_TEXTS = {
    ".md": "Markdown text",
    ".jinja": "the text of a Jinja template",
    ".jsonl": "text in JSON Lines",
    ".py": "the text of a Python program",
    ".ipynb": "the text of a Jupyter notebook",
}


def kind_of(head: FileStart) -> Literal["gguf", "safetensors", "json"]:
    """The container, or `Damaged` with what the file is instead."""
    data = head.data
    if data.startswith(b"GGUF") and (head.size == 4 or _as_text(data) is None):
        return "gguf"
    # No text has the zero bytes of a length's upper half.
    plausible = data[4:8] == bytes(4) and any(data[:4])
    if plausible and data[8:].lstrip(b" \t\r\n")[:1] == b"{":
        return "safetensors"
    text = None if plausible else _as_text(data)
    ending = os.path.splitext(head.name)[1].lower()
    # Only a file that is named as a part of a checkpoint is called a damaged one.
    named = has_file_ending(head.name) or bool(re.search(r"(?i)\.(safetensors|gguf)\.\w+$|^sha256-", head.name))
    if not data and not named:
        raise Damaged(f"is an empty file, {NO_CHECKPOINT}", code="source.not-a-checkpoint")
    if text is not None and ending in _TEXTS:
        raise Damaged(f"is {_TEXTS[ending]}, {NO_CHECKPOINT}", code="source.not-a-checkpoint")
    if text is None or not data.startswith(b"{"):  # an index is spared compiling every signature
        reject_other_file(data)
    if re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\x00]*\{", data) and not plausible:
        return "json"
    if head.size <= 8 and (named or plausible):
        raise Damaged(f"is truncated: expected more than 8 bytes, found {head.size}. {AGAIN}", code="source.truncated")
    if text is not None:
        raise Damaged(
            f"is text, not a safetensors or GGUF checkpoint. It begins {text[:60]!r}.", code="source.not-a-checkpoint"
        )
    if (plausible and named) or data[8:10] == b'{"':
        return "safetensors"  # its reader says what is wrong
    raise Damaged(
        f"is not a safetensors or GGUF checkpoint: it begins with the bytes {data[:8].hex(' ')}.",
        code="source.not-a-checkpoint",
    )


def _as_text(data: bytes) -> str | None:
    """The start of a file, if it is text. A few characters may be cut off, or in another encoding."""
    text = data[:400].decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    is_binary = re.search(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]", text) or text.count("\ufffd") > len(text) / 5
    return None if is_binary else text
