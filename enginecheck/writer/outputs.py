"""Whether an output may be put in a place: never over an input, and never at the cost of a file it does not replace."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from enginecheck.loader import Checkpoint
from enginecheck.loader.containers.shards import INDEX
from enginecheck.loader.sources.folders import LocalFolder
from enginecheck.refusals.words import listed
from enginecheck.writer.records import FixError
from enginecheck.writer.writers import TEMPLATES, is_loaded

_MOST_LINKS = 40  # as in Linux


def output_name(given: str, source: Checkpoint) -> str:
    """The output as it was given. If that is a folder and the output a GGUF file, the source's name within it."""
    if source.container != "gguf" or not (os.path.basename(given) in ("", ".", "..") or os.path.isdir(given)):
        return given
    file = os.path.basename(source.files[0])
    stem = re.sub(r"(?i)(-\d+-of-\d+)?\.gguf$", "", file) if file.lower().endswith(".gguf") else source.name
    return os.path.join(given, (re.sub(r"[^\w.+ -]", "-", stem).lstrip(".") or "model") + ".gguf")


def stage_of(output: Path) -> Path:
    """The hidden folder in which an output is made."""
    return output.with_name(f".{output.name[:200]}.partial")


def state_of(output: Path) -> Path:
    """The file from which a distillation resumes."""
    return Path(f"{output}.distill")


def inputs(given: Iterable[object], checkpoints: Iterable[Checkpoint]) -> list[Path]:
    """The local files and folders that are read. A link and all that it leads through count."""
    paths = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    for checkpoint in checkpoints:
        if isinstance(folder := checkpoint.folder, LocalFolder):
            beside = [] if checkpoint.container == "gguf" else filter(is_loaded, folder.names() or ())
            paths += [folder.where(name) for name in (*checkpoint.files, *beside)]
    return [each for path in paths if os.path.exists(path) for each in _chain(Path(path))]


def _chain(path: Path) -> Iterator[Path]:
    yield path.resolve()
    for _ in range(_MOST_LINKS):
        if not path.is_symlink():
            return
        yield (path := path.parent.resolve() / path.name)
        path = path.parent / path.readlink()


def check_output(name: str, folder: bool, inputs: Iterable[Path], force: bool, distilling: bool) -> Path:
    """The place, without links, at which a folder or else a file may be put under `name`. Raises if none may."""
    output = Path(os.path.realpath(name))
    scratch = [stage_of(output), *[state_of(output)] * distilling]
    for each in inputs:
        if output.is_relative_to(each) or (output.exists() and output.samefile(each)):
            place = "lies inside" if output != each and each.is_dir() else "is"
            raise FixError(f"the output {place} {each}, which is an input and is never changed; choose another place")
        if each.is_relative_to(output):
            raise FixError(f"the output {output} holds the input {each}, which is never changed; choose another place")
        if used := next(filter(each.is_relative_to, scratch), None):
            raise FixError(f"writing the output needs {used}, but {each} is an input; choose another name")
    if folder and output.suffix in (".safetensors", ".gguf"):
        raise FixError(f"the source is safetensors, so the output is a folder with a config, and not {output.name}")
    if not folder and output.suffix == ".safetensors":
        raise FixError(f"the source is GGUF, so the output is a GGUF file, and not {output.name}")
    if not output.exists():
        return output
    if folder and not output.is_dir():
        raise FixError(f"{output} exists and is no folder; name the folder to write")
    if not folder and not output.is_file():
        raise FixError(f"{output} exists and is no file; name the file to write")
    if os.path.islink(name) and output.parent.name == "blobs":
        raise FixError(f"{name} is a link into a download cache, whose files others share; choose another place")
    if not force:
        raise FixError(f"{output} exists; --force replaces it")
    if output == Path.cwd():
        raise FixError(f"{output} is the current folder, which cannot be replaced")
    return output


def check_folder(output: Path, names: Collection[str]) -> None:
    """Raise unless all that a folder holds is either replaced by the files `names`, or can stay beside them."""
    if not output.is_dir():
        return
    entries = sorted(output.iterdir())
    if inner := [each.name for each in entries if each.is_dir() and each.name != TEMPLATES]:
        raise FixError(f"{output} holds the folder {inner[0]}, so it is more than a checkpoint and is not replaced")
    read = [each.name for each in entries if is_loaded(each.name)]
    if (output / TEMPLATES).is_dir():
        read += [f"{TEMPLATES}/{name}" for name in sorted(os.listdir(output / TEMPLATES))]
    replaced = {*names, *old_shards(output)}
    if left := [name for name in read if name not in replaced]:
        raise FixError(
            f"{output} holds {listed(left, 4)}, which the output does not replace and which would be loaded with it; "
            f"move {'them' if left[1:] else 'it'} away, or choose another place"
        )


def old_shards(folder: Path) -> set[str]:
    """A folder's index and the numbered shards that it lists, which one model.safetensors replaces."""
    try:
        files = json.loads((folder / INDEX).read_bytes())["weight_map"].values() if (folder / INDEX).is_file() else ()
        shards = {name for name in files if re.fullmatch(r"model(\.safetensors)?-\d+-of-\d+\.safetensors", name)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return set()
    return {INDEX, *shards} if files else set()
