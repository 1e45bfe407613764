"""Traces a tower, and accounts for its keys and tensors. Its findings stay apart from the language model's."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from enginecheck.families.accounts import keys, tensors
from enginecheck.families.config import Config, ConfigError
from enginecheck.families.parts import Part, StoredTower
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.loader import Checkpoint
from enginecheck.program import Graph, ShapeError
from enginecheck.program.towers import Splice
from enginecheck.refusals import Findings, Program, Refusal


class TracedTower(NamedTuple):
    """`part` and `splice` are None where a refusal says why."""

    findings: Findings
    part: Part | None = None
    splice: Splice | None = None
    processor: str = ""
    side: int = 0  # as in TowerBuilder


def trace_tower(
    stored: StoredTower, checkpoint: Checkpoint, config_only: bool, waived: Callable[[Refusal], bool]
) -> TracedTower:
    """The program of a tower that has a `module`."""
    tower: Tower = import_module(f"{__package__}.{stored.module}").TOWER
    findings, m = Findings(), None
    try:
        outer = Config(checkpoint.config or {}, {**tower.outer, "vision_config": None}, aliases=tower.outer_aliases)
        members = {name: stored.text.tensors[name] for name in stored.members}
        m = TowerBuilder(tower, _config(tower, outer), outer, members, stored.text, stored.graph)
        m.findings = findings
        graph = Graph(tower.forward(m))
        _base_keys(m)
        keys.other_aliases(m.config, tower.aliases, findings)
        if not config_only:
            tensors.account(m, graph, waived, checkpoint)
        return TracedTower(findings, Part.of("vision tower", m, graph, outer), m.splice, tower.processor, m.side)
    except ConfigError as error:
        findings.refuse(Program(str(error), code=error.code, key=error.key))
    except ShapeError as error:
        why = f"the sizes in vision_config do not fit together: {error}"
        findings.refuse(Program(why, code="program.unlowered", key="vision_config"))
    return TracedTower(findings)


def _config(tower: Tower, outer: Config) -> Config:
    values = tower.unstated if outer.get("vision_config") is None else outer.block("vision_config")
    defaults = tower.defaults
    if tower.types:
        kind = values.get("model_type", next(iter(tower.types)))
        if not isinstance(kind, str) or kind not in tower.types:
            why = f"the tower {str(kind)[:80]!r} is not known"
            raise ConfigError("vision_config.model_type", why, "program.unknown-family")
        defaults = {**tower.types[kind], "model_type": kind}
    return Config(values, defaults, "vision_config.", tower.keys, tower.aliases)


def _base_keys(m: TowerBuilder) -> None:
    """Keys that transformers acts on in any config, and that no tower here is traced with."""
    c = m.config
    size = next(node.size() for node in m.tracer.layers if node.op == "patch_attend")
    if c.values.get("is_causal"):
        m.refuse("attention.unknown", "a causal mask over a picture", "is_causal")
    if c.values.get("per_layer_config"):
        m.refuse("attention.unknown", "settings for single layers", "per_layer_config")
    if c.values.get("head_dim") not in (None, size) and "head_dim" not in m.family.inert:
        m.refuse("attention.unknown", "a head size that only rope goes by", "head_dim")
