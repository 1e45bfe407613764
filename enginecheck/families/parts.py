"""A model in parts. One Graph is one stream; beside its main one, a model may have an encoder or towers."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, GgufConfig
from enginecheck.families.family import Family
from enginecheck.program import Graph
from enginecheck.program.task import GENERATE

_TOWERS = {"the vision tower": "vision_config", "the audio tower": "audio_config"}


class Part(NamedTuple):
    """A named stream. `keys`, `given`, `layers` and `limit` are as in `Traced`."""

    name: str
    graph: Graph
    layers: int
    limit: int
    keys: Collection[str]
    given: Collection[str]

    @classmethod
    def of(cls, name: str, m: Builder, graph: Graph, *configs: Config) -> "Part":
        """The part that a builder has traced, having read its own config and these."""
        return cls(name, graph, m.depth, m.limit, *keys_read(m.config, *m.blocks, *configs))


def keys_read(*configs: Config) -> tuple[list[str], list[str]]:
    """The paths that were read, with those that the checkpoint has first; and only those."""
    read = [(config.prefix + key, key in config.values) for config in configs for key in config.read]
    given = [path for path, present in read if present]
    return given + [path for path, present in read if not present], given


def trace_parts(family: Family, m: Builder, context: int | None) -> list[Part]:
    """The family's further streams. What they read, find and leave out goes to the accounts of the main builder."""
    parts = []
    for name, own in family.parts.items():
        if isinstance(c := m.config, GgufConfig):
            config: Config = GgufConfig(c.metadata, c.types, c.prefix.removesuffix("."), own)
        else:
            config = Config(c.values, own.defaults, c.prefix, own.keys, own.aliases)
        builder = Builder(own, config, m.tensors, context, m.vocabulary if m.gguf else None)
        builder.findings, builder.inert, builder.buffers = m.findings, m.inert, m.buffers
        parts.append(Part.of(name, builder, Graph(own.forward(builder))))
        m.config.read.update(config.read)
        m.left_out.update(builder.left_out)
    return parts


class StoredTower(NamedTuple):
    """A tower that the config declares or whose tensors are stored. It is traced only if a check asks for it."""

    name: str  # "vision tower" or "audio tower"
    members: list[str]  # its stored tensors
    module: str | None  # in `towers/`, if the model's class has the tower and it can be computed
    declared: bool  # the model's class has it
    text: Builder
    graph: Graph  # the language model's


def stored_towers(m: Builder, graph: Graph, config: Mapping[str, Any]) -> list[StoredTower]:
    """The towers among the parts that the language model's account leaves out."""
    found = []
    for what, key in _TOWERS.items():
        if starts := [f"(?:{start})" for start, part in m.left_out.items() if part == what]:
            members = list(filter(re.compile("|".join(starts)).match, m.tensors))
            declared = m.family.multimodal and config.get(key) is not None
            if members or declared:
                module = (
                    m.family.tower if m.family.multimodal and key == "vision_config" and m.task == GENERATE else None
                )
                found.append(StoredTower(what.removeprefix("the "), members, module, declared, m, graph))
    return found
