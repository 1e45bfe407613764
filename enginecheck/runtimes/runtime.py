"""`Runtime`: what one engine makes of a checkpoint, beyond what its target's lists can say.

To add an engine, write `runtimes/<engine>/runtime.py` with a function `create(examined, target)` that returns a
subclass, and add its name to the runtimes in `lowering/target.py`. The folder has the name's letters and digits.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from enginecheck.examine.examined import Examined
from enginecheck.loader import Checkpoint
from enginecheck.lowering import Plan, Target
from enginecheck.lowering.target import TargetError
from enginecheck.refusals import Findings, Notice, Refusal

if TYPE_CHECKING:
    from enginecheck.refusals.comparison import Difference

OTHER_ENGINE = "An engine other than `TARGET` may compute the model as it is."


class ReadError(Exception):
    """The engine, or its converter, would stop before it has a model."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


class SetAside(NamedTuple):
    """Keys and tensors that an engine loads and no family traces, with what its own checks of them found."""

    keys: Collection[str]
    tensors: Collection[str]
    findings: Findings


class Reading(ABC):
    """A checkpoint as one engine understands it, and that engine's wording for what a comparison finds.

    `generated` has the values of the small tensors that the engine works out from the config.
    """

    def __init__(self, checkpoint: Checkpoint, generated: Mapping[str, Sequence[float]]) -> None:
        self.checkpoint, self.generated = checkpoint, generated

    def original(self, examined: Examined) -> Examined:
        """The source as it is compared: without the factors that the engine multiplies into its weights."""
        return examined

    def makes_up_for(self, difference: "Difference") -> bool:
        """Whether the engine changes the weights so that this difference has no effect."""
        return False

    def faults(self, theirs: Examined) -> list[Refusal]:
        """What keeps the engine from loading it, given the examined `checkpoint`."""
        return theirs.traced.findings.refusals

    @abstractmethod
    def unloadable(self, fault: Refusal) -> Refusal:
        """The refusal for a fault, in terms of the source's keys."""

    @abstractmethod
    def drift(self, difference: "Difference") -> Refusal:
        """The refusal for a difference between the source's program (`a`) and the engine's (`b`)."""

    @abstractmethod
    def near(self, difference: "Difference") -> Notice:
        """The note for a difference that is within the engine's rounding."""

    def hidden_drifts(self, plan: Plan) -> list[Refusal]:
        """What the engine computes differently although the two programs are the same."""
        return []


class Runtime:
    """One engine, looking at one checkpoint. This base class adds nothing, which is right for a target of lists alone.

    No method is handed the findings to change, so that a runtime cannot remove a fault.
    """

    classes: Collection[str] = ()  # the names in `architectures` that it goes by, if it goes by any

    def __init__(self, examined: Examined, target: Target) -> None:
        self.examined, self.target = examined, target

    def lists(self) -> Target:
        """The features, formats and limits to hold the checkpoint to."""
        return self.target

    def tasks(self) -> frozenset[str]:
        """The tasks for which it is known what the engine makes of this checkpoint."""
        return self.target.tasks

    def sets_aside(self) -> SetAside | None:
        """The needs that it meets by loading more than the traced program."""
        return None

    def answers(self, need: Refusal | Notice) -> Findings | None:
        """Its own findings in the place of a need: none if it meets the need. None leaves the need as it is."""
        return None

    def reads(self) -> Reading | None:
        """The checkpoint as the engine understands it, or None if there is nothing to compare. Raises ReadError."""
        return None

    def rules(self) -> Findings:
        """What else it will not load, or loses."""
        return Findings()

    def unchecked(self) -> list[str]:
        """What a report for this engine did not look at, beside what no report does."""
        return []

    @cached_property
    def accounted(self) -> Findings:
        """The checkpoint's faults and needs, with its keys and tensors accounted for without those set aside."""
        if not (aside := self.sets_aside()):
            return self.examined.findings
        found = self.examined.findings_without(aside.keys, aside.tensors)
        found.extend(aside.findings)
        return found


def runtime_for(examined: Examined, target: Target) -> Runtime:
    """The runtime that the target's file names. Only that engine's folder is imported."""
    if not target.runtime:
        return Runtime(examined, target)
    name = f"{__package__}.{re.sub(r'[^a-z0-9]', '', target.runtime)}.runtime"
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or name):
            raise
        raise TargetError(f"target {target.name}: unknown runtime {target.runtime!r}") from None
    runtime: Runtime = module.create(examined, target)
    return runtime
