"""Small checkpoints: sound ones from the formats' own packages, and raw ones for faults that those cannot write."""

import json
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from enginecheck.loader import open_checkpoint
from enginecheck.refusals import CheckpointError

CONFIG = {"model_type": "llama", "hidden_size": 32}
INDEX = "model.safetensors.index.json"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"
_random = np.random.default_rng(0)
ARRAYS = {
    "embed": _random.normal(size=(5, 32)).astype(np.float32),
    "norm": _random.normal(size=7).astype(np.float32),
    "up": _random.normal(size=(3, 32)).astype(np.float16),
    "experts": _random.normal(size=(2, 3, 32)).astype(np.float32),
}


def single(folder, name="model.safetensors", arrays=ARRAYS):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(arrays, folder / name, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder / name


def sharded(folder, pattern="model-{:05}-of-00004.safetensors", first=1):
    weight_map = {name: pattern.format(number) for number, name in enumerate(ARRAYS, first)}
    paths = [single(folder, file, {name: ARRAYS[name]}) for name, file in weight_map.items()]
    write_index(folder, weight_map)
    return paths


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def write_gguf(path, add=lambda writer: None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    add(writer)
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split_gguf(folder, stem="m"):
    write_gguf(folder / f"{stem}.gguf", split_max_tensors=2)
    return sorted(folder.glob(f"{stem}-0*.gguf"))


def entry(begin=0, end=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def raw_safetensors(header, size=8):
    text = header if isinstance(header, bytes) else (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def key(name, kind, codes, *values):
    return string(name) + struct.pack(f"<I{codes}", kind, *values)


def tensor(name="a", sizes=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def raw_gguf(keys=(), tensors=(), size=0, version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    header += b"".join((*keys, *tensors))
    return header + bytes(-len(header) % 32 + size)


def put(folder, data, name="model.safetensors"):
    (folder / name).unlink(missing_ok=True)  # some file systems flush a file that is overwritten
    (folder / name).write_bytes(data)
    return folder / name


def assert_holds_arrays(checkpoint):
    """Every tensor's range holds the bytes that were saved."""
    assert checkpoint.tensors.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        info = checkpoint.tensors[name]
        assert (info.name, info.shape, info.format) == (name, array.shape, f"F{8 * array.itemsize}")
        assert checkpoint.folder.read_range(checkpoint.files[info.file], info.offset, info.nbytes) == array.tobytes()


def warnings_of(checkpoint):
    return [warning.code for warning in checkpoint.findings.warnings]


def error_of(source, **options):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(source, **options)
    return str(caught.value)
