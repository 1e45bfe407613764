"""A checkpoint that is yet to be written. It is judged like any other, before a single weight is made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.schemes import declared_blocks
from enginecheck.refusals import Findings
from enginecheck.writer.records import Rewrite
from enginecheck.writer.tensors import Floats, Tensor

REMOVE: Any = object()
"""Stands for the value of a key that is to be taken out."""


@dataclass(frozen=True)
class Draft:
    """`config` is config.json or GGUF's metadata, with its `types`. `context` is None once the config records it."""

    source: Examined
    config: Mapping[str, Any]
    types: Mapping[str, str]
    tensors: Mapping[str, Tensor]
    context: int | None = None
    rewrites: tuple[Rewrite, ...] = ()

    def __getitem__(self, name: str) -> Floats:
        """A tensor's values, as the interpreter asks for them."""
        return self.tensors[name].array()

    @property
    def gguf(self) -> bool:
        """Whether the container is GGUF."""
        return self.source.checkpoint.container == "gguf"

    @property
    def nbytes(self) -> int:
        """The size of the tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def prefix(self) -> str:
        """What the paths of the language model's keys start with."""
        if self.gguf:
            return f"{self.config.get('general.architecture')}."
        return "text_config." if isinstance(self.config.get("text_config"), Mapping) else ""

    @property
    def settings(self) -> Mapping[str, Any]:
        """The language model's keys, without the prefix."""
        if self.gguf:
            return {key[len(self.prefix) :]: value for key, value in self.config.items() if key.startswith(self.prefix)}
        return self.config["text_config"] if self.prefix else self.config

    @cached_property
    def examined(self) -> Examined:
        """The draft as a check would find it."""
        return self.examine()

    def examine(self, names: Iterable[str] | None = None) -> Examined:
        """With `names`, only the config is judged, as if those were the tensors."""
        infos = {
            name: TensorInfo(name, each.format, each.shape, 0, 0, each.nbytes, each.origin and each.origin.parts)
            for name, each in self.tensors.items()
        }
        if names is not None:
            infos = {name: infos.get(name) or TensorInfo(name, "F32", (), 0, 0, 4) for name in names}
        source = self.source
        checkpoint = replace(
            source.checkpoint, config=self.config, types=self.types, tensors=infos, findings=Findings(), stored=None
        )
        checkpoint.mlx = checkpoint.mlx and bool(declared_blocks(self.config))  # floats are read as transformers does
        checkpoint.files = [] if self.gguf else ["model.safetensors"]
        options = replace(source.options, context=self.context, config_only=names is not None)
        return replace(examine_checkpoint(checkpoint, options, source.source), unchecked=source.unchecked)

    def edited(self, changes: Mapping[str, Any]) -> Self:
        """With some of the language model's keys set or removed."""
        if self.gguf:
            return self.with_keys({self.prefix + key: value for key, value in changes.items()})
        return self.with_keys({"text_config": _updated(self.settings, changes)} if self.prefix else changes)

    def with_keys(self, changes: Mapping[str, Any]) -> Self:
        """With some top-level keys set or removed. A new GGUF key gets the type that llama.cpp expects."""
        types = {key: _GGUF_TYPES[type(value)] for key, value in changes.items() if type(value) in _GGUF_TYPES}
        return replace(self, config=_updated(self.config, changes), types={**types, **self.types} if self.gguf else {})

    def untied(self) -> Self:
        """With a config.json that asks for a head of its own."""
        return self.with_keys({"tie_word_embeddings": False}).edited({"tie_word_embeddings": False})

    def with_tensors(self, changes: Mapping[str, Tensor]) -> Self:
        """With some tensors replaced or added."""
        return replace(self, tensors={**self.tensors, **changes})

    def noting(self, code: str, message: str, exact: bool = True) -> Self:
        """With one more rewrite on record."""
        return replace(self, rewrites=(*self.rewrites, Rewrite(code, message, exact)))


_GGUF_TYPES: dict[type, str] = {bool: "bool", int: "u32", float: "f32", str: "str"}


def _updated(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in {**values, **changes}.items() if value is not REMOVE}
