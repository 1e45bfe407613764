"""The settings of the larger ops. Floats are rounded to float32, so that both containers' spellings compare equal."""

import math
import struct
from dataclasses import dataclass, field, fields
from typing import Literal

_FLOAT32 = struct.Struct("f")

# A stored distillation is matched to its model by the graph's listing. So a field that a release did not have must be
# marked with this, which leaves it out of the listing while it has its default.
_ADDED = {"added": True}


def float32(value: float) -> float:
    """The nearest float32."""
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(value * 1.0))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf


@dataclass(frozen=True)
class _Rounded:
    def __post_init__(self) -> None:
        # By the field's type, since a float may be given as an int or a NumPy scalar, and a tuple as a list.
        for each in fields(self):
            if each.type is float:
                object.__setattr__(self, each.name, float32(getattr(self, each.name)))
            elif each.type == tuple[float, ...]:
                object.__setattr__(self, each.name, tuple(map(float32, getattr(self, each.name))))

    def __repr__(self) -> str:
        shown = ((each, getattr(self, each.name)) for each in fields(self) if each.repr)
        words = (f"{each.name}={value!r}" for each, value in shown if not each.metadata or value != each.default)
        return f"{type(self).__name__}({', '.join(words)})"


@dataclass(frozen=True, repr=False)
class Rope(_Rounded):
    """A rotation of each head's first `dims` values. Pair i turns by position * theta^(-2i / dims), then `scaling`:

    - linear divides every frequency by `factor`.
    - yarn and llama3 blend from the plain frequency to the divided one across `band`. For yarn that is a range of pair
      numbers, and for llama3 of turns within `original` positions.
    - dynamic raises theta once the length passes `original`.
    - longrope divides by `short`, or by `long` once the length passes `original`.

    Only the first `turning` pairs turn, if that is given, and none of those in `still`. `magnitude` scales the rotated
    values. With `reverse`, the pairs turn the other way.

    A cached key keeps the rotation that it got when it was fed. With `refill`, a session instead computes all its
    tokens again when its length passes `original`. A single pass is the same either way, so equality ignores it.
    """

    dims: int
    theta: float = 10000.0
    adjacent: bool = False  # pair i is (2i, 2i + 1), not (i, i + dims / 2)
    scaling: Literal["none", "linear", "yarn", "llama3", "dynamic", "longrope"] = "none"
    factor: float = 1.0
    original: int = 0
    band: tuple[float, ...] = ()
    short: tuple[float, ...] = ()
    long: tuple[float, ...] = ()
    turning: int | None = None
    magnitude: float = 1.0
    refill: bool = field(default=False, repr=False, compare=False)
    reverse: bool = field(default=False, metadata=_ADDED)
    still: tuple[int, ...] = field(default=(), metadata=_ADDED)


@dataclass(frozen=True)
class Mask:
    """The keys that a query sees. A window counts the query's own position."""

    causal: bool = True
    window: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class Buckets:
    """Sorts the distance from a query to a key into `count` buckets: one each when near, then wider up to `distance`.

    - t5 gives the lower half to earlier keys, and the upper half to later ones.
    - t5-causal gives them all to earlier keys.
    - deberta counts from the latest key to the earliest. With a `distance` of 0, no bucket but the outermost is wider.
    """

    kind: Literal["t5", "t5-causal", "deberta"]
    count: int
    distance: int


@dataclass(frozen=True, repr=False)
class Temperature(_Rounded):
    """A factor on the query of 1 + beta * log(1 + floor(t)), where t is (position + offset) / length.

    As a `power`, it is (1 + t)^beta.
    """

    beta: float
    length: int
    offset: int = 0
    power: bool = field(default=False, metadata=_ADDED)


@dataclass(frozen=True)
class Routing(_Rounded):
    """Each token takes the `top` experts by score plus bias. Their weights are the scores alone, times `scale`.

    With `groups`, only experts of the `keep` best groups take part, and a group's rating is the sum of its `group_top`
    best values.

    sparsemixer takes experts one by one by their logits. Each one's score is its share in a softmax of the remaining
    logits that are within twice `jitter` of its own, relative to their size.
    """

    top: int
    scoring: Literal["softmax", "sigmoid", "sqrt-softplus", "sparsemixer"] = "softmax"
    normalize: bool = True  # the chosen scores are divided by their sum plus `eps`
    eps: float = 0.0
    scale: float = 1.0
    groups: int = 1
    keep: int = 1
    group_top: int = 1
    biased_logits: bool = False  # experts are ranked by logit plus bias, and not by score plus bias
    jitter: float = 0.0
