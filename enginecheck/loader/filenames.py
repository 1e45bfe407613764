"""What the name of a file shows."""

import re
from collections.abc import Iterable

GGUF_PART = r"(?s)(.*)-([0-9]{5})-of-([0-9]{5})\.gguf"


def is_inside(name: str) -> bool:
    """Whether a relative name stays in its folder, on every system and in a URL."""
    return name.isprintable() and not re.search(r"^/|^[A-Za-z]:|\\|(^|/)\.\.(/|$)|^$", name)


def has_file_ending(name: str) -> bool:
    """Whether a name that we cannot look up is a file's, as against a folder's or a repository's."""
    return name.lower().endswith((".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt", ".onnx"))


def gguf_models(names: Iterable[str]) -> list[str]:
    """One file for each model. Projectors and importance matrices count only where there is nothing else."""
    firsts: dict[object, str] = {}
    for name in names:
        if name.lower().endswith(".gguf") and not name.rpartition("/")[2].startswith("."):
            part = re.fullmatch(GGUF_PART, name)
            firsts.setdefault(part.group(1, 3) if part else name, name)
    models = list(firsts.values())
    return [name for name in models if not is_gguf_companion(name)] or models


def is_gguf_companion(name: str) -> bool:
    """Whether a file is named as a model's projector or importance matrix."""
    return bool(re.search(r"(?i)(mmproj[^/]*|(^|[/.])imatrix[^/.-]*)\.gguf$", name))
