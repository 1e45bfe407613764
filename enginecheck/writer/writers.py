"""Writes a draft in its container, a few rows at a time."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import gguf
from safetensors import SafetensorError, safe_open

from enginecheck.loader import Progress
from enginecheck.loader.checkpoint import Files
from enginecheck.loader.filenames import is_inside
from enginecheck.loader.formats.types import SAFETENSORS_BITS
from enginecheck.loader.sources.folders import Folder
from enginecheck.loader.vocabulary import tokenizer_file
from enginecheck.writer.drafts import Draft
from enginecheck.writer.records import FixError
from enginecheck.writer.tensors import Tensor

WRITTEN = ("model.safetensors", "config.json")
"""What every folder gets, beside the files that are copied."""
TEMPLATES = "additional_chat_templates"
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "tekken.json", "tiktoken.model", "spiece.model"),
    *("source.spm", "target.spm", "target_vocab.json"),
)
_OTHERS = (
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "preprocessor_config.json"),
    *("processor_config.json", "video_preprocessor_config.json"),
)
_BY_PATTERN = re.compile(
    r"(?i)(licen[sc]e|notice|use_policy)([-_][\w-]+(\.\d+)?)?(\.(txt|md|rst|pdf))?"
    r"|tokenizer\.[^/]*|tokeniz(er|ation)_\w+\.(json|txt|py)"
    rf"|[^/]*\.(tiktoken|model)|{TEMPLATES}/[^/]*"
)
_CODE = re.compile(r"[^/]*\.py")
_SETTINGS = ("config.json", "adapter_config.json", "modules.json", "params.json")
SCHEME_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
# llama.cpp's converter reads every model*.safetensors, and vLLM prefers Mistral's consolidated file.
_WEIGHTS = re.compile(r"(model|consolidated|adapter_model).*\.safetensors(\.index\.json)?")

_GGUF_TYPES = {
    f"{kind[0].lower()}{bits}": f"{kind}{bits}" for kind in ("UINT", "INT", "FLOAT") for bits in (8, 16, 32, 64)
}
_GGUF_TYPES |= {"bool": "BOOL", "str": "STRING"}


def is_loaded(name: str) -> bool:
    """Whether a loader takes a file of this name for a part of the checkpoint in its folder."""
    return name in (*_TOKENIZER, *_OTHERS, *_SETTINGS, *SCHEME_FILES) or bool(_WEIGHTS.fullmatch(name))


def side_files(folder: Files, adapter: Files | None, code: bool) -> dict[str, bytes]:
    """The tokenizer, templates and settings. Those beside an adapter are the fine-tune's, and take their place."""
    found = _side_files(folder, code)
    if adapter:
        if tokenizer_file(adapter):
            found = {name: data for name, data in found.items() if name not in _TOKENIZER}
        found |= _side_files(adapter, code=False)
    return found


def _side_files(folder: Files, code: bool) -> dict[str, bytes]:
    listed = list(folder.names() or ()) if isinstance(folder, Folder) else []
    if isinstance(folder, Folder) and os.path.isdir(templates := folder.where(TEMPLATES)):
        listed += [f"{TEMPLATES}/{name}" for name in os.listdir(templates)]
    names = [name for name in listed if _BY_PATTERN.fullmatch(name) or (code and _CODE.fullmatch(name))]
    names = [name for name in dict.fromkeys((*_TOKENIZER, *_OTHERS, *names)) if is_inside(name)]
    return {name: data for name in names if (data := folder.read(name)) is not None}


def write_folder(
    path: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor], files: Mapping[str, bytes], progress: Progress
) -> None:
    """A safetensors checkpoint."""
    _write_weights(path, tensors, progress)
    write_side_files(path, config, files)


def _write_weights(path: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    path.mkdir(exist_ok=True)
    # The widest first, which keeps each aligned. The safetensors package would need them all in memory.
    tensors = dict(sorted(tensors.items(), key=lambda item: -SAFETENSORS_BITS[item[1].format]))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, each in tensors.items():
        header[name] = {"dtype": each.format, "shape": each.shape, "data_offsets": [end, end := end + each.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path / "unfinished", "xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        _stream(file, tensors.values(), 1, progress)
    _reopen(path / "unfinished", tensors)
    (path / "unfinished").rename(path / "model.safetensors")


def write_side_files(path: Path, config: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """The rest of a folder. The config comes last, so that an unfinished folder is no checkpoint."""
    config = {key: value for key, value in config.items() if key != "transformers_weights"}
    for name, data in {**files, "config.json": f"{json.dumps(config, indent=2)}\n".encode()}.items():
        (path / name).parent.mkdir(exist_ok=True)
        with open(path / name, "xb") as file:
            file.write(data)
            _settle(file)


def _reopen(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raise unless the format's own reader finds these tensors in the file."""
    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()}
    except SafetensorError as error:
        raise FixError(f"the safetensors package cannot open the output ({error}), so it was not kept") from None
    if found != {name: (each.format, each.shape) for name, each in tensors.items()}:
        raise FixError("the safetensors package finds other tensors in the output, so it was not kept")


def write_gguf(path: Path, draft: Draft, progress: Progress) -> None:
    """One GGUF file, whether or not the source was split."""
    writer = gguf.GGUFWriter(path, draft.config["general.architecture"])
    for key, value in draft.config.items():
        kind, listed = draft.types[key].removeprefix("array[").removesuffix("]"), draft.types[key].startswith("array")
        # The gguf package writes no empty array, which says nothing anyway.
        if key in ("general.architecture", "general.alignment") or key.startswith("split.") or (listed and not value):
            continue
        own = gguf.GGUFValueType[_GGUF_TYPES[kind]]
        if listed:
            items = [each.encode(errors="surrogateescape") for each in value] if kind == "str" else list(value)
            writer.add_key_value(key, items, gguf.GGUFValueType.ARRAY, own)
        else:
            writer.add_key_value(key, value, own)
    for name, tensor in draft.tensors.items():
        if tensor.format not in gguf.GGMLQuantizationType.__members__:
            raise FixError(f"{name} is stored as {tensor.format}, which the gguf package cannot write")
        writer.add_tensor_info(name, tensor.shape, "f4", tensor.nbytes, gguf.GGMLQuantizationType[tensor.format])  # type: ignore[arg-type]
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with open(path, "ab") as file:
        file.write(bytes(-file.tell() % writer.data_alignment))
        _stream(file, draft.tensors.values(), writer.data_alignment, progress)


def _stream(file: BinaryIO, tensors: Iterable[Tensor], alignment: int, progress: Progress) -> None:
    tensors, done = list(tensors), 0
    total = sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        for rows in tensor.chunks() if tensor.nbytes else ():
            if not tensor.raw:
                raise FixError(f"a tensor in {tensor.format} cannot be copied")
            done += file.write(tensor.raw(rows).tobytes())
            progress("Writing", done, total)
        file.write(bytes(-tensor.nbytes % alignment))
    _settle(file)


def _settle(file: BinaryIO) -> None:
    """A full disk may show only now, and a crash after the rename must find the data."""
    file.flush()
    os.fsync(file.fileno())
