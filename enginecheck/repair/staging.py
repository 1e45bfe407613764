"""Where an output is made, so that it appears whole or not at all, and never in place of an input."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginecheck.repair.result import FixError
from enginecheck.repair.writers import TEMPLATES, belongs


def check_output(output: Path, folder: bool, inputs: Iterable[Path], force: bool) -> None:
    """Raise unless a folder, or else a file, may be put at `output`. It and the `inputs` have no links in them."""
    for each in inputs:
        if output.is_relative_to(each) or (output.exists() and output.samefile(each)):
            place = "lies inside" if output != each and each.is_dir() else "is"
            raise FixError(f"the output {place} {each}, which is an input and is never changed; choose another place")
        if each.is_relative_to(output):
            raise FixError(f"the output {output} holds the input {each}, which is never changed; choose another place")
    if folder and output.suffix in (".safetensors", ".gguf"):
        raise FixError(f"the source is safetensors, so the output is a folder with a config, and not {output.name}")
    if not folder and output.suffix == ".safetensors":
        raise FixError(f"the source is GGUF, so the output is a GGUF file, and not {output.name}")
    if not output.exists():
        return
    if not (output.is_file() or (folder and output.is_dir())):
        raise FixError(f"{output} exists and is no file; name the file to write")
    if not force:
        raise FixError(f"{output} exists; --force replaces it")
    if output.is_dir():
        if output == Path.cwd():
            raise FixError(f"{output} is the current folder, which cannot be replaced")
        if inner := [each.name for each in output.iterdir() if each.is_dir() and each.name != TEMPLATES]:
            raise FixError(
                f"{output} holds the folder {min(inner)}, so it is more than a checkpoint and is not replaced"
            )


@contextmanager
def staged(output: Path, force: bool) -> Iterator[Path]:
    """A path to write to, which becomes `output` if the block ends well. Whatever happens, nothing else is left."""
    stage = output.with_name(f".{output.name[:200]}.partial")
    new, old = stage / "new", stage / "old"
    stage.mkdir(parents=True, exist_ok=True)
    with _locked(stage, output):
        try:
            _clear(stage, old, output)  # what a killed run left
            yield new
            if output.exists() and not force:
                raise FixError(f"{output} has appeared meanwhile; --force replaces it")
            if new.is_dir() and output.exists():
                for each in output.iterdir() if output.is_dir() else ():
                    if not belongs(each.name) and not (new / each.name).exists():
                        _keep(each, new / each.name)
                output.rename(old)
            new.replace(output)
        finally:
            _clear(stage, old, output)
            with suppress(OSError):
                stage.rmdir()


def _keep(file: Path, place: Path) -> None:
    try:
        os.link(file, place, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(file, place, follow_symlinks=False)


def _clear(stage: Path, old: Path, output: Path) -> None:
    """Empty the stage. An old output that was moved aside for a new one that never came is put back."""
    if old.exists() and not output.exists():
        old.rename(output)
    for each in stage.iterdir():
        if each.is_dir() and not each.is_symlink():
            shutil.rmtree(each)
        else:
            each.unlink()


@contextmanager
def _locked(stage: Path, output: Path) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however it ends."""
    if stage.is_symlink():
        raise FixError(f"{stage} is a link; remove it")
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
