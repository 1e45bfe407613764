"""`--deep`: read every weight and the tokenizer."""

from contextlib import closing
from dataclasses import replace

from enginecheck.checks.values import WeightScan
from enginecheck.examine import tying
from enginecheck.examine.examined import Examined
from enginecheck.examine.towers import ExaminedTower
from enginecheck.families import Traced
from enginecheck.loader.vocabulary import SideFiles, declared_stops
from enginecheck.loader.weights import Weights


def check_deep(examined: Examined) -> None:
    """Add to the findings what only the values and the parsed tokenizer show."""
    progress = examined.options.progress
    checkpoint, traced, findings = examined.checkpoint, examined.traced, examined.findings
    with closing(Weights(checkpoint, progress)) as weights:
        scan = WeightScan(weights, traced, findings)
        scan.values(progress)
        if traced.tied_copy and scan.differ(*traced.tied_copy):
            tying.warn(checkpoint, traced.tied_copy[0], findings)
        codec = examined.check_tokenizer() if traced.takes_text else None
        if examined.plan and traced.generates:
            scan.routers(examined.plan)
            stops = codec.stop_ids if codec else declared_stops(checkpoint, SideFiles(checkpoint.folder))
            scan.stop_rows(examined.plan, stops)
            scan.norm_gains(examined.plan)
    if embedder := examined.embedder:  # its modules have weights of their own
        own = {name: info for name, info in embedder.traced.tensors.items() if name not in traced.tensors}
        with closing(Weights(embedder.checkpoint, progress)) as weights:
            WeightScan(weights, replace(embedder.traced, tensors=own), findings).values(progress)
    for tower in examined.towers:
        _scan_tower(examined, tower.examined())


def _scan_tower(examined: Examined, tower: ExaminedTower) -> None:
    """Its findings count only on the targets that judge it."""
    stored = [(each, each.tensors) for each in tower.projectors]
    if tower.part:
        tensors = examined.traced.tensors
        stored.append(
            (examined.checkpoint, {name: tensors[name] for name in tower.part.graph.weights if name in tensors})
        )
    for checkpoint, own in stored:
        with closing(Weights(checkpoint, examined.options.progress)) as weights:
            WeightScan(weights, Traced(tensors=own), tower.findings).values(examined.options.progress)
