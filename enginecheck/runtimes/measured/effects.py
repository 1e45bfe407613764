"""Whether a key has an effect on a model: trace it again with another value, and compare the programs."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families import trace_checkpoint
from enginecheck.loader import Checkpoint
from enginecheck.lowering import Plan
from enginecheck.lowering.admission import needs
from enginecheck.program import Graph
from enginecheck.program.canonical import canonical
from enginecheck.refusals import Findings
from enginecheck.runtimes.measured.settings import ABSENT, KeyPath, Values, text_config, value_at, with_value

SHORT = 16  # tokens: a window that even a short input passes

WINDOW = r"(^|\.)(sliding_window|window_size|attention_chunk_size|floor_scale)$"
# Values that make a key act, for one that is null or absent.
_BY_NAME: Sequence[tuple[str, tuple[Any, ...]]] = (
    (WINDOW, (SHORT,)),
    (r"cap(ping)?$|clip_|clamp|_limit$", (1.5,)),
    (r"head_dim$|(key|value)_length(_swa)?$|dimension_count(_swa)?$", (64, 16)),
    (r"_heads$|head_count_kv$|group(_used_count|_count)?$", (1, 2)),
    (r"theta|freq_base", (700.0,)),
    (r"rotary_(factor|pct)$", (0.75,)),
    (r"(^|_)act(ivation)?(_f\w+)?$", ("silu", "gelu", "gelu_pytorch_tanh", "relu")),
    (r"scal(e|ing)|multiplier|factor$", (0.6,)),
    (r"_(size|rank|dim|inner|length)$", (96,)),
)
_CHOICES = {
    "classifier_pooling": ("cls", "mean"),
    "norm_rel_ebd": ("layer_norm", "none"),
    "pos_att_type": ("c2p", "p2c"),
}


def other_values(key: str, value: Any) -> list[Any]:
    """Values near `value` that would make another model, if the key has any effect."""
    if key in _CHOICES:
        return [each for each in _CHOICES[key] if each != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float) and value and "eps" in key:
        return [value * 4]
    if isinstance(value, int | float) and value:
        return [value * 2, value // 2, value + 1, value - 1] if isinstance(value, int) else [value / 2, value * 2]
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = list(value)
        if all(type(each) is float for each in value) and value:
            return [[each * 2 for each in value]]
        return [each for each in (value[::-1], value[1:] + value[:1], value[:1] * len(value), [], [0]) if each != value]
    named = next((values for pattern, values in _BY_NAME if re.search(pattern, key)), ())
    return [each for each in named or ((1,) if value == 0 else (True, 1)) if each != value]


def value_in_effect(checkpoint: Checkpoint, config: Values, path: KeyPath) -> Any:
    """The config's value, or else the reference's default."""
    if (value := value_at(config, path)) is not ABSENT:
        return value
    if checkpoint.container == "gguf":
        return 10000.0 if path[-1].endswith("freq_base") else None
    start, _, reader, _ = text_config(config)
    return {"rope_theta": 10000.0, **reader.defaults}.get(path[-1]) if path[:-1] == start else None


def with_config(checkpoint: Checkpoint, config: Values) -> Checkpoint:
    """The checkpoint under another config. A GGUF's new keys get the type of their values."""
    kinds = {bool: "bool", int: "u32", float: "f32", str: "str"}
    types = checkpoint.types
    if checkpoint.container == "gguf":
        old = checkpoint.config or {}
        new = {key: value for key, value in config.items() if type(value) is not type(old.get(key))}
        types = {**types, **{key: kinds.get(type(value), "array[i32]") for key, value in new.items()}}
    return replace(checkpoint, config=config, types=types, findings=Findings())


def graph_with(examined: Examined, config: Values) -> Graph | None:
    """The program under another config, in canonical form for the examined context."""
    context = examined.plan.context if examined.plan else None
    graph = trace_checkpoint(with_config(examined.checkpoint, config), context, config_only=True).graph
    return graph and canonical(graph, context)


def variants_of(plan: Plan) -> set[str]:
    """The feature codes that a plan needs."""
    return {need.code for step in plan.steps for need in needs(step.unit)}


def program_of(graph: Graph | None) -> Hashable:
    """Equal for two graphs that compute the same."""
    numbers = {node: number for number, node in enumerate(graph or ())}
    return tuple((node.op, node.shape, *node.attrs.values(), *map(numbers.get, node.inputs)) for node in graph or ())


def has_effect(examined: Examined, config: Values, path: KeyPath, shortest: bool = True) -> bool:
    """True unless every other value that gives a program gives this one.

    With `shortest`, a window is also tried at a length that any context passes, as an engine's own might be.
    """
    values = other_values(path[-1], value_in_effect(examined.checkpoint, config, path))
    values = values[:2] + [1] * (shortest and bool(re.search(WINDOW, path[-1])))
    graphs = (graph_with(examined, with_value(config, path, each)) for each in values)
    own, others = _program_with(examined, config), map(program_of, filter(None, graphs))
    return next(others, None) != own or any(each != own for each in others)


def is_default(examined: Examined, config: Values, path: KeyPath) -> bool:
    """Whether the model is the same without this key."""
    return _program_with(examined, with_value(config, path, ABSENT)) == _program_with(examined, config)


def _program_with(examined: Examined, config: Values) -> Hashable:
    same = examined.plan and config == examined.checkpoint.config
    return program_of(examined.plan.graph if examined.plan and same else graph_with(examined, config))
