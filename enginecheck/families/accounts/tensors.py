"""The Tensors account: what the program reads is stored in its shape, and what is stored is read.

Faults that follow from one cause are folded into it.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from enginecheck.families.accounts import derived
from enginecheck.families.builder import Builder
from enginecheck.families.classes import classifier, is_classifier
from enginecheck.loader import Checkpoint
from enginecheck.loader.formats.types import DECODABLE, FLOATS, REFUSED
from enginecheck.program import Graph
from enginecheck.program.task import GENERATE
from enginecheck.refusals import Format, MissingTensor, Program, Refusal, Shape, UnreadTensor
from enginecheck.refusals.words import and_more, counted

FOLD = 8  # more faults of one pattern than this are one refusal

_INERT = (r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)", r"(.*\.)?(position_ids|causal_mask)")
_ROUNDING_SCALE = re.compile(r"(.*)\.input_scale|blk\.(\d{1,6})\.attn_([kv])\.\3_scale")
_PACKED_TOWER = ("v.", "a.", "mm.")
_LONGEST_BIAS = 1 << 22  # bytes
_SCORE_HEAD = re.compile(r"(language_model\.)?(score|classifier|v_head|qa_outputs|cls)\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

Fault = TypeVar("Fault", MissingTensor, UnreadTensor, Shape)


def pattern(name: str) -> str:
    """A name with N for its layer and expert numbers."""
    return _NUMBER.sub("N", name)


def account(
    m: Builder, graph: Graph, waived: Callable[[Refusal], bool], checkpoint: Checkpoint, parts: Iterable[Graph] = ()
) -> None:
    """Record every difference between the tensors that `graph` and other `parts` read and those that are stored."""
    read = {name: shape for part in parts for name, shape in part.weights.items()} | graph.weights
    tensors, findings = m.tensors, m.findings
    missing, shapes = [], []
    for name, shape in ({**m.inert, **read} if m.inert else read).items():
        info = tensors.get(name)
        if info is None:
            missing.append(MissingTensor(name))
        # A format that starts with "?" belongs to a scheme that is refused as a whole.
        elif info.shape != shape and not info.format.startswith("?"):
            shapes.append(Shape(name, tuple(map(int, shape)), info.shape))
    for name in m.inert:  # the reference loads these, so they must hold weights
        if (info := tensors.get(name)) and info.format not in DECODABLE and not info.format.startswith(REFUSED):
            findings.refuse(Format(name, info.format))
    rest = tensors.keys() - read.keys() - m.inert.keys()
    names = _needed(m, graph, [name for name in tensors if name in rest]) if rest else []
    unread = derived.unread(m, _without_zero_biases(m, names, checkpoint), checkpoint)

    flat = [each for each in shapes if len(each.expected) > 1 and (len(each.found) < 2 or 0 in each.found)]
    if (
        any("_flat_param" in each.tensor for each in unread)
        or 0 in [n for each in flat[1:] for n in each.found]
        or len(flat) > FOLD // 2
    ):
        why = "the weights were not gathered: they are flat or empty, as FSDP and ZeRO-3 leave them"
        findings.refuse(Program(why, code="program.not-gathered", key=(flat or unread)[0].tensor))
        return
    if len(unread) > FOLD and len(missing) >= 0.9 * len(read):
        detail = (
            f"so are {len(missing) - 1:,} more: the stored names follow another scheme, as in {unread[0].tensor[:80]}"
        )
        findings.refuse(replace(missing[0], detail=detail))
        return
    if scores := _score_head(m, missing, unread, waived, checkpoint):
        findings.refuse(classifier(f"it has {scores[0][:80]}", scores[0]))
        unread = [each for each in unread if each.tensor not in scores]
        missing = [each for each in missing if not each.tensor.startswith(m.family.heads)]
    findings.refusals += [each for each in unread if waived(each)]
    unread = [each for each in unread if not waived(each)]
    if m.gguf and (tower := [each for each in unread if each.tensor.startswith(_PACKED_TOWER)])[FOLD:]:
        detail = (
            f"a tower of {counted(len(tower))} is packed into the file, as Ollama does and llama.cpp does not allow"
        )
        starts = [start for start in _PACKED_TOWER if any(each.tensor.startswith(start) for each in tower)]
        findings.refuse(replace(tower[0], detail=detail).with_placeholders(TENSOR=tuple(f"{s}*" for s in starts)))
        unread = [each for each in unread if not each.tensor.startswith(_PACKED_TOWER)]
    if missing or unread or shapes:
        from enginecheck.families.accounts import causes

        missing, unread = causes.fold_experts(m, graph, *_fold_depth(m, missing, unread))
        missing = [causes.why_untied(m, each, checkpoint.config or {}) for each in missing]
        causes.name_mlx(m, shapes)
    findings.refusals += _fold(missing, lambda each: pattern(each.tensor))
    findings.refusals += _fold(shapes, _difference)
    findings.refusals += _fold(unread, lambda each: pattern(each.tensor))


def _score_head(
    m: Builder,
    missing: list[MissingTensor],
    unread: list[UnreadTensor],
    waived: Callable[[Refusal], bool],
    checkpoint: Checkpoint,
) -> list[str]:
    """The tensors that make this a classifier. Beside a whole language model, a spare head is only unread."""
    scores = [each for each in unread if m.task == GENERATE and _SCORE_HEAD.match(each.tensor)]
    headless = any(each.tensor.startswith(m.family.heads) for each in missing)
    if m.gguf or headless or not scores or is_classifier(checkpoint.config or {}):
        return [each.tensor for each in scores]
    if any(f"{head}.weight" in m.tensors for head in m.family.heads):
        return []
    # A tied model with `score` and no stored head is just what a classifier's class saves.
    return [each.tensor for each in scores if "score." in each.tensor and not waived(each)]


def _is_rounding_scale(m: Builder, graph: Graph, name: str) -> bool:
    """Whether a GGUF's tensor only says how to round the input of a matrix, or the cache. llama.cpp loads no other."""
    found = _ROUNDING_SCALE.fullmatch(name)
    if not found or m.tensors[name].format != "F32":
        return False
    if found[1] is None:
        return int(found[2]) < m.depth and m.tensors[name].shape == (1,)
    matrix = graph.weights.get(f"{found[1]}.weight", ())
    return len(matrix) > 1 and found[1] != "token_embd" and m.tensors[name].shape == (matrix[:-2] or (1,))


def _without_zero_biases(m: Builder, names: list[str], checkpoint: Checkpoint) -> list[str]:
    """Early AutoGPTQ saved a bias of zeros for each module that has none. Only their bytes can show that."""
    modules = ((name, m.tensors.get(f"{name[:-5]}.weight")) for name in names if name.endswith(".bias"))
    biases = [name for name, weight in modules if weight and weight.format == "GPTQ"]

    def is_zero(name: str) -> bool:
        info = m.tensors[name]
        if info.format not in FLOATS or info.nbytes > _LONGEST_BIAS:
            return False
        return not checkpoint.folder.read_range(checkpoint.files[info.file], info.offset, info.nbytes).strip(b"\0")

    if not biases or not all(checkpoint.folder.each(is_zero, biases)):
        return names
    m.findings.note("tensor.inert", f"{counted(len(biases))} of zeros, as early AutoGPTQ saved: {biases[0][:120]}")
    m.buffers.update(biases)
    return [name for name in names if name not in m.buffers]


def _needed(m: Builder, graph: Graph, names: list[str]) -> list[str]:
    """The names that are neither inert nor of a part that is left out. Those are noted."""
    buffer = re.compile("|".join((*_INERT, *m.family.inert_tensors))).fullmatch
    if buffers := [name for name in names if (_is_rounding_scale(m, graph, name) if m.gguf else buffer(name))]:
        m.findings.note("tensor.inert", f"{counted(len(buffers))} that the logits do not depend on: {buffers[0][:120]}")
        m.buffers.update(buffers)
        names = [name for name in names if name not in m.buffers]
    parts: dict[str, list[str]] = {}
    for start, what in m.left_out.items():
        matches = re.compile(start).match
        parts.setdefault(what, []).extend(filter(matches, names))
        names = [name for name in names if not matches(name)]
    for what, members in parts.items():
        if members:
            m.findings.note("tensor.left-out", f"left out: {what}, {counted(len(members))}", members[0])
    return names


def _layer_number(m: Builder) -> Callable[[str], int]:
    """Gives the layer that a name is in, or -1."""
    numbered = re.compile(rf"{re.escape(m.layer_prefix)}(\d{{1,6}})\.")
    return lambda name: int(found[1]) if (found := numbered.match(name)) else -1


def other_depth(m: Builder) -> str:
    """The numbers of layers in words, if more are declared than stored."""
    stored = len(set(map(_layer_number(m), m.tensors)) - {-1})
    return f"{m.depth} layers are declared and {stored} found" if 0 < stored < m.depth else ""


def _fold_depth(
    m: Builder, missing: list[MissingTensor], unread: list[UnreadTensor]
) -> tuple[list[MissingTensor], list[UnreadTensor]]:
    """Whole layers that are declared and not stored, or stored and not declared, are one fault."""
    layer = _layer_number(m)
    stored = {layer(name) for name in m.tensors} - {-1}
    key = m.config.path("num_hidden_layers")
    absent = [each for each in missing if layer(each.tensor) >= 0 and layer(each.tensor) not in stored]
    beyond = [each for each in unread if layer(each.tensor) >= m.depth]
    detail = f"{m.depth} layers are declared and {len(stored)} found"
    if absent:
        m.findings.refuse(
            replace(absent[0], code="tensor.missing-layers", key=key, detail=detail).with_placeholders(N=len(stored))
        )
        missing = [each for each in missing if layer(each.tensor) < 0 or layer(each.tensor) in stored]
    if len(beyond) > 2:
        patterns = tuple(f"{m.layer_prefix}{number}.*" for number in sorted({layer(each.tensor) for each in beyond}))
        extra = replace(beyond[0], code="tensor.extra-layers", key=key, detail=detail)
        m.findings.refuse(extra.with_placeholders(TENSOR=patterns, N=len(stored)))
        unread = [each for each in unread if layer(each.tensor) < m.depth]
    return missing, unread


def _difference(fault: Shape) -> object:
    """Tensors that differ from the config in the same figures have one cause."""
    if len(fault.expected) != len(fault.found):
        return pattern(fault.tensor)
    return frozenset((want, have) for want, have in zip(fault.expected, fault.found, strict=True) if want != have)


def _fold(faults: Iterable[Fault], cause: Callable[[Fault], object]) -> list[Fault]:
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        groups.setdefault(cause(fault), []).append(fault)
    folded: list[Fault] = []
    for group in groups.values():
        if len(group) > FOLD:
            first = replace(group[0], detail=and_more("", len(group) - 1, "like it"))
            group = [first.with_placeholders(TENSOR=_NUMBER.sub("*", first.tensor))]
        folded += group
    return folded
