"""A tiny checkpoint with random weights, made from a config alone, and its logits under that config or another."""

import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.needs import UNKNOWN_KEY
from enginecheck.examine.options import Options
from enginecheck.families import choosing
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.registry import gguf_family
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.loader.formats.layout import microscaled
from enginecheck.loader.sources.folders import LocalFolder
from enginecheck.lowering.units.base import name_of
from enginecheck.program import Graph, ShapeError
from enginecheck.program.interpreter import steps
from enginecheck.program.reference import OPS
from enginecheck.refusals import Findings
from enginecheck.runtimes.measured.effects import graph_with, variants_of, with_config
from enginecheck.runtimes.measured.settings import OTHER_HEAD, Values
from enginecheck.runtimes.probing.agreement import Logits, ProbeInput
from enginecheck.runtimes.probing.interpreted import cached_rope
from enginecheck.runtimes.twins import scales
from enginecheck.runtimes.twins.schemes import usual_parts
from enginecheck.runtimes.twins.storage import Storage
from enginecheck.runtimes.twins.tokenizer import gguf_tokenizer
from enginecheck.runtimes.twins.weights import draw_weights
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import computed
from enginecheck.writer.writers import write_folder, write_gguf

LAYOUT = "(layout)"
"""A block of the config that is never written, and says how the tensors are stored.

`body` and `head` are their prefixes, `stacked` puts experts in one tensor, `tied head` stores a copy of the
embedding (or a "different" one), `buffers` has names to add to each layer, and `format` is the matrices'.
A GGUF has each optional tensor's name here.
"""

TOKENS, VOCABULARY = 40, 256
_DECODED = 3
_FIRST_ID = 128  # converters give Gemma special tokens up to 107
_MOST_PARAMETERS, _MOST_TENSORS = 14_000_000, 1000
_OPTIONS = Options(context=TOKENS)


class InvalidConfig(ValueError):
    """enginecheck itself would refuse the checkpoint, or it is not tiny."""


def is_tiny(shapes: Mapping[str, Iterable[Any]]) -> bool:
    """A default size may make a model too large to be worth a run."""
    return len(shapes) <= _MOST_TENSORS and sum(map(math.prod, shapes.values())) <= _MOST_PARAMETERS


def implied_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of the tensors that the config implies, under the names that the checkpoint has where there is a choice."""
    config = checkpoint.config or {}
    try:
        if architecture := config.get("general.architecture"):
            family = gguf_family(architecture)
            reader: Config = GgufConfig(config, checkpoint.types, architecture, family)
        else:
            family, reader, _ = choosing.choose(config["model_type"], config, Findings())
        m = Builder(family, reader, checkpoint.tensors, TOKENS, VOCABULARY if architecture else None)
        weights = Graph(family.forward(m)).weights
    except (ConfigError, ShapeError) as error:
        raise InvalidConfig(str(error)) from None
    return {name: tuple(map(int, shape)) for name, shape in {**m.inert, **weights}.items()}


class Tiny:
    """`plan` is a config with a LAYOUT, and may declare MXFP4. Weights are drawn when they are first needed."""

    task = ""  # of an encoder

    def __init__(self, plan: Values) -> None:
        self.layout: Values = plan.get(LAYOUT, {})
        self.config = {key: value for key, value in plan.items() if key != LAYOUT}
        self.gguf = "general.architecture" in self.config
        self._shapes = self._stored_shapes()
        if not is_tiny({name: shape for name, shape in self._shapes.items() if "embed_tokens" not in name}):
            raise InvalidConfig("it is not tiny")
        self.examined = examine_checkpoint(self._checkpoint(self._shapes), _OPTIONS)
        refusals = [each for each in self.examined.findings.refusals if each.code != UNKNOWN_KEY]
        if refusals or not self.examined.plan:
            raise InvalidConfig(refusals[0].message)
        if self.layout.get("tied head") == "different" and self.examined.traced.tied_copy:
            self.examined.findings.note(OTHER_HEAD, "the stored head differs from the embedding")
        self.plan, self._seed = self.examined.plan, zlib.crc32(repr(sorted(self._shapes.items())).encode())
        self._logits: dict[ProbeInput, Logits] = {}

    @cached_property
    def ids(self) -> tuple[int, ...]:
        """The input."""
        return tuple(np.random.default_rng(self._seed).integers(_FIRST_ID, VOCABULARY, TOKENS).tolist())

    @cached_property
    def variants(self) -> set[str]:
        """The feature codes that it needs."""
        return variants_of(self.plan)

    @property
    def is_slow(self) -> bool:
        """Whether it has many layers or a real vocabulary."""
        return (self.examined.traced.layers or 0) > 16 or self._has_real_vocabulary

    @property
    def _has_real_vocabulary(self) -> bool:
        return (self.examined.traced.vocabulary or 0) > VOCABULARY

    def _checkpoint(self, shapes: Mapping[str, tuple[int, ...]]) -> Checkpoint:
        format = self.layout.get("format", "BF16")
        infos = {
            name: TensorInfo(name, format if len(shape) > 1 else "F32", shape, 0, 0, 0)
            for name, shape in shapes.items()
        }
        for name in [name for name in infos if name.endswith("_proj") and "quantization_config" in self.config]:
            infos[name] = infos[name]._replace(format="MXFP4", parts=usual_parts(name, microscaled("mxfp4"), "BF16"))
        empty = Checkpoint("tiny", "gguf" if self.gguf else "safetensors", {}, infos, (), LocalFolder(os.devnull))
        return with_config(empty, self.config)

    def _traced(self, present: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """The shapes that the family asks for, if it finds the `present` names."""
        checkpoint = self._checkpoint(dict.fromkeys(present, (VOCABULARY, 1)))
        return implied_shapes(checkpoint)

    def _stored_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.gguf:
            depth = self.config[f"{self.config['general.architecture']}.block_count"]
            return self._traced(name.replace("*", str(layer)) for name in self.layout for layer in range(depth))
        shapes, layout = self._traced(()), self.layout
        if any(name.endswith("experts.down_proj") for name in shapes):  # an absent bank has MXFP4's shape in gpt-oss
            shapes = self._traced(shapes)
        if not layout.keys() - {"format"}:
            return shapes
        family = choosing.choose(self.config["model_type"], self.config, Findings()).family
        first, head = f"{family.heads[0]}.weight", f"{layout.get('head', family.heads[0])}.weight"
        body = layout.get("body", family.bodies[0])
        names = [head if name == first else body + name.removeprefix(family.bodies[0]) for name in shapes]
        if layout.get("stacked"):
            names = [re.sub(r"\.experts\.\d+\..*", ".experts.down_proj", name) for name in names]
        shapes = self._traced([*names, *[head] * bool(layout.get("tied head"))])
        layers = {found[0] for name in shapes if (found := re.match(r".*?\.\d+\.", name))}
        return shapes | {layer + name: (16,) for layer in sorted(layers) for name in layout.get("buffers", ())}

    @cached_property
    def _storage(self) -> Storage:
        graph, infos, copy = self.plan.graph, self.examined.checkpoint.tensors, self.examined.traced.tied_copy
        copy = None if self.layout.get("tied head") == "different" else copy
        storage = Storage(infos, self._seed, dict([copy] if copy else []), symmetric=True)
        head = name_of(scales.head_of(graph).inputs[1])
        tied = bool(copy) or any(node.op == "embed" and name_of(node.inputs[1]) == head for node in graph)
        # A stream near the norms' epsilon shows which epsilon an engine has. Blocks' float16 scales need a larger one.
        eps = max((node.attrs["eps"] for node in graph if node.op in scales.NORMS), default=0) or 1e-6
        stream = 1.5 * math.sqrt(eps) if "format" not in self.layout else 1.0
        draw_weights(graph, self.ids, storage, stream, self._seed, tied)
        for name, info in infos.items():
            if name not in storage:
                storage.put(name, np.ones(info.shape, np.float32))
        return storage

    @cached_property
    def _values(self) -> dict[str, Any]:
        return {name: self._storage.read(name) for name in self._shapes}

    def write(self, path: Path) -> Path:
        """Matrices fit bfloat16, so that no engine rounds them. They are stored as the layout says, or in float32."""
        tensors = dict(self._storage.tensors)
        for name, tensor in tensors.items():
            if "format" not in self.layout and tensor.format == "BF16":
                tensors[name] = computed(tensor.shape, "F32", tensor.values)
        if not self.gguf:
            write_folder(path, self.config, tensors, {}, lambda *_: None)
            return path
        own = gguf_tokenizer(VOCABULARY)
        config = self.config | {key: value for key, (value, _) in own.items()}
        types = {**self.examined.checkpoint.types, **{key: kind for key, (_, kind) in own.items()}}
        write_gguf(path := path.with_suffix(".gguf"), Draft(self.examined, config, types, tensors), lambda *_: None)
        return path

    def feeds(self) -> list[ProbeInput]:
        """All the ids; and their start alone, where LongRoPE has other factors for short inputs."""
        if self._has_real_vocabulary:
            return [ProbeInput(self.ids[:3], 2)]
        ropes = {node.attrs["rope"] for node in self.plan.graph if node.op == "rope"}
        short = {rope.original for rope in ropes if rope.scaling == "longrope" and rope.original < TOKENS}
        return [ProbeInput(self.ids[:length], length - _DECODED) for length in (TOKENS, *short)]

    def as_logits(self, output: Logits) -> Logits | None:
        """An engine's output as `logits` has it. None if it has another shape."""
        return output if output.shape[1] == self.examined.traced.vocabulary else None

    def fits(self, graph: Graph) -> bool:
        """Whether these weights are enough for another program."""
        return graph.weights.items() <= self._shapes.items()

    def logits(self, graph: Graph, feed: ProbeInput) -> Logits:
        """The reference interpreter's."""
        if graph is not self.plan.graph:
            return self._interpreted(graph, feed)
        if feed not in self._logits:
            self._logits[feed] = self._interpreted(graph, feed)
        return self._logits[feed]

    def graph_under(self, config: Values) -> Graph | None:
        """The program of the same tensors under another config."""
        return self.plan.graph if config == self.config else graph_with(self.examined, config)

    def _interpreted(self, graph: Graph, feed: ProbeInput) -> Logits:
        ops = dict(OPS)
        ops["rope"] = partial(cached_rope, prefix=feed.prefix, swapped=False)
        values = {**self._values, "ids": np.array(feed.ids)}
        with np.errstate(all="ignore"):
            return next(value for node, value in steps(graph, values, ops=ops) if node is graph.output)

    def under(self, config: Values) -> Examined:
        """The same tensors under another config."""
        if config == self.config:
            return self.examined
        return examine_checkpoint(with_config(self.examined.checkpoint, config), replace(_OPTIONS, config_only=True))
