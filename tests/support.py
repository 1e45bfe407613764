"""Fixtures, their recorded logits, and edited copies of them. Nothing here needs torch or llama.cpp."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import safetensors

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODELS = FIXTURES / "models"
SPELLINGS = ("safetensors", "gguf")
BACKENDS = ("numpy", "native")

TOLERANCE = 1e-4
RECURRENT_TOLERANCE = 3e-4
LLAMA_CPP_TOLERANCE = 1e-2

REMOVE = ...  # as a value in an edit: take this key or tensor out

_NUMPY_TYPES = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "|b1"},
    **{"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "|i1", "U32": "<u4", "U8": "|u1"},
}


def oracle_unless(default, *values):
    """A case that the default run leaves to `-m oracle`, to stay quick, unless `default`."""
    import pytest

    return pytest.param(*values, marks=() if default else pytest.mark.oracle)


def fixture(name, spelling="safetensors"):
    """The path of a fixture's `model.safetensors` or `model.gguf`."""
    return MODELS / name / f"model.{spelling}"


def fixture_names(spelling="safetensors"):
    """The fixtures that exist in this spelling."""
    return sorted(path.parent.name for path in MODELS.glob(f"*/model.{spelling}"))


def relative_error(got, want):
    """‖got − want‖ / ‖want‖; infinite where the shapes differ or a value is not finite."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape or not np.isfinite(got).all():
        return np.inf
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30))


def tolerance(tensor_names):
    """The error allowed against transformers. A decay rate among the tensors shows a recurrent mixer."""
    return RECURRENT_TOLERANCE if any(name.endswith("A_log") for name in tensor_names) else TOLERANCE


@dataclass(frozen=True)
class Recorded:
    """What the references computed for a fixture."""

    ids: list[int]
    prefix: int  # cached decoding feeds this many ids at once, then the others one by one
    logits: np.ndarray  # transformers in one pass: [len(ids), vocabulary]
    decoded: np.ndarray  # transformers' cached decoding: a row for each position from prefix - 1 on
    llama_cpp: np.ndarray | None  # llama.cpp on the GGUF's values, widened to float32
    llama_cpp_rounded: np.ndarray | None  # llama.cpp on a quantised GGUF as it is, with its int8 activations
    kept: bool  # whether the GGUF is the same model as the safetensors file


def recorded(name):
    """The logits recorded for a fixture."""
    with np.load(MODELS / name / "logits.npz") as file:
        prefix, logits = int(file["prefix"]), file["logits"]
        return Recorded(
            ids=file["ids"].tolist(),
            prefix=prefix,
            logits=logits,
            decoded=file.get("decoded", logits[prefix - 1 :]),
            llama_cpp=file.get("llama_cpp"),
            llama_cpp_rounded=file.get("llama_cpp_rounded"),
            kept=bool(file.get("kept", False)),
        )


def load_for(source, tokens, **options):
    """`enginecheck.load`, with a longer context than the model's own where `tokens` need one."""
    import enginecheck

    model = enginecheck.check(source).model
    if model and model.context and model.context < tokens:
        options["context"] = tokens
    return enginecheck.load(source, **options)


def decode(engine, ids, prefix):
    """The logits of a new session that is fed the prefix, then the other ids one by one."""
    session = engine.session()
    return np.stack([np.array(session.feed(chunk)) for chunk in chunks(ids, prefix)])


def chunks(ids, prefix):
    """The prefix, then each other id alone."""
    return [ids[:prefix], *([token] for token in ids[prefix:])]


def name_pattern(tensor):
    """A tensor's name without its layer and expert numbers."""
    return re.sub(r"\.\d+\.", ".N.", tensor)


def read_config(name):
    """A fixture's config.json."""
    return json.loads((MODELS / name / "config.json").read_text())


def edited(config, changes):
    """A copy of `config` with `changes` applied. A dotted key such as "text_config.head_dim" reaches inside."""
    config = copy.deepcopy(config)
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        table = config
        for parent in parents:
            table = table.setdefault(parent, {})
        if value is REMOVE:
            table.pop(key, None)
        else:
            table[key] = copy.deepcopy(value)
    return config


def read_tensors(name, spelling="safetensors"):
    """A fixture's tensors as arrays, outermost axis first. BF16 and ggml's block formats come as float32."""
    if spelling == "gguf":
        return {each.name: _gguf_values(each) for each in gguf.GGUFReader(fixture(name, "gguf")).tensors}
    return {key: _safetensors_values(raw) for key, raw in _read_safetensors(fixture(name)).items()}


def copy_safetensors(name, folder, *, config=None, tensors=None, rename=None):
    """Copy a fixture, without its GGUF, into `folder`, and return the folder.

    `config` is as for `edited`. `tensors` maps names to arrays, which are stored in their own dtype, or to REMOVE; the
    other tensors keep their bytes. `rename` is a dict or a function, and is applied last.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in (MODELS / name).glob("*"):
        if path.name.startswith(("tokenizer", "chat_template", "generation_config")):
            (folder / path.name).write_bytes(path.read_bytes())
    (folder / "config.json").write_text(json.dumps(edited(read_config(name), config or {}), indent=2))
    stored = _apply(_read_safetensors(fixture(name)), tensors, _safetensors_entry, rename)

    # The safetensors package writes BF16 only from frameworks that have such a type, and NumPy has none.
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for key, raw in sorted(stored.items(), key=lambda item: -_item_size(item[1]["dtype"])):
        offsets = [len(data), len(data) + len(raw["data"])]
        header[key] = {"dtype": raw["dtype"], "shape": raw["shape"], "data_offsets": offsets}
        data += raw["data"]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


class GgufFile:
    """A GGUF held in memory, from which many edited copies can be written."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self.metadata = {key: field.contents() for key, field in fields.items()}
        self._types = {key: field.types for key, field in fields.items()}
        self._stored = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
        self.tensors = {each.name: _gguf_values(each) for each in reader.tensors}

    def write(self, path, *, metadata=None, tensors=None, rename=None):
        """Write an edited copy and return its path. The edits are as for `copy_gguf`."""
        values = _apply(self.metadata, metadata, lambda value: value, None)
        writer = gguf.GGUFWriter(path, values.pop("general.architecture", ""))
        if metadata and metadata.get("general.architecture") is REMOVE:
            writer.kv_data[0].clear()
        writer.data_alignment = values.get("general.alignment", writer.data_alignment)
        for key, value in values.items():
            if isinstance(value, list) and not value:
                continue  # the gguf package writes no empty array
            types = self._types[key] if value is self.metadata.get(key) else _gguf_types(value)
            writer.add_key_value(key, value, *types)
        for key, (data, kind) in _apply(self._stored, tensors, _gguf_entry, rename).items():
            writer.add_tensor(key, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def copy_gguf(name, folder, *, metadata=None, tensors=None, rename=None):
    """Copy a fixture's GGUF into `folder`, and return the file.

    `metadata` maps keys to values or REMOVE. `tensors` maps names to arrays, to (bytes from `gguf.quantize`, ggml type)
    pairs or to REMOVE. `rename` is a dict or a function of the tensors' names, and is applied last.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    source = GgufFile(fixture(name, "gguf"))
    return source.write(Path(folder) / "model.gguf", metadata=metadata, tensors=tensors, rename=rename)


def _apply(entries, changes, convert, rename):
    entries = dict(entries)
    for key, value in (changes or {}).items():
        if value is REMOVE:
            del entries[key]
        else:
            entries[key] = convert(value)
    new_name = rename if callable(rename) else lambda key: (rename or {}).get(key, key)
    return {new_name(key): entry for key, entry in entries.items()}


def _read_safetensors(path):
    return dict(sorted(safetensors.deserialize(path.read_bytes())))


def _safetensors_values(raw):
    if raw["dtype"] == "BF16":
        return (np.frombuffer(raw["data"], "<u2").astype("<u4") << 16).view("<f4").reshape(raw["shape"])
    return np.frombuffer(raw["data"], _NUMPY_TYPES[raw["dtype"]]).reshape(raw["shape"])


def _safetensors_entry(array):
    dtype = next(name for name, code in _NUMPY_TYPES.items() if array.dtype == np.dtype(code))
    return {"dtype": dtype, "shape": list(array.shape), "data": array.tobytes()}


def _item_size(dtype):
    return 2 if dtype == "BF16" else np.dtype(_NUMPY_TYPES[dtype]).itemsize


def _gguf_values(tensor):
    values = gguf.dequantize(tensor.data, tensor.tensor_type) if tensor.data.dtype == np.uint8 else tensor.data
    return np.array(values, np.float32 if values.dtype.kind == "f" else None)


def _gguf_entry(value):
    return value if isinstance(value, tuple) else (np.ascontiguousarray(value), None)


def _gguf_types(value):
    """The types in which llama.cpp's converter writes such a value."""
    if isinstance(value, list):
        return gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.get_type(value[0])
    unsigned = type(value) is int and value >= 0
    return (gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value),)
