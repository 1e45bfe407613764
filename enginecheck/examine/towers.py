"""A language model's towers. A target that lists `vision-tower` judges one; on any other it is named as not checked."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from enginecheck.examine.options import Options
from enginecheck.families.config import ConfigError
from enginecheck.families.parts import Part, StoredTower
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import SideFiles
from enginecheck.lowering import Target
from enginecheck.refusals import Findings, Refusal

if TYPE_CHECKING:
    from enginecheck.lowering.towers import TowerProgram
    from enginecheck.program.pictures import Geometry, Processor

LISTED = "vision-tower.unit"
# Faults of the whole checkpoint, which the tower's account would only repeat.
_OF_EVERY_TENSOR = ("program.adapter", "program.not-gathered", "program.mlx-export", "program.wrapper-prefix")
_USUAL_PATCHES = 64 * 64  # in a picture, for a tower that takes any size and has no processor to limit it


@dataclass(eq=False)
class ExaminedTower:
    """With neither a `program` nor a refusal, `unchecked` says why."""

    findings: Findings = field(default_factory=Findings)
    part: Part | None = None
    program: "TowerProgram | None" = None
    unchecked: str = ""


class Tower:
    """It is traced when `examined` is first asked for, since most targets never ask."""

    def __init__(
        self,
        stored: StoredTower,
        checkpoint: Checkpoint,
        options: Options,
        context: int,
        refusals: Iterable[Refusal] = (),
    ) -> None:
        self.name, self.members = stored.name, stored.members
        self._stored, self._checkpoint, self._options, self._context = stored, checkpoint, options, context
        self._misread = any(each.code in _OF_EVERY_TENSOR for each in refusals)
        self._examined: ExaminedTower | None = None

    def on(self, target: Target) -> ExaminedTower:
        """As a target judges it."""
        if LISTED in target.features or self._options.text_only:
            return self.examined()
        return ExaminedTower(unchecked=f"target {target.name} lists no towers")

    def examined(self) -> ExaminedTower:
        """Whatever the target."""
        if self._examined is None:
            self._examined = self._examine()
        return self._examined

    def _examine(self) -> ExaminedTower:
        stored, found = self._stored, ExaminedTower()
        if self._options.text_only:
            found.unchecked = "--text-only"
        elif self._misread:
            found.unchecked = "its tensors cannot be read as they are"
        elif stored.declared and not stored.members and not self._options.config_only:
            found.unchecked = "it is not stored"
            found.findings.warn("tower.absent", f"the config declares a {self.name}, and none of its tensors is stored")
        elif not stored.declared and not stored.module:
            found.unchecked = "the model's class has none"
        elif not stored.module:
            found.unchecked = "enginecheck cannot compute it"
        else:
            return self._traced()
        return found

    def _traced(self) -> ExaminedTower:
        from enginecheck.families.towers.tracing import trace_tower
        from enginecheck.lowering.towers import TowerProgram, find_tower_units
        from enginecheck.program.pictures import Geometry

        options = self._options
        findings, part, splice, kind, side = trace_tower(
            self._stored, self._checkpoint, options.config_only, options.waivers.covers
        )
        faults = [each for each in findings.refusals if each.cause == "checkpoint"]
        if obstacles := [each for each in findings.refusals if each not in faults]:
            damaged = options.waivers.split(faults)[0]
            return ExaminedTower(Findings(faults)) if damaged else _uncomputable(obstacles[0])
        if not part or not splice:
            return ExaminedTower(findings)
        geometry = Geometry.of(part.graph, side)
        processor = self._processor(kind, geometry, findings)
        if side:
            tile = 0 if isinstance(processor, str) else processor.tile // geometry.patch
            patches = max(part.limit, tile**2)
        else:
            fitting = self._context * geometry.merge**2
            patches = min(
                _USUAL_PATCHES if isinstance(processor, str) else processor.most_patches(geometry) or fitting, fitting
            )
        plan, unlowered = find_tower_units(part.graph, patches)
        if unlowered:
            return _uncomputable(unlowered[0])
        return ExaminedTower(findings, part, TowerProgram(plan, splice, geometry, kind, processor))

    def _processor(self, kind: str, geometry: "Geometry", findings: Findings) -> "Processor | str":
        from enginecheck.examine.processor import OWN_FILE, is_stated, read_processor

        files = SideFiles(self._checkpoint.folder)
        if self._options.config_only:
            return "only the config was seen"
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
