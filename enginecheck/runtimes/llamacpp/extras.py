"""The keys and tensors of a GGUF that llama.cpp loads, and that are no part of the program that a family traces."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from enginecheck.families.spelling import SCALED
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.refusals import Findings, Format, Shape
from enginecheck.runtimes.llamacpp.loading import loading
from enginecheck.runtimes.llamacpp.pinned import known

RANK = 4  # the `pooling_type` of a reranker
LABELS = "classifier.output_labels"

# Keys that change neither a shape nor what is required: the type of each, and its values where not all of them load.
KEYS: dict[str, tuple[str, Collection[object] | None]] = {
    "pooling_type": ("u32", range(RANK + 1)),
    "classifier.activation": ("str", ("gelu", "silu", "tanh")),
    "rope.scaling.type": ("str", ("none", "linear", "yarn", "longrope")),
    **dict.fromkeys((LABELS, "decision.labels"), ("array[str]", None)),
    **dict.fromkeys(("classifier.pooling_type", "rope.scaling.original_context_length"), ("u32", None)),
    **dict.fromkeys(("attention.causal", "classifier_free_guidance", "rope.scaling.finetuned"), ("bool", None)),
    **dict.fromkeys(("rope.freq_base", "rope.freq_base_swa", "rope.scale_linear"), ("f32", None)),
    **dict.fromkeys(("rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.alpha"), ("f32", None)),
    **dict.fromkeys(("attention.layer_norm_epsilon", "expert_weights_scale"), ("f32", None)),
    "expert_weights_norm": ("bool", None),
}
# Keys that it reads for every architecture, and uses only in some.
_WINDOW_SIZES = ("rope.dimension_count_swa", "attention.key_length_swa", "attention.value_length_swa")
_UNUSED_SIZES = ("features_length", "posnet.", "convnext.")
_RERANKERS = ("qwen3", "qwen3vl")  # they may have a cls.output that only pooling to rank applies
_SCALE = re.compile(r"(?:blk\.\d+\.)?(\w+)\.scale")
_BANK = re.compile(r"ffn_(gate|up|down|gate_up)_exps")


class Extras:
    """Tells which keys and tensors llama.cpp loads. `matrices` are the formats that it multiplies by."""

    def __init__(self, checkpoint: Checkpoint, architecture: str, matrices: Collection[str]) -> None:
        self._checkpoint, self._architecture, self._matrices = checkpoint, architecture, matrices
        self._width = self._value("embedding_length", "u32") or 0
        self._labels = len(self._value(LABELS, "array[str]") or ()) or 1
        self._ranks = self._value("pooling_type", "u32") == RANK

    def _value(self, name: str, kind: str) -> Any:
        key = f"{self._architecture}.{name}"
        return (self._checkpoint.config or {})[key] if self._checkpoint.types.get(key) == kind else None

    def loads_key(self, key: str) -> bool:
        """Whether llama.cpp still loads the file with this key, which its family does not read."""
        name = key.removeprefix(f"{self._architecture}.")
        if not is_read(name, self._architecture):
            return True
        if name in KEYS:
            kind, values = KEYS[name]
            return (value := self._value(name, kind)) is not None and (values is None or value in values)
        if name == "embedding_length_out":
            sized = any(self._ranks or self._architecture not in _RERANKERS or "dense" in each for each in self.head())
            return (size := self._value(name, "u32")) is not None and (sized or size in (0, self._width))
        if name == "rope.section_order":
            return bool(self._value(name, "str") == "tyxz")
        if name == "rope.dimension_sections":
            sections: Sequence[int] = self._value(name, "array[i32]") or ()
            return len(sections) == 4 and min(sections) >= 0
        windowless = "attention.sliding_window" not in known(f"keys-{self._architecture}")
        ignored = name in loading(self._architecture).ignored or (windowless and name in _WINDOW_SIZES)
        return ignored and self._value(name, "u32") is not None

    def head(self) -> dict[str, tuple[int, ...]]:
        """The stored tensors that turn the last layer's output into scores or an embedding, with the shapes needed."""
        tensors = self._checkpoint.tensors
        shapes: dict[str, tuple[int, ...]] = {}
        if self._architecture in _RERANKERS:
            shapes["cls.output.weight"] = (self._labels, self._width)
        # A reranker applies cls.output after pooling, and that does not fit together with a projection.
        if (stem := loading(self._architecture).projection) and not (self._ranks and "cls.output.weight" in tensors):
            size = self._value("embedding_length_out", "u32") or self._width
            if f"{stem}.weight" in tensors and not (self._ranks and size and self._labels > size):
                shapes |= {f"{stem}.weight": (size, self._width), f"{stem}.bias": (size,)}
        return {name: shape for name, shape in shapes.items() if name in tensors}

    def _fits(self, info: TensorInfo, shape: tuple[int, ...]) -> bool:
        return info.format == "F32" and same_shape(info.shape, shape)

    def scales(self, read: Collection[str]) -> Iterator[tuple[str, bool]]:
        """The scales of matrices that are `read` without them, and whether llama.cpp applies each."""
        tensors = self._checkpoint.tensors
        for name, info in tensors.items():
            found, matrix = _SCALE.fullmatch(name), f"{name[:-5]}weight"
            if found and name not in read and matrix in read and matrix in tensors:
                if _BANK.fullmatch(found[1]):
                    if self._fits(info, tensors[matrix].shape[:1]):
                        yield name, True
                elif (found[1] in SCALED or name == "output.scale") and self._fits(info, (1,)):
                    yield name, name != "output.scale"

    def judge_head(self, found: Findings) -> None:
        """Check the head's tensors, and say what it computes in llama.cpp."""
        for name, shape in (head := self.head()).items():
            info = self._checkpoint.tensors[name]
            if not same_shape(info.shape, shape):
                found.refuse(Shape(name, shape, info.shape))
            elif info.format not in (self._matrices if len(shape) > 1 else ("F32",)):
                found.refuse(Format(name, info.format))
        if head:
            what, name = "scores" if self._ranks else "embeddings", next(iter(head))
            found.note("llamacpp.loads", f"llama.cpp loads a head for {what}: {', '.join(head)}", name)
        elif self._ranks and "cls.output.weight" not in self._checkpoint.tensors:
            why = "the file is a reranker (pooling_type 4) without a head, so llama.cpp's scores are raw hidden states"
            found.warn("llamacpp.no-head", why, f"{self._architecture}.pooling_type")


def same_shape(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """ggml does not tell [n] from [1, n]."""
    return (1, 1, 1, 1, *one)[-4:] == (1, 1, 1, 1, *other)[-4:]


def is_read(name: str, architecture: str) -> bool:
    """Whether llama.cpp looks at a key under this architecture's name."""
    return (name in known("keys") and not name.startswith(_UNUSED_SIZES)) or name in known(f"keys-{architecture}")
