"""The files on this machine that a run may read, so that no output takes the place of one."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from enginecheck.loader.containers.sniff import kind_of
from enginecheck.loader.faults import Damaged
from enginecheck.loader.sources.folders import LocalFolder
from enginecheck.loader.sources.locating import Source, locate
from enginecheck.refusals import CheckpointError

_CHECKPOINT = r"(?is)config\.json|.*\.(safetensors|gguf|safetensors\.index(\.\w+)?\.json)"
# What transformers, sentence-transformers, peft and the quantisers save beside the weights.
_SIDE_FILE = (
    r"(?is).*_config\.json|(tokenizer(\.[0-9.]+)?|vocab|special_tokens_map|added_tokens|tekken|modules|params)\.json"
    r"|config_sentence_transformers\.json|(vocab|merges)\.txt|chat_template\.json|.*\.bin\.index\.json"
    r"|.*\.(jinja|model|model\.v[0-9]\w*|tiktoken|bin|pt|pth)"
)
TEMPLATES = "additional_chat_templates"


def is_part_of_model(name: str) -> bool:
    """Whether a file is named as weights, a config, a tokenizer or a template."""
    return bool(re.fullmatch(_CHECKPOINT, name) or re.fullmatch(_SIDE_FILE, name))


def is_checkpoint_file(path: str) -> bool:
    """Whether a path is a config or weights, of any checkpoint: by its name, its link's target or its content."""
    if any(re.fullmatch(_CHECKPOINT, os.path.basename(each)) for each in (path, os.path.realpath(path))):
        return True
    folder, name = os.path.split(path)
    with suppress(CheckpointError, Damaged):
        head = LocalFolder(folder, name).head(name, 1024)
        return head is not None and kind_of(head) != "json"
    return False


def input_files(source: Source, output: str) -> Iterator[str]:
    """A source's own file and its side files. `output` is among them if it would become one."""
    try:
        place = locate(source)
    except CheckpointError:
        return  # which is that source's verdict
    if (root := place.folder.on_disk()) is None:
        return
    if place.file:
        yield os.path.join(root, place.file)
    if place.modelfile:
        yield place.modelfile.manifest
    for folder in (root, os.path.join(root, TEMPLATES)):
        names = [*(LocalFolder(folder).names() or ()), os.path.basename(os.path.realpath(output))]
        for name in names:
            if is_part_of_model(name) or name.startswith("sha256-"):
                yield os.path.join(folder, name)
