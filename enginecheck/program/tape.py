"""The linear log of what a backward pass needs, and that pass."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from enginecheck.program.shapes import ShapeError


@dataclass(frozen=True)
class TapeAction:
    """Passes one op's gradient back to its inputs.

    `output` and `inputs` are keys for values: nodes of a graph, names of inputs and weights, or anything hashable.
    `gradients` takes the gradient of `output`, which it must not change, and returns one for each input, or None.
    """

    output: Hashable
    inputs: Sequence[Hashable]
    gradients: Callable[[NDArray[Any]], Sequence[ArrayLike | None]]


class Tape:
    """Actions in the order of the forward pass. With `only`, `interpret` records what those names' gradients need."""

    def __init__(self, only: Collection[str] | None = None) -> None:
        if isinstance(only, str):
            raise TypeError(f"only takes a collection of names, such as [{only!r}]")
        self.only = None if only is None else frozenset(only)
        self.actions: list[TapeAction] = []

    def push(self, action: TapeAction) -> None:
        """Add an action at the end."""
        self.actions.append(action)

    def take_all(self) -> list[TapeAction]:
        """Hand over the whole log, and leave the tape empty."""
        actions, self.actions = self.actions, []
        return actions


def backward(tape: Tape, out_grad: ArrayLike) -> dict[str, NDArray[Any]]:
    """The gradient of each input and weight by name, given that of the last action's output. It empties the tape."""
    actions = tape.take_all()
    if not actions:
        raise ValueError("the tape is empty: give it to interpret before each backward pass")
    grads: dict[Hashable, NDArray[Any]] = {actions[-1].output: np.asarray(out_grad)}
    while actions:
        action = actions.pop()  # which frees the values that it holds
        if action.output not in grads:
            continue
        passed = action.gradients(grads.pop(action.output))
        if len(passed) != len(action.inputs):
            raise ValueError(f"{action.output!r} has {len(action.inputs)} inputs and gave {len(passed)} gradients")
        for key, each in zip(action.inputs, passed, strict=True):
            if each is not None:
                _accumulate(grads, key, np.asarray(each))
    # An op may pass one array to several inputs. The caller gets arrays that it can change one by one.
    return {key: grads.pop(key).copy() for key in reversed(list(grads)) if isinstance(key, str)}


def _accumulate(grads: dict[Hashable, NDArray[Any]], key: Hashable, grad: NDArray[Any]) -> None:
    if key in grads and grads[key].shape != grad.shape:
        raise ShapeError(f"{key!r} was given gradients of {grads[key].shape} and of {grad.shape}")
    grads[key] = np.asarray(grads[key] + grad) if key in grads else grad
