"""Where an output is made, so that it appears whole or not at all."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginecheck.writer.outputs import check_folder, old_shards, stage_of
from enginecheck.writer.records import FixError


@contextmanager
def staged(output: Path, force: bool, names: Collection[str] = ()) -> Iterator[Path]:
    """A path to write to, which becomes `output` if the block ends well. Whatever happens, nothing else is left.

    `names` are the files that a folder will hold.
    """
    stage = stage_of(output)
    new, old = stage / "new", stage / "old"
    if stage.is_symlink() or (stage.exists() and not (stage.is_dir() and set(stage.iterdir()) <= {new, old})):
        raise FixError(f"{output} would be made in {stage}, which holds something else; move that away")
    stage.mkdir(parents=True, exist_ok=True)
    with _locked(stage, output):
        _clear(new, old, output)  # what a killed run left
        try:
            _require_free(output, force, names)
            yield new
            _require_free(output, force, names)
            if new.is_dir() and output.is_dir():
                for each in _kept(output, new):
                    _link(each, new / each.name)
                shutil.copymode(output, new)
                output.rename(old)
            new.replace(output)
        finally:
            _clear(new, old, output)
            with suppress(OSError):
                stage.rmdir()


def _require_free(output: Path, force: bool, names: Collection[str]) -> None:
    if output.exists() and not force:
        raise FixError(f"{output} has appeared meanwhile; --force replaces it")
    check_folder(output, names)


def _kept(old: Path, new: Path) -> list[Path]:
    """What a folder holds and another does not replace."""
    shards = {*old_shards(old), *["model.safetensors"] * bool(old_shards(new))}  # which a loader would prefer
    return [each for each in old.iterdir() if each.name not in shards and not os.path.lexists(new / each.name)]


def _link(path: Path, place: Path) -> None:
    """What cannot be linked is moved by `_clear`, once the new folder is in place."""
    with suppress(OSError, NotImplementedError):
        os.link(path, place, follow_symlinks=False)


def _clear(new: Path, old: Path, output: Path) -> None:
    """Empty the stage. An old output that was moved aside for a new one that never came is put back."""
    if old.exists() and not os.path.lexists(output):
        old.rename(output)
    elif old.exists() and (new.exists() or not output.is_dir()):
        raise FixError(f"an interrupted run moved what was at {output} to {old}; move it back, or delete it")
    elif old.is_dir() and not old.is_symlink():
        for each in _kept(old, output):
            each.rename(output / each.name)
    for each in (old, new):
        if each.is_dir() and not each.is_symlink():
            _remove_folder(each)
        else:
            each.unlink(missing_ok=True)


def _remove_folder(folder: Path) -> None:
    """The index goes last, since it is what shows a later run that the shards were replaced."""
    for name in sorted(old_shards(folder), key=lambda name: name.endswith(".json")):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder)


@contextmanager
def _locked(stage: Path, output: Path) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however it ends."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            handle = os.open(stage, os.O_RDONLY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FixError(f"another process is writing {output}") from None
            except OSError:
                pass  # a file system without locks
        yield
