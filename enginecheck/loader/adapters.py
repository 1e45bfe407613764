"""A peft adapter's files, and the adapter that transformers applies because it lies in a model's folder."""

from collections.abc import Sequence

from enginecheck.loader.containers.shards import ADAPTER
from enginecheck.loader.sources.folders import Folder, Place
from enginecheck.loader.sources.locating import Source, locate
from enginecheck.refusals import Findings, Program

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_BESIDE = "file.adapter-beside"
_WEIGHTS = (ADAPTER, "adapter_model.bin")  # in the order in which transformers tries them


def adapter_file(folder: Folder) -> str | None:
    """The weights that peft loads from a folder."""
    return next((name for name in _WEIGHTS if folder.exists(name)), None)


def adapter_place(source: Source) -> Place:
    """Where an adapter's weights are, though a whole model may lie in the same folder."""
    place = locate(source)
    folder, file = place.folder, place.file
    means_folder = not file or (file.endswith((".json", ".safetensors")) and folder.exists(file))
    if means_folder and folder.exists(ADAPTER_CONFIG):
        return place._replace(file=adapter_file(folder) or file)
    return place


def refuse_adapter_beside(folder: Folder, used: Sequence[str], applied: Source | None, findings: Findings) -> None:
    """Where peft is installed, transformers applies a folder's adapter unasked. `applied` is the one asked for."""
    if ADAPTER in used or not folder.exists(ADAPTER_CONFIG):
        return
    name = adapter_file(folder)
    if name is None:
        message = f"{ADAPTER_CONFIG} has no {ADAPTER} beside it, so transformers fails where peft is installed"
        findings.warn("file.adapter-config", message, ADAPTER_CONFIG)
    elif applied is None or not _is_same(folder, name, adapter_place(applied)):
        why = f"{name} lies beside the weights: transformers applies it where peft is installed, and an engine does not"
        findings.refuse(Program(why, code=ADAPTER_BESIDE, key=name))


def _is_same(folder: Folder, name: str, other: Place) -> bool:
    pairs = ((name, other.file), (ADAPTER_CONFIG, ADAPTER_CONFIG))
    return all(folder.identity(ours) == other.folder.identity(theirs) for ours, theirs in pairs)
