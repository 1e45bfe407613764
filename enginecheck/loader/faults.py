"""A fault of one file, before it is known which file to name."""


class Damaged(Exception):
    """What is wrong with a file, as the rest of a sentence that begins with its name. `code` is CheckpointError's."""

    def __init__(self, *args: object, code: str = "source.damaged") -> None:
        super().__init__(*args)
        self.code = code


def truncated(expected: int, actual: int, *, at_least: bool = False) -> Damaged:
    """The fault of a file that ends early."""
    bound = "at least " if at_least else ""
    return Damaged(
        f"is truncated: expected {bound}{expected} bytes, found {actual}. Download or copy it again.",
        code="source.truncated",
    )


def cannot_read(error: OSError) -> Damaged:
    """The fault of a file that the system does not open."""
    denied, absent = isinstance(error, PermissionError), isinstance(error, FileNotFoundError | NotADirectoryError)
    remedy = " Give this user read access to it." if denied else ""
    code = "source.denied" if denied else "source.absent" if absent else "source.unreadable"
    return Damaged(f"cannot be read: {(error.strerror or str(error)).lower()}.{remedy}", code=code)
