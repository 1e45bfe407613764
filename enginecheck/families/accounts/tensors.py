"""The Tensors account: what the program reads is stored in its shape, and what is stored is read.

Faults that follow from one cause are folded into it.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from enginecheck.families.accounts.keys import classifier
from enginecheck.families.builder import Builder
from enginecheck.loader import TensorInfo
from enginecheck.program import Graph
from enginecheck.refusals import Findings, MissingTensor, Program, Refusal, Shape, UnreadTensor

FOLD = 8  # more faults of one pattern than this are one refusal

_INERT = (r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)", r"(.*\.)?(position_ids|causal_mask)")
_GGUF_INERT = (r".*\.(input_scale|k_scale|v_scale)",)
_WRAPPER_PARTS = re.compile(r"(?:(?<=\.)|^)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
_SCORE_HEAD = re.compile(r"(score|classifier|v_head|qa_outputs|cls)\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

Fault = TypeVar("Fault", MissingTensor, UnreadTensor, Shape)


def pattern(name: str) -> str:
    """A name with N for its layer and expert numbers."""
    return _NUMBER.sub("N", name)


def unwrapped(tensors: Mapping[str, TensorInfo], starts: Sequence[str], findings: Findings) -> Mapping[str, TensorInfo]:
    """The tensors without what a training wrapper added to their names. `starts` are how layers' names may start."""
    sample = [name for name, _ in zip(tensors, range(64), strict=False)]
    part = next((found[0] for name in sample if (found := _WRAPPER_PARTS.search(name))), None)
    if part:
        tensors = {_WRAPPER_PARTS.sub("", name): info for name, info in tensors.items()}
    prefix = ""
    if not any(name.startswith(tuple(starts)) for name in tensors):
        places = (name.find(f".{start}0.") for start in starts for name in tensors)
        names = (name for _ in starts for name in tensors)
        prefix = next((name[: at + 1] for at, name in zip(places, names, strict=True) if at > 0), "")
        tensors = {name.removeprefix(prefix): info for name, info in tensors.items()} if prefix else tensors
    if added := " and ".join(repr(each[:80]) for each in (prefix, part) if each):
        why = f"the tensors' names carry {added} from a wrapper, so that transformers finds none of those"
        findings.refuse(Program(why, code="program.wrapper-prefix", key=prefix or part))
    return tensors


def account(m: Builder, graph: Graph, waived: Callable[[Refusal], bool]) -> None:
    """Record every difference between the tensors that `graph` reads and those that are stored."""
    tensors, findings = m.tensors, m.findings
    missing, shapes = [], []
    for name, shape in ({**m.inert, **graph.weights} if m.inert else graph.weights).items():
        info = tensors.get(name)
        if info is None:
            missing.append(MissingTensor(name))
        # A format that starts with "?" belongs to a scheme that is refused as a whole.
        elif info.shape != shape and not info.format.startswith("?"):
            shapes.append(Shape(name, tuple(map(int, shape)), info.shape))
    rest = tensors.keys() - graph.weights.keys() - m.inert.keys()
    unread = [UnreadTensor(name) for name in _needed(m, [name for name in tensors if name in rest])] if rest else []

    flat = [each for each in shapes if len(each.expected) > 1 and (len(each.found) < 2 or 0 in each.found)]
    if (
        any("_flat_param" in each.tensor for each in unread)
        or 0 in [n for each in flat[1:] for n in each.found]
        or len(flat) > FOLD // 2
    ):
        why = "the weights were not gathered: they are flat or empty, as FSDP and ZeRO-3 leave them"
        findings.refuse(Program(why, code="program.not-gathered", key=(flat or unread)[0].tensor))
        return
    if scores := [each.tensor for each in unread if m.vocabulary and _SCORE_HEAD.match(each.tensor)]:
        findings.refuse(classifier(f"it has {scores[0][:80]}", scores[0]))
        unread = [each for each in unread if each.tensor not in scores]
        missing = [each for each in missing if not each.tensor.startswith(m.family.heads)]
    findings.refusals += [each for each in unread if waived(each)]
    unread = [each for each in unread if not waived(each)]
    if missing or unread:
        missing, unread = _fold_depth(m, missing, unread)
    findings.refusals += _fold(missing, lambda each: pattern(each.tensor))
    findings.refusals += _fold(shapes, _difference)
    findings.refusals += _fold(unread, lambda each: pattern(each.tensor))


def _needed(m: Builder, names: list[str]) -> list[str]:
    """The names that are neither inert nor of a part that is left out. Those are noted."""
    inert = re.compile("|".join(_GGUF_INERT if m.gguf else (*_INERT, *m.family.inert_tensors)))
    if buffers := [name for name in names if inert.fullmatch(name)]:
        m.findings.note("tensor.inert", f"{_count(buffers)} that the logits do not depend on: {buffers[0][:120]}")
        names = [name for name in names if not inert.fullmatch(name)]
    parts: dict[str, list[str]] = {}
    for start, what in m.left_out.items():
        matches = re.compile(start).match
        parts.setdefault(what, []).extend(filter(matches, names))
        names = [name for name in names if not matches(name)]
    for what, members in parts.items():
        if members:
            m.findings.note("tensor.left-out", f"left out: {what}, {_count(members)}", members[0])
    return names


def _count(names: Sequence[str]) -> str:
    return "1 tensor" if len(names) == 1 else f"{len(names):,} tensors"


def _fold_depth(
    m: Builder, missing: list[MissingTensor], unread: list[UnreadTensor]
) -> tuple[list[MissingTensor], list[UnreadTensor]]:
    """Whole layers that are declared and not stored, or stored and not declared, are one fault."""
    numbered = re.compile(rf"{re.escape(m.layer_prefix)}(\d{{1,6}})\.")

    def layer(name: str) -> int:
        found = numbered.match(name)
        return int(found[1]) if found else -1

    stored = {layer(name) for name in m.tensors} - {-1}
    key = m.config.path("num_hidden_layers")
    absent = [each for each in missing if layer(each.tensor) >= 0 and layer(each.tensor) not in stored]
    beyond = [each for each in unread if layer(each.tensor) >= m.depth]
    detail = f"{m.depth} layers are declared and {len(stored)} found"
    if absent:
        m.findings.refuse(replace(absent[0], code="tensor.missing-layers", key=key, detail=detail))
        missing = [each for each in missing if layer(each.tensor) < 0 or layer(each.tensor) in stored]
    if len(beyond) > 2:
        m.findings.refuse(replace(beyond[0], code="tensor.extra-layers", key=key, detail=detail))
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
        folded += group if len(group) <= FOLD else [replace(group[0], detail=f"and {len(group) - 1:,} more like it")]
    return folded
