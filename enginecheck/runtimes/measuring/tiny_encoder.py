"""A tiny text encoder with one task's head. Its output stands in the place of logits."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from enginecheck.families import trace_checkpoint
from enginecheck.families.registry import text_family
from enginecheck.loader import Checkpoint
from enginecheck.loader.pipeline import MODULES, Module, Pipeline
from enginecheck.lowering.units.base import name_of
from enginecheck.program import Graph
from enginecheck.program import TracedTensor as Node
from enginecheck.program.interpreter import interpret
from enginecheck.program.reference import OPS
from enginecheck.program.task import ANSWER, CLASSIFY, EMBED, FILL, TYPES
from enginecheck.runtimes.measured.effects import with_config
from enginecheck.runtimes.measured.encoders import PACKAGE, POOLING
from enginecheck.runtimes.measured.settings import Values
from enginecheck.runtimes.measuring.tiny import LAYOUT, TOKENS, InvalidConfig, Tiny
from enginecheck.runtimes.probing.agreement import Logits, ProbeInput
from enginecheck.runtimes.twins.storage import Storage

_SECOND_TEXT = 15  # where it starts in a pair
_SHARPNESS = 1.4  # of a matrix's output, so that attention is sharp and an activation is bent


def tiny_of(plan: Values) -> Tiny:
    """Raises InvalidConfig."""
    return (TinyEncoder if "task" in plan.get(LAYOUT, ()) else Tiny)(plan)


class TinyEncoder(Tiny):
    """Its LAYOUT has the `task`, the `body` and a `tied head`, and may have more.

    `modules` are the types in modules.json and `pooling` that module's settings. `unused` has the shapes of tensors
    that the task does not read, `masks` adds those of the head for masks, and `legacy` gives norms TensorFlow's names.
    """

    def __init__(self, plan: Values) -> None:
        super().__init__(plan)
        self.task = self.layout["task"]
        if not (found := self.examined.traced.task) or found.name != self.task:
            raise InvalidConfig("it is for another task")

    @cached_property
    def _pipeline(self) -> Pipeline | None:
        modules = []
        for place, name in enumerate(self.layout.get("modules", ())):
            kind = name.rpartition(".")[2]
            path = f"{place}_{kind}" if place else ""
            settings = self.layout[POOLING] if kind == "Pooling" else {}
            modules.append(Module(PACKAGE + name, path, f"{path}/config.json", settings))
        return Pipeline(tuple(modules), {}, {}) if modules else None

    def _checkpoint(self, shapes: Mapping[str, tuple[int, ...]]) -> Checkpoint:
        return replace(super()._checkpoint(shapes), pipeline=self._pipeline)

    def _read(self, checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
        if not (traced := trace_checkpoint(checkpoint, TOKENS, config_only=True)).graph:
            raise InvalidConfig(traced.findings.refusals[0].message)
        return {name: tuple(map(int, shape)) for name, shape in traced.weights.items()}

    def _masks(self, changes: Iterable[Values]) -> dict[str, tuple[int, ...]]:
        """What the class for masks reads, under any of these changes."""
        plain = replace(self._checkpoint({}), pipeline=None)
        configs = ({**self.config, "architectures": ["ForMaskedLM"], **each} for each in changes)
        return {name: shape for each in configs for name, shape in self._read(with_config(plain, each)).items()}

    def _stored_shapes(self) -> dict[str, tuple[int, ...]]:
        layout, family = self.layout, text_family(self.config["model_type"])
        usual = family.bodies[0]
        shapes, tied = self._read(self._checkpoint({})), self.config.get("tie_word_embeddings", True)
        if layout.get("masks") or (layout["task"] == FILL.name and (layout.get("tied head") or not tied)):
            shapes |= self._masks({"tie_word_embeddings": each} for each in (True, False))  # with both of its biases
        shapes |= {name: tuple(shape) for name, shape in layout.get("unused", {}).items()}
        limit = self.config.get("max_position_embeddings", family.defaults["max_position_embeddings"])
        shapes |= {name: (1, limit) for name in shapes if name.endswith("position_ids")}
        names = [layout["body"] + name.removeprefix(usual) if name.startswith(usual) else name for name in shapes]
        if layout.get("legacy"):
            names = [each.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for each in names]
        return dict(zip(names, shapes.values(), strict=True))

    @cached_property
    def _storage(self) -> Storage:
        graph, infos, copy = self.plan.graph, self.examined.checkpoint.tensors, self.examined.traced.tied_copy
        storage, random = Storage(infos, self._seed, {}, symmetric=True), np.random.default_rng(self._seed)
        scales = _weight_scales(graph, copy)
        gains = {name_of(node.inputs[1]) for node in graph if node.op == "layer_norm"}
        for name, info in infos.items():
            scale = scales.get(name, 1.0)
            if name.endswith("position_ids"):
                storage.put(name, np.arange(info.shape[-1], dtype=np.float32))
            elif len(info.shape) > 1:
                storage.matrix(name, scale)
            else:
                values = random.uniform(*((0.6, 1.4) if name in gains else (-0.5, 0.5)), info.shape)
                storage.put(name, (scale * values).astype(np.float32))
        copies = [copy] if copy else []
        if self.task == FILL.name and self.config.get("tie_word_embeddings", True) and (own := graph.output.inputs[2]):
            biases = [name for name in self.examined.traced.inert if infos[name].shape == own.shape]
            copies += [(name, name_of(own) or "") for name in biases]
        for name, original in copies:
            storage.put(name, np.asarray(storage.read(original)))
        return storage

    def write(self, path: Path) -> Path:
        """With sentence-transformers' files."""
        super().write(path)
        entries = []
        for place, module in enumerate(self._pipeline.modules if self._pipeline else ()):
            entries.append({"idx": place, "name": str(place), "path": module.path, "type": module.type})
            (path / MODULES).write_text(json.dumps(entries))
            if module.settings:
                (path / module.path).mkdir()
                (path / module.file).write_text(json.dumps(module.settings))
        return path

    def feeds(self) -> list[ProbeInput]:
        """One text, or a pair whose second text starts at the prefix."""
        is_pair = self.task in (CLASSIFY.name, ANSWER.name) and self._shapes_have_types
        return [ProbeInput(self.ids, _SECOND_TEXT if is_pair else TOKENS)]

    @property
    def _shapes_have_types(self) -> bool:
        return any("token_type_embeddings" in name and shape[0] > 1 for name, shape in self._shapes.items())

    def as_logits(self, output: Logits) -> Logits | None:
        """An engine that gives an embedder's token states leaves the pooling to its caller."""
        nodes = self.plan.graph.nodes
        if self.task == EMBED.name and len(output) == TOKENS:
            for node in nodes[[each.op for each in nodes].index("pool") :]:
                output = OPS[node.op](output, **node.attrs)
        wanted = [TOKENS if isinstance(each, str) else each for each in self.plan.graph.output.shape]
        return _one_row(output) if list(output.shape) == wanted else None

    def _interpreted(self, graph: Graph, feed: ProbeInput) -> Logits:
        types = (np.arange(TOKENS) >= (self.feeds()[0].prefix or TOKENS)).astype(np.int64)
        with np.errstate(all="ignore"):
            return _one_row(interpret(graph, {**self._values, "ids": np.array(feed.ids), TYPES: types}))


def _one_row(output: Logits) -> Logits:
    """Beside its negative, since rows of logits are centred when they are compared, and here an offset is an error."""
    return np.concatenate([output.ravel(), -output.ravel()])[None]


def _weight_scales(graph: Graph, copy: tuple[str, str] | None) -> dict[str, float]:
    """A stream near the norms' epsilon, as in `Tiny`, and values near 1 inside each block and in the head."""
    stream = 1.5 * math.sqrt(max(node.attrs["eps"] for node in graph if node.op == "layer_norm"))
    sizes: dict[Node | None, float] = {}
    for node in reversed(graph.nodes):
        if node.op in ("embed", "add", "layer_norm"):
            sizes[node] = stream
        if node.op in ("add", "layer_norm"):
            sizes |= {each: stream for each in node.inputs[:2] if each and each.op == "linear"}
        if node.op == "add":  # DeBERTa adds an activated convolution
            sizes |= {each.inputs[0]: stream for each in node.inputs if each.op == "activate"}
    tables = {name_of(node.inputs[1]) for node in graph if node.op == "embed"}
    scales = {name or "": stream for name in tables}
    if (head := graph.output).op == "linear" and name_of(head.inputs[1]) in (*tables, *(copy or ())):
        sizes[head.inputs[0]] = 1 / (stream * math.sqrt(head.inputs[0].size()))
    for node in graph:
        if node.op in ("pool", "neighbours"):
            sizes[node] = sizes.get(node.inputs[0], 1.0)
        elif node.op in ("linear", "layer_norm"):
            size, (x, weight, bias, *_) = sizes.get(node, 1.0), node.inputs
            gain = _SHARPNESS / (sizes.get(x, 1.0) * math.sqrt(x.size())) if node.op == "linear" else 1
            scales.setdefault(name_of(weight) or "", size * gain)
            if bias:
                scales.setdefault(name_of(bias) or "", size)
    return scales
