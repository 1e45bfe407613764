"""Safetensors files with element types that NumPy lacks, and checkpoints that are only headers."""

import json
from math import prod
from typing import NamedTuple

import numpy as np
import safetensors

from enginecheck.loader import open_checkpoint
from enginecheck.loader.checkpoint import Checkpoint, TensorInfo
from enginecheck.loader.formats.schemes import fold_quantized
from enginecheck.loader.formats.types import SAFETENSORS_BITS
from tests.support import FIXTURES

RECORDED = sorted(path.stem for path in (FIXTURES / "formats").glob("*.safetensors"))

_NAMES = {"f8": "F64", "f4": "F32", "f2": "F16", "i8": "I64", "i4": "I32", "i1": "I8", "u1": "U8"}


class Raw(NamedTuple):
    dtype: str
    shape: tuple
    data: bytes


def as_raw(tensor):
    return tensor if isinstance(tensor, Raw) else Raw(_NAMES[tensor.dtype.str[1:]], tensor.shape, tensor.tobytes())


def write(folder, tensors, config=None):
    """Write arrays or Raws with no padding, so that most are not aligned."""
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        raw = as_raw(tensor)
        header[name] = {"dtype": raw.dtype, "shape": raw.shape, "data_offsets": [len(data), len(data) + len(raw.data)]}
        data += raw.data
    text = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config or {}))
    return folder


def folded(folder):
    checkpoint = open_checkpoint(folder)
    fold_quantized(checkpoint)
    return checkpoint


def recorded(name):
    """A module as its scheme's makers packed it: the tensors, the config, and the weight that they stand for."""
    data = (FIXTURES / "formats" / f"{name}.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    entries = sorted(safetensors.deserialize(data))
    tensors = {key: Raw(each["dtype"], tuple(each["shape"]), bytes(each["data"])) for key, each in entries}
    expected = tensors.pop("expected")
    config = {"model_type": "llama", "quantization_config": json.loads(header["__metadata__"]["config"])}
    return tensors, config, np.frombuffer(expected.data, np.float32).reshape(expected.shape)


class _SideFiles(dict):
    def read(self, name):
        return self.get(name)

    def read_range(self, name, offset, size):
        return self[offset]

    def each(self, work, names):
        return map(work, names)


def judged(config, tensors=None, files=None):
    """Fold a checkpoint whose tensors are given as (format, shape), or with their data."""
    infos = {
        name: TensorInfo(name, format, tuple(shape), 0, place, prod(shape) * SAFETENSORS_BITS[format] // 8)
        for place, (name, (format, shape, *_)) in enumerate((tensors or {}).items())
    }
    folder = _SideFiles(dict(enumerate(each[-1] for each in (tensors or {}).values())) | (files or {}))
    checkpoint = Checkpoint("test", "safetensors", config, infos, ["model.safetensors"], folder)
    fold_quantized(checkpoint)
    return checkpoint
