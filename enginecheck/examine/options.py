"""What a check is asked for."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from enginecheck.examine.devices import parse_gpu, parse_kv_dtype
from enginecheck.examine.waivers import Waivers
from enginecheck.families.config import MOST
from enginecheck.loader import Progress
from enginecheck.refusals.sizes import parse_size

Source = str | os.PathLike[str]
ConfigLike = Source | Mapping[str, Any] | None

PRECISIONS = ("exact", "fast")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Options:
    """The arguments of `check` other than the source and the target. Raises ValueError for a value that fits no source.

    It can be pickled, for an executor, if `progress` can.
    """

    context: int | None = None
    config: ConfigLike = None
    ignore: Iterable[str] | None = ()
    deep: bool = False
    config_only: bool = False
    text_only: bool = False
    as_family: str | None = None
    memory: int | str | None = None
    precision: str = "exact"
    sessions: int = 1
    tensor_parallel: int = 1
    kv_dtype: str | None = None
    gpu: str | float | None = None
    base: Source | None = None
    adapter: Source | None = None
    mmproj: Source | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        for name in ("context", "sessions", "tensor_parallel"):
            value = getattr(self, name)
            if (value is not None or name != "context") and (type(value) is not int or not 1 <= value <= MOST):
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be {' or '.join(PRECISIONS)}, not {self.precision!r}")
        if self.kv_dtype is not None:
            object.__setattr__(self, "kv_dtype", parse_kv_dtype(self.kv_dtype))
        if self.gpu is not None:
            parse_gpu(self.gpu)
        if self.as_family is not None:
            from enginecheck.families.claims import parse_family

            parse_family(self.as_family)
        if self.text_only and self.mmproj is not None:
            raise ValueError("an mmproj holds a tower, which a check of the text alone leaves out")
        if self.config_only and self.deep:
            raise ValueError("a deep check reads the weights, which a check of the config alone does not have")
        object.__setattr__(self, "ignore", self.waivers.patterns)  # an iterator can be read only once
        object.__setattr__(self, "memory", self.memory_limit)

    @property
    def waivers(self) -> Waivers:
        """What `ignore` takes out of a verdict."""
        return Waivers(self.ignore or ())

    @property
    def memory_limit(self) -> int | None:
        """`memory` in bytes."""
        return None if self.memory is None else parse_size(self.memory)
