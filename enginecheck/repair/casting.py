"""Casts tensors to a float format that the target reads, where it lacks both theirs and F32."""

from collections import defaultdict
from collections.abc import Collection
from math import prod
from typing import NamedTuple

import numpy as np

from enginecheck.loader import Progress
from enginecheck.loader.formats.types import DECODABLE, FLOATS
from enginecheck.lowering import Target
from enginecheck.refusals import Format, Refusal
from enginecheck.refusals.words import counted
from enginecheck.repair import formats
from enginecheck.writer import tensors
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import Tensor

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F64": "float64"}


class Loss(NamedTuple):
    """What casting one tensor to `format` costs. `peak` is the largest value that would overflow, or 0."""

    peak: float
    squares: float  # of the errors
    changed: int
    zeroed: int
    format: str


class Caster:
    """Reads each tensor once, however many drafts hold it."""

    def __init__(self, target: Target, progress: Progress) -> None:
        self._target, self._progress = target, progress
        self._losses: dict[tuple[object, str], Loss] = {}

    def cast(self, draft: Draft, asked: Collection[str] = ()) -> tuple[Draft, tuple[Refusal, ...]]:
        """The draft with its casts, and a refusal for each format that would overflow. Those `asked` for stay."""
        readable = formats.readable(draft, self._target)
        losses = {}
        for done, (name, allowed) in enumerate(readable.items()):
            if (
                name in draft.tensors
                and name not in asked
                and (loss := self._cheapest_cast(draft.tensors[name], allowed))
            ):
                losses[name] = loss
                self._progress("Measuring the cast", done, len(readable))
        if not losses:
            return draft, ()
        self._progress("Measuring the cast", len(readable), len(readable))
        refusals = _overflows(draft, losses)
        # A part that the program leaves out, such as a vision tower, is loaded with the rest.
        for name, tensor in draft.tensors.items():
            if name not in readable and tensor.format in FLOATS and not draft.gguf:
                loss = self._cheapest_cast(tensor, self._target.formats["matrix"])
                losses |= {name: loss} if loss and not loss.peak else {}
        changes = {name: _cast(draft.tensors[name], loss.format) for name, loss in losses.items()}
        found = _with_dtype(formats.labelled(draft.with_tensors(changes)), next(iter(losses.values())).format)
        groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for name, loss in losses.items():
            groups[draft.tensors[name].format, loss.format].append(name)
        for (old, new), names in groups.items():
            changed, zeroed = (sum(getattr(losses[name], part) for name in names) for part in ("changed", "zeroed"))
            total = sum(prod(draft.tensors[name].shape) for name in names)
            cost = f"rounds {changed:,} of {total:,} values{f', {zeroed:,} of them to zero' * bool(zeroed)}"
            message = f"cast {counted(len(names))} of {old} to {new}, which {cost if changed else 'holds every value'}"
            found = found.noting("fix.cast", message, exact=not changed)
        return found, refusals

    def _cheapest_cast(self, tensor: Tensor, allowed: frozenset[str]) -> Loss | None:
        """The cast that costs least. None if the tensor needs none, can be widened, or has no format to go to."""
        if tensor.format in allowed or tensor.format not in DECODABLE or formats.wider(tensor, allowed):
            return None
        choices = [format for format in _DTYPES if format in allowed]
        for format in choices:
            if (tensor.values, format) not in self._losses:
                self._losses[tensor.values, format] = _loss(tensor, format)
        return min((self._losses[tensor.values, format] for format in choices), key=lambda each: each[:2], default=None)


def _cast(tensor: Tensor, format: str) -> Tensor:
    return tensors.computed(tensor.shape, format, tensor.values)


def _loss(tensor: Tensor, format: str) -> Loss:
    peak, squares, changed, zeroed = 0.0, 0.0, 0, 0
    for rows in tensor.chunks() if tensor.nbytes else ():
        old = tensor.values(rows)
        new = tensors.rounded(old, format)
        differ = (old != new) & np.isfinite(old)
        old, new = old[differ], new[differ]
        peak = max(peak, float(np.abs(old[~np.isfinite(new)]).max(initial=0)))
        squares += float(np.square(new.astype(np.float64) - old).sum())
        changed, zeroed = changed + len(old), zeroed + int(np.count_nonzero(new == 0))
    return Loss(peak, squares, changed, zeroed, format)


def _overflows(draft: Draft, losses: dict[str, Loss]) -> tuple[Refusal, ...]:
    names = sorted((name for name in losses if losses[name].peak), key=lambda name: -losses[name].peak)
    if not names:
        return ()
    worst = losses[names[0]]
    others = f"; so would {counted(len(names) - 1)} more" if names[1:] else ""
    detail = f"it holds {worst.peak:g}, which would overflow {worst.format}{others}"
    return (Format(names[0], draft.tensors[names[0]].format, code="fix.overflow", detail=detail),)


def _with_dtype(draft: Draft, format: str) -> Draft:
    """transformers loads the weights in the type that the config names."""
    if draft.gguf:
        return draft
    keys = ("dtype", "torch_dtype")
    found = draft.with_keys({key: _DTYPES[format] for key in keys if draft.config.get(key)})
    return found.edited({key: _DTYPES[format] for key in keys if draft.settings.get(key)})
