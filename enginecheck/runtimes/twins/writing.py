"""Writes a twin, from the source's headers alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from enginecheck.examine.examined import Examined
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.loader.formats.types import FLOATS
from enginecheck.lowering.units.base import name_of
from enginecheck.refusals import Refusal
from enginecheck.runtimes.twins import features, scales
from enginecheck.runtimes.twins.keys import Change
from enginecheck.runtimes.twins.layout import design_twin
from enginecheck.runtimes.twins.refusals import NoTwin
from enginecheck.runtimes.twins.storage import Storage
from enginecheck.runtimes.twins.weights import draw_weights
from enginecheck.writer.writers import write_folder


@dataclass(frozen=True, eq=False)
class Twin:
    """A twin on disk, with the input to run it on."""

    path: Path  # the folder, or the GGUF file in it
    examined: Examined  # at a context of len(ids); it has a plan
    ids: tuple[int, ...]
    prefix: int  # how many ids are prefilled, before the rest are decoded one by one
    changes: Mapping[str, Change]  # by config path
    thresholds: tuple[int, ...] = ()  # the lengths past which it computes in another way; `ids` passes them all
    unreached: tuple[str, ...] = ()  # codes of features that act only past a length that did not shrink
    waived: tuple[Refusal, ...] = ()  # twin.quantisation, if it is in floats for that reason


def write_twin(
    examined: Examined, folder: Path, *, keep: Collection[str] = (), tokenizer: bool = False, seed: int = 0
) -> Twin:
    """Write a twin of a source into `folder`, which must be absent or empty. Raises NoTwin if there is no valid one.

    The config paths in `keep` stay at their real values. A GGUF always has a `tokenizer`.
    """
    plan = examined.plan
    if not plan or examined.unlowered or not examined.traced.vocabulary:
        raise NoTwin("twin.no-program", "a twin needs a language model that enginecheck can compute")
    design = design_twin(examined, plan, keep)
    if examined.checkpoint.container == "gguf" or any(info.format not in FLOATS for info in design.tensors.values()):
        raise NoTwin("twin.quantisation", "a twin is written only in float safetensors")
    shrunk, graph = design.shrunk, design.plan.graph
    ids = shrunk.ids(seed)
    storage = Storage(design.tensors, seed, dict([design.tied_copy] if design.tied_copy else []))
    head = name_of(scales.head_of(graph).inputs[1])
    tied = bool(design.tied_copy) or any(node.op == "embed" and name_of(node.inputs[1]) == head for node in graph)
    draw_weights(graph, ids, storage, scales.stream_scale(graph), seed, tied)
    for name in [name for name in design.tensors if name not in storage.tensors]:
        storage.matrix(name, 0.1)
    if folder.is_dir():
        folder.rmdir()
    write_folder(folder, shrunk.config, storage.tensors, {}, lambda *_: None)
    twin = examine(folder, Options(context=len(ids), ignore=examined.options.ignore))
    assert twin.plan
    unreached = {code for _, code in features.needed(design.plan) - features.needed(twin.plan)}
    passed = sorted(length for length in features.thresholds(twin.plan) if length < len(ids))
    return Twin(folder, twin, ids, shrunk.prefix, shrunk.changes, tuple(passed), tuple(sorted(unreached)))
