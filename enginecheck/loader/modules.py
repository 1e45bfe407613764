"""A sentence-transformers folder: the modules in modules.json, their settings, and their weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.containers.safetensors_header import read_safetensors
from enginecheck.loader.filenames import is_inside
from enginecheck.loader.jsontext import parse_object
from enginecheck.loader.pipeline import MODEL_SETTINGS, MODULES, Module, Pipeline
from enginecheck.loader.sources.folders import Folder
from enginecheck.loader.vocabulary import SideFiles

MOST_MODULES = 64
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]


def with_modules(checkpoint: Checkpoint) -> Checkpoint:
    """A copy that has its folder's `pipeline`, if there is one. A module's tensors are named `<path>/<name>`."""
    folder = checkpoint.folder
    if checkpoint.container != "safetensors" or not isinstance(folder, Folder) or not folder.exists(MODULES):
        return checkpoint
    side, tensors, files = SideFiles(folder), dict(checkpoint.tensors), list(checkpoint.files)
    modules = []
    for kind, path in listed_modules(side):
        names = [f"{path}/config.json"] if path else _TRANSFORMER_FILES
        name = next((name for name in names if side.table(name) or name in side.damaged), names[0])
        module = Module(kind, path, name, side.table(name))
        modules.append(module)
        if module.kind in ("Dense", "LayerNorm") and (head := folder.head(f"{path}/model.safetensors")):
            with folder.blaming(head.name):
                stored = read_safetensors(folder, head, len(files))
            tensors |= {f"{path}/{name}": info._replace(name=f"{path}/{name}") for name, info in stored.items()}
            files.append(head.name)
    if not modules and not side.damaged:  # an empty list
        return checkpoint
    pipeline = Pipeline(tuple(modules), side.table(MODEL_SETTINGS), side.damaged)
    return replace(checkpoint, tensors=tensors, files=files, pipeline=pipeline)


def listed_modules(side: SideFiles) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    if (text := side.text(MODULES)) is None:
        return []
    try:
        listed = parse_object(f'{{"modules": {text}}}')["modules"]
    except ValueError:
        side.damaged[MODULES] = f"{MODULES} is not valid JSON"
        return []
    if not isinstance(listed, list) or len(listed) > MOST_MODULES or not all(map(_is_entry, listed)):
        side.damaged[MODULES] = f"{MODULES} must list up to {MOST_MODULES} modules, each with a type and a subfolder"
        return []
    return [(entry["type"], entry["path"].removeprefix("./").rstrip("/")) for entry in listed]


def _is_entry(entry: Any) -> bool:
    path = entry.get("path") if isinstance(entry, Mapping) else None
    return isinstance(path, str) and (not path or is_inside(path)) and isinstance(entry.get("type"), str)
