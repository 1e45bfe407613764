"""What a writer tells its caller: the changes in a draft, and why it cannot be written. This needs no NumPy."""

from dataclasses import dataclass


class FixError(ValueError):
    """The options do not fit the source, or the output cannot be written. The message names the cause."""


@dataclass(frozen=True)
class Rewrite:
    """One change. Only an `exact` one keeps the model's function."""

    code: str
    message: str
    exact: bool = True
