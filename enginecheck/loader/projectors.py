"""The `mmproj` files that belong to a GGUF model: llama.cpp keeps a tower in a file of its own."""

import os
import re

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.filenames import gguf_models
from enginecheck.loader.sources.folders import Folder

# What a file's name says of its format, its parts and its kind, as against which model it is.
_NO_NAME = r"(?i)(?<![a-z0-9])(mmproj|model|gguf|ud|b?fp?(16|32)|mxfp4|[it]?q[0-9]\w*|[0-9]{5}-of-[0-9]{5})(?![a-z0-9])"


def projectors_of(checkpoint: Checkpoint) -> list[str]:
    """The files in the checkpoint's folder. Where that holds different models, a projector goes by its name."""
    if checkpoint.modelfile:
        return [os.path.basename(path) for path in checkpoint.modelfile.paths("projector")]
    if checkpoint.container != "gguf" or not isinstance(checkpoint.folder, Folder):
        return []
    own = checkpoint.files[0]
    folders = {"", own.rpartition("/")[0]}  # a repository may keep each quantisation in a folder
    names = [name for name in checkpoint.folder.names() or () if name.rpartition("/")[0] in folders]
    found = [name for name in names if re.search(r"(?i)(^|/)(?!\.)[^/]*mmproj[^/]*\.gguf$", name) and name != own]
    if len({_model_name(name) for name in (own, *gguf_models(names)) if name not in found}) == 1:
        return found
    return [name for name in found if _model_name(name) == _model_name(own)]


def _model_name(file: str) -> str:
    return re.sub(r"[^a-z0-9]", "", re.sub(_NO_NAME, "", file.rpartition("/")[2]).lower())
