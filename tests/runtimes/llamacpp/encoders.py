"""The encoders' checkpoints, as the lines of fixtures/conversions/encoders.jsonl describe them."""

import json
import shutil
import string

import numpy as np
from safetensors.numpy import save_file

from tests import support
from tests.runtimes.llamacpp import conversions, sources

# A really converted file of each architecture.
GGUFS = {name: support.FIXTURES / "encoders" / name / "model.gguf" for name in ("bert", "modernbert", "nomic_bert")}
GGUFS |= {name: conversions.FOLDER / f"{name}.gguf" for name in ("gemma-embedding", "xlm-roberta")}
OUTPUTS = conversions.FOLDER / "encoders.json"  # llama.cpp's embedding of TEXT, for the last two
TEXT = " ".join(string.ascii_lowercase[at * 7 % 26 :][:3] for at in range(50))
UNIGRAM = conversions.FOLDER / "unigram.model"


def copy(line, folder):
    """A line's checkpoint, still with its fixture's weights and tokenizer."""
    source = support.FIXTURES / "encoders" / line["fixture"]
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.gguf", "*.npz"))
    config = support.edited(json.loads((folder / "config.json").read_text()), conversions.edit(line))
    for file, value in {"config.json": config, **line.get("files", {})}.items():
        if value is None:
            (folder / file).unlink()
        else:
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(json.dumps(value))
    if "rename" in line or "tensors" in line:
        _edit_tensors(line, folder / "model.safetensors")
    return folder


def _edit_tensors(line, path):
    old, new = line.get("rename", ("", ""))
    stored = support._read_safetensors(path)
    tensors = {name.replace(old, new, 1): support._safetensors_values(raw) for name, raw in stored.items()}
    tensors |= {name: np.ones(shape, np.float32) for name, shape in line.get("tensors", {}).items()}
    save_file(tensors, path, {"format": "pt"})


def set_tokenizer(line, folder):
    """Leave the fixture's `own`, or put in one of "bytes", a Unigram model under a file's name, or none."""
    if (kind := line.get("tokenizer")) == "own":
        return folder
    for path in folder.glob("tokenizer*"):
        path.unlink()
    if kind == "bytes":
        sources.write_tokenizer({"tokenizer": kind}, folder)
    elif kind:
        shutil.copyfile(UNIGRAM, folder / kind)
    return folder
