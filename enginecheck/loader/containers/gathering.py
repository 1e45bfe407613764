"""The tensors of several files as one table."""

from collections.abc import Callable, Sequence

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Progress, TensorInfo
from enginecheck.loader.sources.folders import Folder
from enginecheck.refusals.words import listed, shown


def gather(
    folder: Folder, names: Sequence[str], read: Callable[[str], dict[str, TensorInfo]], progress: Progress | None
) -> dict[str, TensorInfo]:
    """What `read` finds in each file. No name may be in two of them."""
    tensors: dict[str, TensorInfo] = {}
    for done, found in enumerate(folder.each(read, names), 1):
        if not tensors.keys().isdisjoint(found):
            twice = [name for name in found if name in tensors]
            other = shown(names[tensors[twice[0]].file])
            fault = f"holds a duplicate of {listed(twice)}, also in {other}. Download or export all the files again."
            raise folder.error(names[done - 1], fault)
        tensors.update(found)
        if len(tensors) > limits.TENSORS:
            raise folder.error("", f"has more tensors than the limit of {limits.TENSORS:,}.", code="source.limit")
        if progress and len(names) > 1:
            progress("Reading headers", done, len(names))
    return tensors
