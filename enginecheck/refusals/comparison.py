"""The outcome of comparing two checkpoints."""

from dataclasses import asdict, dataclass
from typing import Any

from enginecheck.refusals.report import SCHEMA, Notice


@dataclass(frozen=True)
class Difference:
    """One way in which two checkpoints are not the same. `a` and `b` say what each has, in words."""

    code: str
    what: str
    a: str
    b: str
    layers: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()  # the keys, files or tensors behind it, on either side
    certain: bool = True  # False where the two may be one model all the same

    def to_dict(self) -> dict[str, Any]:
        """The difference as JSON holds it."""
        return {**asdict(self), "layers": list(self.layers), "keys": list(self.keys)}

    def __str__(self) -> str:
        return f"{self.what}: {self.a}, against {self.b}"


@dataclass(frozen=True)
class TensorError:
    """How far a weight of B is from A's, as ‖b − a‖ / ‖a‖, and how far their formats' rounding can take it."""

    a: str
    b: str
    error: float | None  # None where a value is not finite
    allowed: float
    excess: str | None = None  # what rounding does not explain, in words


@dataclass(frozen=True)
class Diff:
    """Two checkpoints compared. `tensors` is filled by a deep comparison, the largest error first."""

    a: str
    b: str
    differences: tuple[Difference, ...] = ()
    notes: tuple[Notice, ...] = ()
    tensors: tuple[TensorError, ...] = ()
    unchecked: tuple[str, ...] = ()

    @property
    def same(self) -> bool:
        """Whether they are the same function of their weights."""
        return not self.differences

    @property
    def conclusive(self) -> bool:
        """False where they are not `same` only because the comparison cannot tell."""
        return self.same or any(each.certain for each in self.differences)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as `--format json` prints it."""
        return {
            "schema": SCHEMA,
            "a": self.a,
            "b": self.b,
            "verdict": "same" if self.same else "different",
            "conclusive": self.conclusive,
            "differences": [each.to_dict() for each in self.differences],
            "notes": [each.to_dict() for each in self.notes],
            "tensors": [asdict(each) for each in self.tensors],
            "unchecked": list(self.unchecked),
            "error": None,
        }
