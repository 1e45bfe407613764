"""An output whose weights are the source's own files, where only the config has changed."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from enginecheck.loader import Progress
from enginecheck.loader.containers.shards import INDEX
from enginecheck.writer.drafts import Draft


def unchanged_files(draft: Draft) -> dict[str, str]:
    """The source's weight files by their names in the output. Empty if any tensor has changed."""
    source = draft.source.checkpoint
    if draft.gguf or {name: each.origin for name, each in draft.tensors.items()} != source.tensors:
        return {}
    if len(source.files) == 1:
        return {"model.safetensors": source.files[0]}
    count = len(source.files)
    return {f"model-{number:05}-of-{count:05}.safetensors": name for number, name in enumerate(source.files, 1)}


def link_weights(path: Path, draft: Draft, files: Mapping[str, str], progress: Progress) -> bool:
    """Hard links, or copies on another file system. False, with nothing written, if transformers 4 rejects a file."""
    folder = draft.source.checkpoint.folder
    sources = {new: os.path.realpath(folder.local_path(old, progress)) for new, old in files.items()}
    weight_map: dict[str, str] = {}
    for name, source in sources.items():
        try:
            with safe_open(source, "numpy") as file:
                if (file.metadata() or {"format": "pt"}).get("format") != "pt":
                    return False
                weight_map |= dict.fromkeys(file.keys(), name)
        except SafetensorError:
            return False
    path.mkdir(exist_ok=True)
    for done, (name, source) in enumerate(sources.items(), 1):
        try:
            os.link(source, path / name)
        except OSError:
            shutil.copyfile(source, path / name)
            with open(path / name, "rb+") as copy:
                os.fsync(copy.fileno())
        progress("Writing", done, len(sources))
    if len(sources) > 1:
        index = {"metadata": {"total_size": draft.nbytes}, "weight_map": weight_map}
        (path / INDEX).write_text(f"{json.dumps(index, indent=2)}\n")
    return True
