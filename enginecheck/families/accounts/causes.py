"""Faults of tensors that have one known cause, such as the tool that wrote them. Only a refused file imports this."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from enginecheck.families.builder import Builder
from enginecheck.program import Graph
from enginecheck.refusals import MissingTensor, Program, Shape, UnreadTensor
from enginecheck.refusals.words import listed

_EXPERT = re.compile(r"(?<=\.)(experts|switch_mlp)\..*")
# What in the experts' names shows the tool that wrote them.
_WRITERS = {"switch_mlp.": "MLX", "_projs.N": "Unsloth", "experts.N.gate_proj": "llm-compressor"}


def _kinds(names: Iterable[str]) -> set[str]:
    """The experts' names from the bank on, with N for their numbers."""
    return {re.sub(r"\.\d+(?=\.)", ".N", found[0]) for name in names if (found := _EXPERT.search(name))}


def fold_experts(
    m: Builder, graph: Graph, missing: list[MissingTensor], unread: list[UnreadTensor]
) -> tuple[list[MissingTensor], list[UnreadTensor]]:
    """Experts that are stored under other names than the class loads are one fault."""
    wanted, stored = (_kinds(each.tensor for each in faults) for faults in (missing, unread))
    if m.gguf or not wanted or not stored or wanted & (stored | _kinds(graph.weights.keys() & m.tensors.keys())):
        return missing, unread
    found, expected = listed(sorted(stored), 3), listed(sorted(wanted), 3)
    writer = next((f", as {tool} saves them" for sign, tool in _WRITERS.items() if any(sign in k for k in stored)), "")
    why = f"the experts are stored as {found}{writer}; transformers loads only {expected}, and leaves them random"
    first = next(each.tensor for each in unread if _EXPERT.search(each.tensor))
    m.findings.refuse(Program(why, code="program.expert-names", key=first))
    return (
        [each for each in missing if not _EXPERT.search(each.tensor)],
        [each for each in unread if not _EXPERT.search(each.tensor)],
    )


def why_untied(m: Builder, fault: MissingTensor, config: Mapping[str, Any]) -> MissingTensor:
    """A missing head, with its cause if a multimodal config ties it at the level that its class does not read."""
    key, inner = "tie_word_embeddings", config.get("text_config")
    if fault.tensor != f"{m.family.heads[0]}.weight" or not m.config.prefix or not isinstance(inner, Mapping):
        return fault
    if not (config.get(key) or inner.get(key)):
        return fault
    outside, inside = "at the top level", "in text_config"
    given, read = (outside, inside) if config.get(key) else (inside, outside)
    detail = f"{key} is true only {given}, and the model's class reads it {read}"
    return replace(fault, detail=detail, advice=f'In config.json, set `"{key}": true` {read}.')


def name_mlx(m: Builder, shapes: list[Shape]) -> None:
    """MLX stores a convolution with its last two axes swapped. It may change values too, which no header shows."""
    for each in shapes:
        if not m.gguf and "conv" in each.tensor and len(each.expected) == 3:
            channels, inputs, taps = each.expected
            if each.found == (channels, taps, inputs):
                why = "an MLX export: its convolutions' axes are in MLX's order, which transformers does not load"
                m.findings.refusals.insert(0, Program(why, code="program.mlx-export", key=each.tensor))
                return
