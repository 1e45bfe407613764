"""The ways in: a source becomes a Checkpoint, a config alone, or several sources."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from enginecheck.loader import limits
from enginecheck.loader.adapters import ADAPTER_CONFIG, adapter_place, refuse_adapter_beside
from enginecheck.loader.checkpoint import Checkpoint, Progress
from enginecheck.loader.containers.gguf_parts import open_gguf
from enginecheck.loader.containers.shards import (
    is_index,
    read_shards,
    safetensors_models,
    shards_of_file,
    shards_of_index,
)
from enginecheck.loader.containers.sniff import kind_of
from enginecheck.loader.filenames import gguf_models
from enginecheck.loader.jsontext import config_from, parse_config, parse_file
from enginecheck.loader.projectors import projectors_of
from enginecheck.loader.sources.folders import FileStart, Folder, Place
from enginecheck.loader.sources.locating import Located, Source, locate
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.words import listed, shown

CONFIG = "config.json"
_PICKLES = r"(?i)(model[^/]*\.bin|\.pth?|\.ckpt|\.pkl)$"
_WEIGHTS = rf"{_PICKLES}|\.(safetensors|gguf|h5|msgpack|onnx)$"
_PLAIN_STEM = r"(model|pytorch_model|adapter_model|consolidated|weights|config)(\..*)?"


def open_checkpoint(
    source: Source,
    *,
    config: Source | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    adapter: Source | None = None,
) -> Checkpoint:
    """Read and validate the headers of a file, folder, hub id, URL or Ollama model.

    `config` takes the place of config.json. `adapter` is one that the caller applies, and that may therefore lie
    beside the weights. Whatever is no readable checkpoint raises CheckpointError.
    """
    source = Located(source)
    place = source.place()
    folder, findings = place.folder, place.findings or Findings()
    head, kind = _identify(folder, place.file) if place.file else (None, "folder")
    config_name = CONFIG
    if head and kind == "json" and not _holds_index(folder, head):
        config_name = CONFIG if head.name == ADAPTER_CONFIG else head.name
        head = None
    # A config.json beside GGUF files has no say, so it may be absent or broken.
    if head is None and _ggufs(folder):
        head, kind = _identify(folder, _choose(folder, None))
    if head and kind == "gguf":
        return _gguf(source, head, config, progress)

    values = _given_config(config, findings) if config is not None else _read_config(folder, config_name, findings)
    if head is None:
        head, kind = _identify(folder, _choose(folder, values))
        if kind == "gguf":
            return _gguf(source, head, config, progress)
        if kind == "json" and not _holds_index(folder, head):
            raise folder.error(head.name, "is a config, where weights should be.", code="source.not-a-checkpoint")
    shards = (shards_of_index if kind == "json" else shards_of_file)(folder, head.name, findings)
    tensors = read_shards(folder, shards, head, findings, progress)
    _note_ignored(folder, shards.files, values, findings)
    if values is not None:
        refuse_adapter_beside(folder, shards.files, adapter, findings)
    title = _title(folder, shards.index_name or head.name)
    return Checkpoint(title, "safetensors", values, tensors, shards.files, folder, findings, source=source)


def open_adapter(source: Source, progress: Progress | None = None) -> Checkpoint:
    """The weights that peft would load, even from a folder that also holds a whole model."""
    return open_checkpoint(Located(str(os.fsdecode(source)), adapter_place(source)), progress=progress)


def open_config(source: Source, config: Source | Mapping[str, Any] | None = None) -> Checkpoint:
    """A config with no tensors: `config`, or the source's own. A GGUF file's is its header, so it is opened whole."""
    source = Located(source if isinstance(config, Mapping) else config or source)
    place = source.place()
    folder, findings, name = place.folder, place.findings or Findings(), CONFIG
    if isinstance(config, Mapping):
        title = _title(folder, place.file)
        return Checkpoint(title, "safetensors", config_from(config), {}, [], folder, findings, source=source)
    if place.file.endswith(".json") and not is_index(place.file):
        name = place.file
    elif place.file or _ggufs(folder):
        head, kind = _identify(folder, place.file or _choose(folder, None))
        if kind == "gguf":
            return _gguf(source, head, None, None)
        if kind == "json" and not is_index(head.name):
            name = head.name
    values = _read_config(folder, name, findings)
    if values is None:
        raise folder.error(
            name, "cannot be read: no such file. Give a config.json, or a folder that has one.", code="source.absent"
        )
    return Checkpoint(_title(folder, name), "safetensors", values, {}, [], folder, findings, source=source)


def expand_source(source: Source) -> list[str]:
    """One source for each model in a folder or repository of several GGUFs; otherwise the source itself.

    Each remembers where it was found, so that opening it asks no server again.
    """
    source = Located(source)
    try:
        place = source.place()
        models = [] if place.file else _ggufs(place.folder)
        if len(models) > 1:
            return [Located(place.folder.where(name), place._replace(file=name)) for name in models]
    except CheckpointError:
        pass  # opening it gives the same error, as that source's verdict
    return [source]


def files_of(place: Place) -> list[str]:
    """The weights that a source stands for, and their index; of a GGUF, one part. No header is read."""
    folder, name = place.folder, place.file
    if name in ("", CONFIG):
        name = _choose(folder, None if _ggufs(folder) else _read_config(folder, CONFIG, Findings()))
    if not is_index(name) and not name.endswith(".safetensors"):
        return [name]
    shards = (shards_of_index if is_index(name) else shards_of_file)(folder, name, Findings())
    return [*shards.files, *filter(None, [shards.index_name])]


def _ggufs(folder: Folder) -> list[str]:
    """The GGUF models that a folder stands for: none, if it has safetensors."""
    models = gguf_models(folder.names() or ())
    return [] if not models or safetensors_models(folder) else models


def _identify(folder: Folder, name: str) -> tuple[FileStart, str]:
    head = folder.head(name)
    if head is None:
        raise folder.error(name, "cannot be read: no such file.", code="source.absent")
    with folder.blaming(name):
        return head, kind_of(head)


def _holds_index(folder: Folder, head: FileStart) -> bool:
    """Whether a JSON file is an index, as against a config. Anything else is an error."""
    if is_index(head.name) or head.name in (CONFIG, ADAPTER_CONFIG):
        return is_index(head.name)
    with folder.blaming(head.name):
        keys = parse_file(folder.read(head.name) or b"", head.name, Findings()).keys()
    if keys.isdisjoint(("weight_map", "model_type", "architectures")):
        said = f" It holds {shown(head.data.decode(errors='replace').strip())}" if head.size < 200 else ""
        raise folder.error(
            head.name,
            f"is JSON, but neither a checkpoint, its index nor its config.{said}",
            code="source.not-a-checkpoint",
        )
    return "weight_map" in keys


def _choose(folder: Folder, config: Mapping[str, Any] | None) -> str:
    """The file that a folder stands for."""
    named = (config or {}).get("transformers_weights")
    if isinstance(named, str):  # transformers then looks at no other file
        return named
    names = folder.names()
    models = safetensors_models(folder) or gguf_models(names or ())
    if len(models) == 1:
        return models[0]
    if models:
        raise folder.error(
            "", f"holds {len(models)} checkpoints: {listed(models, 40)}. Name one of them.", code="source.ambiguous"
        )
    pickles = [name for name in names or () if re.search(_PICKLES, name)]
    if pickles:
        found = (
            f"only PyTorch pickles ({listed(pickles, 3)}). enginecheck never unpickles: convert them to safetensors."
        )
    elif names is None:
        found = "no model.safetensors and no index that can be read, and it cannot be listed. Name the weights' file."
    else:
        hint = (
            "To judge the config alone, use --config-only."
            if config is not None
            else "Name the checkpoint's folder, or search this one with --recursive."
        )
        found = f"no safetensors or GGUF file. {hint}"
    raise folder.error("", f"holds {found}", code="source.not-a-checkpoint")


def _gguf(source: Located, head: FileStart, config: object, progress: Progress | None) -> Checkpoint:
    place = source.place()
    checkpoint = open_gguf(place.folder, head, progress)
    checkpoint.name = place.title or checkpoint.name
    checkpoint.findings = place.findings or checkpoint.findings
    checkpoint.source, checkpoint.modelfile = source, place.modelfile
    if config is not None:
        checkpoint.findings.warn("file.config-unused", "the given config was not used: a GGUF file holds its own")
    if not place.file:
        _note_ignored(place.folder, [*checkpoint.files, *projectors_of(checkpoint)], None, checkpoint.findings)
    return checkpoint


def _read_config(folder: Folder, name: str, findings: Findings) -> dict[str, Any] | None:
    data = folder.read(name, limits.CONFIG)
    with folder.blaming(name):
        return None if data is None else parse_config(data, name, findings)


def _given_config(config: Source | Mapping[str, Any], findings: Findings) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config_from(config)
    folder, name, *_ = locate(config)
    values = _read_config(folder, name or CONFIG, findings)
    if values is None:
        raise folder.error(name or CONFIG, "cannot be read: no such file.", code="source.absent")
    return values


def _note_ignored(folder: Folder, used: Sequence[str], config: Mapping[str, Any] | None, findings: Findings) -> None:
    """Say which other weights lie beside the checked ones."""
    others = sorted(set(folder.names() or ()).difference(used))
    ignored = [name for name in others if "/" not in name and re.search(_WEIGHTS, name)]
    if ignored:
        findings.note("file.ignored", f"ignored {listed(ignored, 10)}", ignored[0])
    named = (config or {}).get("transformers_weights")
    if isinstance(named, str) and named not in used and not (is_index(named) and len(used) > 1):
        message = f"transformers would load {shown(named)} instead, as transformers_weights says"
        findings.warn("file.shadowed", message, "transformers_weights")


def _title(folder: Folder, name: str) -> str:
    stem = re.sub(r"(-[0-9]+-of-[0-9]+)?\.(safetensors.*|json)$", "", name)
    return shown(folder.label if not stem or re.fullmatch(_PLAIN_STEM, stem) else stem)
