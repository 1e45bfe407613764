"""A language model's towers. A target that lists `vision-tower` judges one; on any other it is named as not checked."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from enginecheck.examine.options import Options
from enginecheck.families import Traced
from enginecheck.families.config import ConfigError
from enginecheck.families.parts import Part, StoredTower
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import SideFiles
from enginecheck.lowering import Target
from enginecheck.refusals import Findings, Refusal

if TYPE_CHECKING:
    from enginecheck.lowering.towers import TowerProgram
    from enginecheck.program.pictures import Geometry, Processor

VISION = "vision tower"

# Faults of the whole checkpoint, which the tower's account would only repeat.
_OF_EVERY_TENSOR = ("program.adapter", "program.not-gathered", "program.mlx-export", "program.wrapper-prefix")
_USUAL_PATCHES = 64 * 64  # in a picture, for a tower that takes any size and has no processor to limit it


@dataclass(eq=False, repr=False)
class ExaminedTower:
    """With neither a `program` nor a refusal, `unchecked` says why."""

    findings: Findings = field(default_factory=Findings)
    part: Part | None = None
    program: "TowerProgram | None" = None
    unchecked: str = ""
    projectors: list[Checkpoint] = field(default_factory=list)  # the mmproj files that fit


def lists_towers(target: Target) -> bool:
    """Whether a target says that it computes vision towers."""
    return "vision-tower.unit" in target.features


class DeclaredTower:
    """It is examined when that is first asked for, since most targets never ask."""

    def __init__(
        self,
        name: str,
        members: Collection[str],
        options: Options,
        examine: Callable[[], ExaminedTower],
        judged_on: Callable[[Target], bool] = lists_towers,
    ) -> None:
        self.name, self.members, self._examine = name, members, examine
        self._judged_on, self._text_only = judged_on, options.text_only
        self._examined = ExaminedTower(unchecked="--text-only") if options.text_only else None

    def on(self, target: Target) -> ExaminedTower:
        """As a target judges it."""
        if self._text_only or self._judged_on(target):
            return self.examined()
        return ExaminedTower(unchecked=f"target {target.name} lists no towers")

    def examined(self) -> ExaminedTower:
        """Whatever the target."""
        if self._examined is None:
            self._examined = self._examine()
        return self._examined


def towers_of(checkpoint: Checkpoint, traced: Traced, options: Options) -> list[DeclaredTower]:
    """Those that the config declares, or that are stored with the language model."""
    return [
        DeclaredTower(each.name, each.members, options, partial(_examine, each, checkpoint, traced, options))
        for each in traced.towers
    ]


def _examine(stored: StoredTower, checkpoint: Checkpoint, traced: Traced, options: Options) -> ExaminedTower:
    if any(each.code in _OF_EVERY_TENSOR for each in traced.findings.refusals):
        return ExaminedTower(unchecked="its tensors cannot be read as they are")
    if stored.declared and not stored.members and not options.config_only:
        found = ExaminedTower(unchecked="it is not stored")
        found.findings.warn("tower.absent", f"the config declares the {stored.name}, and none of its tensors is stored")
        return found
    if checkpoint.mlx:
        return ExaminedTower(unchecked="MLX's layout of it is not known")
    if not stored.module:
        return ExaminedTower(unchecked="it cannot be computed" if stored.declared else "the model's class has none")
    return _trace(stored, checkpoint, options, options.context or traced.limit or 1)


def _trace(stored: StoredTower, checkpoint: Checkpoint, options: Options, context: int) -> ExaminedTower:
    from enginecheck.families.towers.tracing import trace_tower
    from enginecheck.lowering.towers import TowerProgram, find_tower_units
    from enginecheck.program.pictures import Geometry

    findings, part, splice, kind, side = trace_tower(stored, checkpoint, options.config_only, options.waivers.covers)
    faults = [each for each in findings.refusals if each.cause == "checkpoint"]
    if obstacles := [each for each in findings.refusals if each not in faults]:
        return ExaminedTower(Findings(faults)) if options.waivers.split(faults)[0] else _uncomputable(obstacles[0])
    if not part or not splice:
        return ExaminedTower(findings)
    geometry = Geometry.of(part.graph, side)
    processor = "only the config was seen" if options.config_only else _processor(checkpoint, kind, geometry, findings)
    if side:
        patches = part.limit if isinstance(processor, str) else max(part.limit, (processor.tile // geometry.patch) ** 2)
    else:
        fitting = context * geometry.merge**2
        patches = min(
            fitting, _USUAL_PATCHES if isinstance(processor, str) else processor.most_patches(geometry) or fitting
        )
    plan, unlowered = find_tower_units(part.graph, patches)
    if unlowered:
        return _uncomputable(unlowered[0])
    return ExaminedTower(findings, part, TowerProgram(plan, splice, geometry, kind, processor))


def _processor(checkpoint: Checkpoint, kind: str, geometry: "Geometry", findings: Findings) -> "Processor | str":
    from enginecheck.examine.processor import OWN_FILE, is_stated, read_processor

    files = SideFiles(checkpoint.folder)
    if not is_stated(files):
        findings.note("tower.no-processor", why := f"there is no {OWN_FILE} to say how a picture becomes pixels")
        return why
    try:
        return read_processor(files, kind, geometry)
    except ConfigError as error:
        findings.warn("tower.processor", str(error), error.key.partition(":")[0])
        return str(error)


def _uncomputable(obstacle: Refusal) -> ExaminedTower:
    return ExaminedTower(unchecked=f"it cannot be computed: {obstacle.message}")
