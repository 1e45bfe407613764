"""Files that often stand where a checkpoint should, each known by its first bytes."""

import re

from enginecheck.loader.faults import Damaged

AGAIN = "Download or copy it again."
_UNPACK = "Unpack it first."
_CONVERT = "Convert the model to safetensors or GGUF."
_PICKLE = f"enginecheck never unpickles, since that can run code. {_CONVERT}"
_TEXT = rb"(\xef\xbb\xbf)?\s*"
NO_CHECKPOINT = "not a safetensors or GGUF checkpoint. Give the weights' file or their folder."

_SIGNATURES = (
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
    (_TEXT + rb"<(\?xml|Error>)", f"an XML document, such as a server's error message. {AGAIN}"),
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
    (rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", f"an image, {NO_CHECKPOINT}"),
    (rb"%PDF-", f"a PDF document, {NO_CHECKPOINT}"),
    (rb"PAR1\x15|ARROW1\x00", f"a data set in Parquet or Arrow, {NO_CHECKPOINT}"),
    (rb"(?s)\n.\n.<(unk|pad)>", f"a SentencePiece tokenizer, {NO_CHECKPOINT}"),
    (rb"(?s).{12}\x09.{10,12}brain\.Event", f"a TensorBoard log, {NO_CHECKPOINT}"),
    (rb"\x00{16}", f"zeros where a header should be, as an unfinished download leaves it. {AGAIN}"),
)


def reject_other_file(data: bytes) -> None:
    """Raise `Damaged` with what the file is, if it is empty or of a known other kind."""
    if not data:
        raise Damaged(f"is empty (0 bytes): truncated, or never written. {AGAIN}", code="source.truncated")
    for pattern, what in _SIGNATURES:
        if re.match(pattern, data[:1024]):
            raise Damaged(f"is {what}", code="source.not-a-checkpoint")
