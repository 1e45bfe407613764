"""From what a user typed to a folder, and perhaps a file in it."""

import os
from typing import NamedTuple

from enginecheck.loader.folders import Folder, LocalFolder, cannot_read
from enginecheck.loader.wording import shown
from enginecheck.refusals import CheckpointError

Source = str | os.PathLike[str]


class Place(NamedTuple):
    """`file` is empty where the source is the folder itself. `title` overrides the name that the files suggest."""

    folder: Folder
    file: str = ""
    title: str = ""


def locate(source: Source) -> Place:
    """Where a source is. A path object is always local."""
    text = os.fsdecode(source)
    try:
        os.lstat(text)
    except OSError as error:
        raise CheckpointError(f"{shown(text, 400)} {cannot_read(error)}") from None
    except ValueError:
        raise CheckpointError(f"{shown(text, 400)} is not a valid path.") from None
    if os.path.isdir(text):
        return Place(LocalFolder(text))
    folder, file = os.path.split(text)
    return Place(LocalFolder(folder, file), file)
