"""Guesses at what an engine does with a config: one key dropped, or given a value that engines have built in."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from enginecheck.families.accounts.keys import INERT
from enginecheck.writer.drafts import REMOVE

KeyPath = tuple[str, ...]
Values = Mapping[str, Any]

ENDLESS = 1 << 30  # a window or a cap that never acts, in a family that must have one

LENGTH = re.compile(
    r"window(_size)?$|attention_chunk|positions?(_embeddings)?$|floor_scale|context_length|n_ctx|seq_len"
)
THETA = re.compile(r"theta|freq_base|base_freq|emb_base")
EPSILON = re.compile(r"eps(ilon)?$")
CAP = re.compile(r"cap(ping)?$|clip_|clamp|_limit$")
ACTIVATION = re.compile(r"(^|_)act(ivation)?(_f\w+)?$")
ROPE_TYPE = re.compile(r"rope.*type$")

_BUILT_IN: Sequence[tuple[re.Pattern[str], Sequence[Any]]] = (
    (THETA, (1e4, 1e6, 5e5, 1e5, 1.5e5, 5e4, 5e6, 1e7)),
    (ROPE_TYPE, ("default", "none", "linear")),
    (re.compile(r"window(_size)?$|attention_chunk"), (ENDLESS,)),
    (ACTIVATION, ("silu", "gelu_pytorch_tanh", "gelu", "relu", "relu2", "gelu_python")),  # Gemma's "gelu" is tanh
    (CAP, (float(ENDLESS), 30.0, 50.0, 7.0)),
    (EPSILON, (1e-6, 1e-5, 1e-12)),
    (re.compile(r"rotary_(factor|pct)"), (1.0, 0.5, 0.25)),
    (re.compile(r"scoring"), ("softmax", "sigmoid")),
    (re.compile(r"topk_method"), ("greedy", "group_limited_greedy")),
    (re.compile(r"beta_fast"), (32.0,)),
    (re.compile(r"scal(e|ing)|multiplier|factor$|beta|alpha"), (1.0, 0.0)),
    (re.compile(r"pattern|interval|_layers$|group"), (1, 0, 2, 4, 6)),
)
_UNRELATED = ("general.", "tokenizer.", "quantize.", "split.")


class Edit(NamedTuple):
    """A key gets `value` in the twin, and `real` in the source. `like` names the key that both are taken from.

    Of the other kinds, "tensors" zeroes those whose names end in the path, "pairs" swaps the order of rope's pairs,
    and "rounding" rounds the embedding's scale to bfloat16.
    """

    path: KeyPath
    value: Any = REMOVE
    real: Any = REMOVE
    like: str = ""
    kind: Literal["key", "tensors", "pairs", "rounding"] = "key"

    @property
    def key(self) -> str:
        """The path as messages show it."""
        return ".".join(self.path)


def setting(path: KeyPath, value: Any) -> Edit:
    """The same value in the twin and in the source."""
    return Edit(path, value, value)


def leaves(config: Values, start: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that may change the language model, with its path."""
    for key, value in config.items():
        if INERT.fullmatch(key) or key.startswith(_UNRELATED):
            continue
        if isinstance(value, Mapping):
            yield from leaves(value, (*start, key))
        else:
            yield (*start, key), list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def value_at(config: Any, path: KeyPath) -> Any:
    """REMOVE if it is absent."""
    for key in path:
        config = config.get(key, REMOVE) if isinstance(config, Mapping) else REMOVE
    return config


def applied(config: Values, edits: Iterable[Edit], real: bool = False) -> Values:
    """The twin's config with `edits`, or the source's."""

    def put(table: Any, path: KeyPath, value: Any) -> Values:
        table = table if isinstance(table, Mapping) else {}
        inner = put(table.get(path[0]), path[1:], value) if path[1:] else value
        return {key: each for key, each in {**table, path[0]: inner}.items() if each is not REMOVE}

    for edit in edits:
        value = edit.real if real else edit.value
        if edit.kind == "key" and not (value is REMOVE and value_at(config, edit.path) is REMOVE):
            config = put(config, edit.path, value)
    return config


def in_words(value: Any) -> str:
    """A config's value, short enough for a message."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "none" if value == ENDLESS else f"{value:.7g}" if abs(value) < 1e6 else f"{value:.0f}"
    text = json.dumps(value, default=list)
    return text if len(text) <= 60 else f"{text[:57]}..."


def alternatives(path: KeyPath, twin: Values, real: Values, default: Any = REMOVE) -> Iterator[Edit]:
    """What an engine that does not read a key may have in its place. Those that state a value come first."""
    name, value = ".".join(path), value_at(twin, path)

    def like(*other: str) -> Iterator[Edit]:
        if other != path and value_at(twin, other) is not REMOVE:
            yield Edit(path, value_at(twin, other), value_at(real, other), ".".join(other))

    if isinstance(value, bool) or (value in (None, REMOVE) and isinstance(default, bool | None)):
        yield from (setting(path, each) for each in (False, True) if isinstance(value, bool) or not is_number(name))
    if not isinstance(value, bool | list):
        for depth in range(len(path) - 1):
            yield from like(*path[:depth], path[-1])
        if CAP.search(name) and default not in (REMOVE, None):  # first: a clamp that never acts looks like none
            yield setting(path, default)
        built_in = next((values for pattern, values in _BUILT_IN if pattern.search(name)), ())
        yield from (setting(path, each) for each in built_in)
    if path[-1] in (twins := {"short_factor": "long_factor", "long_factor": "short_factor"}):
        yield from like(*path[:-1], twins[path[-1]])
    if path[-1] == "original_max_position_embeddings":
        for depth in range(len(path)):
            yield from like(*path[:depth], "max_position_embeddings")
    if path[-1] == "query_pre_attn_scalar":
        yield from like(*path[:-1], "head_dim")
    if path[-1] == "attention_multiplier" and type(size := _head_size(value_at(twin, path[:-1]))) is int:
        yield setting(path, size**-0.5)
    if default is not REMOVE:
        yield setting(path, default)
    if value_at(real, path) is not REMOVE:
        yield setting(path, value_at(real, path))
    yield Edit(path)
    if isinstance(value, list) and len(kinds := dict.fromkeys(map(json.dumps, value))) <= 3:
        for kind in map(json.loads, (*kinds, *(['"sliding_attention"'] if "full_attention" in value else ()))):
            yield setting(path, [kind] * len(value))


def is_number(name: str) -> bool:
    """Whether a key's name shows that it is no switch."""
    return any(pattern.search(name) for pattern in (LENGTH, THETA, EPSILON, CAP, ACTIVATION))


def _head_size(section: Values) -> Any:
    return section.get("head_dim") or section.get("hidden_size", 1) // section.get("num_attention_heads", 1) or None


def likelihood(path: KeyPath) -> int:
    """A key's place in the order of experiments."""
    return next((at for at, (pattern, _) in enumerate(_BUILT_IN) if pattern.search(".".join(path))), len(_BUILT_IN))


def older_reading(config: Values) -> list[Edit]:
    """What a reader of transformers 4's spelling misses: all of `rope_parameters`."""
    edits = []
    for path, value in leaves(config):
        if "rope_parameters" in path and path[-1] in ("rope_theta", "partial_rotary_factor"):
            edits.append(Edit(path))
        elif "rope_parameters" in path and path[-1] in ("rope_type", "type") and value != "default":
            edits.append(setting(path, "default"))
    return edits
