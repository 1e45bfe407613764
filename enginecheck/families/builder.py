"""What a family's `forward` works with: the config, the tensors by their roles, and the current layer."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from enginecheck.families import spelling
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.conventions import Conventions
from enginecheck.loader import TensorInfo
from enginecheck.loader.pipeline import Pipeline
from enginecheck.program import TracedTensor, Tracer
from enginecheck.refusals import Findings
from enginecheck.refusals.features import in_layer

MOST_LAYERS = 2048
MOST_TENSORS = 2_000_000
UNLIMITED = 1 << 20  # the context of a family that states none


class Projection(NamedTuple):
    """A matrix with its bias and stored scale. Call it on an input."""

    weight: TracedTensor
    bias: TracedTensor | None = None
    scale: TracedTensor | None = None

    def __call__(self, x: TracedTensor) -> TracedTensor:
        return x.linear(*self)

    def rows(self, start: int, length: int, groups: int = 1) -> "Projection":
        """Some of the outputs: with `groups`, the same ones of each of that many equal runs."""
        part = (0, start, length, groups)
        return Projection(self.weight.narrow(*part), self.bias and self.bias.narrow(*part), self.scale)

    def split(self, *lengths: int, groups: int = 1) -> "list[Projection]":
        """The parts of a fused projection. With `groups`, each run holds `lengths` of all parts in turn."""
        return [self.rows(sum(lengths[:index]), length, groups) for index, length in enumerate(lengths)]

    def regroup(self, groups: int, rows: int, columns: int) -> "Projection":
        """The outputs reordered, as by TracedTensor.regroup."""
        order = (0, groups, rows, columns)
        return Projection(self.weight.regroup(*order), self.bias and self.bias.regroup(*order), self.scale)


class Builder:
    """Traces one checkpoint. Inside `layers()`, a role such as "mlp.up_proj" means that of the current layer.

    A weight is traced with the shape that the config implies, stored or not. The Tensors account compares afterwards.
    """

    def __init__(
        self,
        family: Conventions,
        config: Config,
        tensors: Mapping[str, TensorInfo],
        context: int | None = None,
        vocabulary: int | None = None,
    ) -> None:
        self.family = family
        self.task = family.task
        self.config = config
        self.gguf = family.gguf if isinstance(config, GgufConfig) else None
        self.tensors = tensors
        self.findings = Findings()
        self.tracer = Tracer()
        self.ids = self.tracer.input("ids", ("tokens",))
        self.hidden = config.size("hidden_size")
        self.vocabulary = vocabulary or (config.size("vocab_size") if config.knows("vocab_size") else 0)
        self.depth = config.size("num_hidden_layers")
        if self.depth > MOST_LAYERS:
            raise config.invalid("num_hidden_layers", f"at most {MOST_LAYERS}")
        self.limit = config.size("max_position_embeddings") if config.knows("max_position_embeddings") else UNLIMITED
        self.memo: dict[Any, Any] = {}  # for what blocks work out once and use in every layer
        self.blocks: list[Config] = []  # nested blocks of the config, in which an unread key is a warning
        self.inert: dict[str, tuple[int, ...]] = {}  # stored tensors that this program does not need, with their shapes
        self.buffers: set[str] = set()  # other stored tensors that nothing computes with
        self.indexers: list[int] = []  # the key size of each sparse indexer, even if this context leaves it idle
        self.left_out = dict(family.left_out)
        self.tied_copy: tuple[str, str] | None = None  # a stored head and the embedding that the config ties it to
        self.pipeline: Pipeline | None = None  # of a sentence-transformers folder
        self.mlx = False  # the tensors are in the layout that mlx-lm saves
        self.causal = True  # a family with a key of its own for the mask may turn it off
        self.stored_layer: str | None = None  # what stands for the layer's number in names, where layers share weights
        self.most_layers = MOST_LAYERS  # lowered to trace only the first few layers
        self._context = context
        self._traced = 0
        self._names = {**spelling.NAMES, **self.gguf.names} if self.gguf else {**family.names, **family.renamed}
        self._spelled: dict[str, str] = {}
        self._optional = {*spelling.OPTIONAL_BIASES, *self.gguf.optional_biases} if self.gguf else set()
        self._optional.difference_update(self.gguf.unbiased if self.gguf else ())
        self.body = "" if self.gguf else self._find_body()
        self.layer_prefix = f"{self.body}{self.spell('layers')}."
        for key in self.gguf.counts if self.gguf else ():
            config.count(key, 0)
        if self.gguf and (drafts := config.count("num_nextn_predict_layers")):
            if drafts >= self.depth:
                raise config.invalid("num_nextn_predict_layers", "less than the number of blocks")
            self.depth -= drafts
            last = f"{self.layer_prefix}{self.depth + drafts - 1}."
            if not self.gguf.draft_blocks and any(name.startswith(last) for name in tensors):
                key = config.path("num_nextn_predict_layers")
                why = f"{key} is {drafts}, but this architecture has no draft blocks: llama.cpp does not load the file"
                raise ConfigError(key, why)
            self.leave_draft_layers(drafts)

    def respell(self, family: Conventions) -> None:
        """Go by another set of names for the same safetensors model. Call it before any tensor is traced."""
        self.family, self._names, self._spelled = family, dict(family.names), {}
        self.body = self._find_body()
        self.layer_prefix = f"{self.body}{self.spell('layers')}."

    def _find_body(self) -> str:
        starts = [f"{body}{self.spell('layers')}." for body in self.family.bodies]
        found = next((name for name in self.tensors if name.startswith(tuple(starts))), starts[0])
        return next(body for body, start in zip(self.family.bodies, starts, strict=True) if found.startswith(start))

    @property
    def context(self) -> int:
        """The most tokens that the engine will be given."""
        return self._context or self.limit

    @property
    def layer(self) -> int:
        """The number of the current layer."""
        return self.tracer.layer or 0

    def layers(self) -> Iterator[int]:
        """Make each layer the current one in turn."""
        for layer in (*range(min(self.depth, self.most_layers)), None):
            self.tracer.layer = layer
            if isinstance(self.config, GgufConfig):
                self.config.layer = layer
            if layer is not None:
                yield layer

    def spell(self, role: str) -> str:
        """A role in this checkpoint's spelling. The longest start of it that the tables have is replaced."""
        if role not in self._spelled:
            start = role
            while start and start not in self._names:
                start = start.rpartition(".")[0]
            self._spelled[role] = self._names[start] + role[len(start) :] if start else role
        return self._spelled[role]

    def name(self, role: str) -> str:
        """A tensor's whole name. A leading "/" puts a role outside the layers, and "//" outside the body."""
        if role.startswith("//"):
            return self._legacy(role[2:])
        inside = self.tracer.layer is not None and not role.startswith("/")
        start = f"{self.layer_prefix}{self.stored_layer or self.tracer.layer}." if inside else self.body
        role = role.removeprefix("/")
        name = self._stored(start + self.spell(role))
        if name in self.tensors or self.gguf or not role.startswith(tuple(self.family.renamed)):
            return name
        return own if (own := self._stored(start + role)) in self.tensors else name

    def _stored(self, name: str) -> str:
        """transformers finds each tensor by itself, so that one may be under another prefix than the rest."""
        if name in self.tensors or self.gguf or self.task.input == "images":
            return name
        others = (self._legacy(body + name[len(self.body) :]) for body in self.family.bodies)
        return next((each for each in others if each in self.tensors), name)

    def _legacy(self, name: str) -> str:
        """transformers also loads a LayerNorm under the names that it had in TensorFlow."""
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        return old if name not in self.tensors and old in self.tensors else name

    def has(self, role: str) -> bool:
        """Whether a tensor is stored. When only the config is judged, none is."""
        return self.name(role) in self.tensors

    def weight(self, role: str, *shape: int) -> TracedTensor:
        """A stored tensor."""
        return self.tracer.weight(self.name(role), shape)

    def optional(self, role: str, *shape: int) -> TracedTensor | None:
        """A tensor that counts if it is stored."""
        return self.weight(role, *shape) if self.has(role) else None

    def stack(self, module: str, count: int, role: str, *shape: int) -> TracedTensor:
        """The tensors `<module>.<i>.<role>` as one bank. `role` is spelled as `<module>.<role>` is."""
        self._traced += count
        if self._traced > MOST_TENSORS:
            raise ConfigError(self.config.path("num_experts"), f"the config implies over {MOST_TENSORS:,} tensors")
        # transformers merges experts in the order of their whole names, so that a bank must be under one prefix.
        start = f"{self.layer_prefix}{self.layer}.{self.spell(module)}"
        end = self.spell(f"{module}.{role}")[len(self.spell(module)) :]
        start = self._stored(f"{start}.0{end}").removesuffix(f".0{end}")
        return self.tracer.stack([f"{start}.{index}{end}" for index in range(count)], shape)

    def projection(self, role: str, outputs: int, inputs: int | None = None, bias: bool = False) -> Projection:
        """A linear module. In GGUF, `bias` does not count where llama.cpp goes by what is stored."""
        inputs = inputs or self.hidden
        if self.family.transposed and not self.gguf and self.tracer.layer is not None:
            weight = self.weight(f"{role}.weight", inputs, outputs).t()
        else:
            weight = self.weight(f"{role}.weight", outputs, inputs)
        biased = self.has(f"{role}.bias") if role in self._optional else bias
        scaled = self.gguf and self.spell(role) in spelling.SCALED and not role.startswith(self.gguf.unscaled)
        scale = self.optional(f"{role}.scale", 1) if scaled else None
        return Projection(weight, self.weight(f"{role}.bias", outputs) if biased else None, scale)

    def linear(self, x: TracedTensor, role: str, outputs: int, bias: bool = False) -> TracedTensor:
        """`x` through a linear module."""
        return self.projection(role, outputs, x.size(), bias)(x)

    def refuse(self, code: str, what: str, key: str, **placeholders: object) -> None:
        """Record a need that no op can express. Tracing goes on, so that the other reasons are found too."""
        self.findings.refuse(
            in_layer(code, self.tracer.layer, what, self.config.path(key)).with_placeholders(**placeholders)
        )

    def leave_draft_layers(self, count: int) -> None:
        """Leave out the multi-token prediction layers that follow the last real one."""
        for layer in range(self.depth, min(self.depth + count, MOST_LAYERS)):
            start = f"{self.layer_prefix}{layer}."
            # Without its own projection, a further layer is one that the config forgot.
            if self.gguf or f"{start}eh_proj.weight" in self.tensors:
                self.left_out[re.escape(start)] = "the draft (MTP) head"
