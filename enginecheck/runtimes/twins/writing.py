"""Writes a twin, from the source's headers alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from enginecheck.examine.examined import Examined
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.loader.formats.types import GGML_BLOCKS
from enginecheck.lowering.units.base import name_of
from enginecheck.refusals import Refusal
from enginecheck.runtimes.twins import extras, features, scales
from enginecheck.runtimes.twins.design import Design, design_twin
from enginecheck.runtimes.twins.keys import Change
from enginecheck.runtimes.twins.originals import Original, read_original
from enginecheck.runtimes.twins.refusals import QUANTISATION, NoTwin
from enginecheck.runtimes.twins.schemes import is_symmetric
from enginecheck.runtimes.twins.storage import Storage
from enginecheck.runtimes.twins.tokenizer import gguf_tokenizer, tokenizer_files
from enginecheck.runtimes.twins.weights import draw_weights
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import Tensor
from enginecheck.writer.writers import SCHEME_FILES, write_folder, write_gguf

GGUF_NAME = "twin.gguf"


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
    source = read_original(examined)
    if folder.is_dir() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    try:
        return _write(source.with_quantisation(), folder, keep, tokenizer, seed)
    except NoTwin as error:
        if error.refusal.code != QUANTISATION or QUANTISATION not in examined.waivers.patterns:
            raise
        return replace(_write(source.without_quantisation(), folder, keep, tokenizer, seed), waived=(error.refusal,))


def _write(source: Original, folder: Path, keep: Collection[str], tokenizer: bool, seed: int) -> Twin:
    design = design_twin(source, keep)
    shrunk, ids = design.shrunk, design.shrunk.ids(seed)
    tensors = _tensors(source, design, ids, seed)
    folder.mkdir(parents=True, exist_ok=True)
    if source.gguf:
        write_gguf(path := folder / GGUF_NAME, _gguf_draft(source, design, tensors), lambda *_: None)
    else:
        files = tokenizer_files(shrunk.vocabulary) if tokenizer else {}
        if any(info.parts for info in design.tensors.values()):
            files |= {name: data for name in SCHEME_FILES if (data := source.examined.checkpoint.folder.read(name))}
        write_folder(path := folder, shrunk.config, tensors, files, lambda *_: None)
    twin = examine(path, Options(context=len(ids), ignore=source.examined.options.ignore))
    assert twin.plan
    unreached = {code for _, code in features.needed(design.plan) - features.needed(twin.plan)}
    lengths = features.thresholds(design.plan)
    if any(len(ids) <= length < shrunk.context for length in features.rope_thresholds(design.plan, "longrope")):
        unreached.add("rope.longrope")  # it has a feature below its threshold too, so the plans do not differ
    passed = sorted(length for length in lengths if length < len(ids))
    return Twin(path, twin, ids, shrunk.prefix, shrunk.changes, tuple(passed), tuple(sorted(unreached)))


def _tensors(source: Original, design: Design, ids: tuple[int, ...], seed: int) -> dict[str, Tensor]:
    graph, infos = design.plan.graph, design.tensors | extras.extra_tensors(source, design)
    storage = Storage(infos, seed, dict([design.tied_copy] if design.tied_copy else []), is_symmetric(source.config))
    extras.copy_frequencies(source, infos, storage)
    head = name_of(scales.head_of(graph).inputs[1])
    tied = bool(design.tied_copy) or any(node.op == "embed" and name_of(node.inputs[1]) == head for node in graph)
    # With a small stream, the float16 scales of ggml's blocks would round to 0.
    blocks = source.gguf and any(info.format in GGML_BLOCKS for info in infos.values())
    draw_weights(graph, ids, storage, 1.0 if blocks else scales.stream_scale(graph), seed, tied)
    extras.fill_unread(infos, storage)
    return storage.tensors


def _gguf_draft(source: Original, design: Design, tensors: Mapping[str, Tensor]) -> Draft:
    """The source's keys in their types, with the twin's tokenizer. llama.cpp expects some tokens by a model's name."""
    own = gguf_tokenizer(design.shrunk.vocabulary) | {"general.name": ("twin", "str")}
    config = {key: value for key, value in design.shrunk.config.items() if not key.startswith("tokenizer.")}
    config |= {key: value for key, (value, _) in own.items()}
    types = {**source.examined.checkpoint.types, **{key: kind for key, (_, kind) in own.items()}}
    return Draft(source.examined, config, dict.fromkeys(design.shrunk.changes, "u32") | types, tensors)
