"""What a file is, by its content. The name only chooses the words for one that is no checkpoint."""

import os
import re
from typing import Literal

from enginecheck.loader.sources.folders import Damaged, Head, has_file_ending

_AGAIN = "Download or copy it again."
_UNPACK = "Unpack it first."
_CONVERT = "Convert the model to safetensors or GGUF."
_PICKLE = f"enginecheck never unpickles, since that can run code. {_CONVERT}"
_TEXT = rb"(\xef\xbb\xbf)?\s*"
_NO_CHECKPOINT = "not a safetensors or GGUF checkpoint. Give the weights' file or their folder."

_TEXTS = {
    ".md": "Markdown text",
    ".jinja": "the text of a Jinja template",
    ".jsonl": "text in JSON Lines",
    ".py": "the text of a Python program",
    ".ipynb": "the text of a Jupyter notebook",
}
_STRANGERS = (
    (
        _TEXT + rb"version https://(git-lfs|hawser)",
        "a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file.",
    ),
    (rb"# xet version", "a Xet pointer, not the file itself. Download the file."),
    (rb"(/|(\.\./)*\.git/)annex/objects/", "a git-annex pointer, not the file itself. Run `git annex get`."),
    (
        rb"(?i)" + _TEXT + rb"<(!doctype|html|head|body|!--|meta|script|title)",
        "an HTML page, such as a login or error page saved in its place. Download the file from its direct link.",
    ),
    (_TEXT + rb"<(\?xml|Error>)", f"an XML document, such as a server's error message. {_AGAIN}"),
    (rb"(?s)PK\x03\x04.{26}[^\x00]{0,255}?\.pkl", f"a PyTorch zip archive of pickles. {_PICKLE}"),
    (rb"PK(\x03\x04|\x05\x06)", f"a zip archive, as PyTorch saves its pickles. {_PICKLE} Unpack any other archive."),
    (rb"\x80[\x02-\x05]", f"a Python pickle, as older PyTorch saves. {_PICKLE}"),
    (rb"lmgg", f"in the old GGML container, which came before GGUF. {_CONVERT}"),
    (rb"fmgg", f"in the old GGMF container of GGML, which came before GGUF. {_CONVERT}"),
    (rb"tjgg", f"in the old GGJT container of GGML, which came before GGUF. {_CONVERT}"),
    (rb"algg", f"a LoRA adapter in the old GGLA container of GGML, which came before GGUF. {_CONVERT}"),
    (rb"FUGG", "a byte-swapped, big-endian GGUF file. Use a little-endian build of the model."),
    (rb"\x00\x05\x16\x07", "a macOS resource fork (AppleDouble). Give the file whose name lacks the `._`."),
    (rb"\x89HDF", f"an HDF5 file, as Keras saves. {_CONVERT}"),
    (rb"\x93NUMPY", f"a NumPy array. {_CONVERT}"),
    (rb"(?s)\x08[\x03-\x0f]\x12.(pytorch|onnx|tf2onnx)", f"an ONNX model. {_CONVERT}"),
    (rb"\x1f\x8b\x08", f"a gzip archive. {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"a zstd archive. {_UNPACK}"),
    (rb"\xfd7zXZ|7z\xbc\xaf|BZh[1-9]1AY|Rar!", f"a compressed archive. {_UNPACK}"),
    (rb"(?s).{257}ustar", f"a tar archive. {_UNPACK}"),
    (rb"\x7fELF|MZqFpD", "a program, not a checkpoint. If it is a llamafile, unzip the GGUF file from it."),
    (rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", f"an image, {_NO_CHECKPOINT}"),
    (rb"%PDF-", f"a PDF document, {_NO_CHECKPOINT}"),
    (rb"PAR1\x15|ARROW1\x00", f"a data set in Parquet or Arrow, {_NO_CHECKPOINT}"),
    (rb"(?s)\n.\n.<(unk|pad)>", f"a SentencePiece tokenizer, {_NO_CHECKPOINT}"),
    (rb"(?s).{12}\x09.{10,12}brain\.Event", f"a TensorBoard log, {_NO_CHECKPOINT}"),
    (rb"\x00{16}", f"zeros where a header should be, as an unfinished download leaves it. {_AGAIN}"),
)


def kind_of(head: Head) -> Literal["gguf", "safetensors", "json"]:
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
        raise Damaged(f"is an empty file, {_NO_CHECKPOINT}")
    if text is not None and ending in _TEXTS:
        raise Damaged(f"is {_TEXTS[ending]}, {_NO_CHECKPOINT}")
    name_strangers(data)
    if re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\x00]*\{", data) and not plausible:
        return "json"
    if head.size <= 8 and (named or plausible):
        raise Damaged(f"is truncated: expected more than 8 bytes, found {head.size}. {_AGAIN}")
    if text is not None:
        raise Damaged(f"is text, not a safetensors or GGUF checkpoint. It begins {text[:60]!r}.")
    if (plausible and named) or data[8:10] == b'{"':
        return "safetensors"  # its reader says what is wrong
    raise Damaged(f"is not a safetensors or GGUF checkpoint: it begins with the bytes {data[:8].hex(' ')}.")


def _as_text(data: bytes) -> str | None:
    """The start of a file, if it is text. A few characters may be cut off, or in another encoding."""
    text = data[:400].decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    is_binary = re.search(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]", text) or text.count("\ufffd") > len(text) / 5
    return None if is_binary else text


def name_strangers(data: bytes) -> None:
    """Raise `Damaged` for the things that often stand in a file's place."""
    if not data:
        raise Damaged(f"is empty (0 bytes): truncated, or never written. {_AGAIN}")
    for pattern, what in _STRANGERS:
        if re.match(pattern, data[:1024]):
            raise Damaged(f"is {what}")
