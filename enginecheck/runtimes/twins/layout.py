"""Chooses a twin's config, and works out its tensors from the source's names and the shapes that the config implies."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families import choosing
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.family import Family
from enginecheck.families.registry import ARCHITECTURES, text_family
from enginecheck.loader import TensorInfo
from enginecheck.lowering import Plan
from enginecheck.lowering.plan import find_units
from enginecheck.program import Graph, ShapeError
from enginecheck.refusals import Findings
from enginecheck.runtimes.twins import features
from enginecheck.runtimes.twins.refusals import NoTwin
from enginecheck.runtimes.twins.shrinking import Shrunk, shrunk_configs

USUAL_PARAMETERS, MOST_PARAMETERS = 120_000_000, 250_000_000
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True, eq=False)
class Design:
    """A twin without its values. `tensors` are those that its program or its class reads."""

    shrunk: Shrunk
    plan: Plan
    tensors: dict[str, TensorInfo]
    tied_copy: tuple[str, str] | None

    @property
    def parameters(self) -> int:
        """The number of values in its tensors."""
        return sum(prod(info.shape) for info in self.tensors.values())


def design_twin(source: Examined, plan: Plan, keep: Collection[str]) -> Design:
    """The first valid design of a usual size, or else the smallest valid one. `plan` is the source's."""
    wanted, valid, faults = features.features(plan), [], []
    for shrunk in _candidates(source, plan, keep):
        try:
            design = _design(source, shrunk)
        except (ConfigError, ShapeError) as error:
            faults.append(str(error))
            continue
        if difference := _difference(wanted, features.features(design.plan)):
            faults.append(difference)
        elif design.parameters <= USUAL_PARAMETERS:
            return design
        elif valid and design.parameters > valid[0].parameters:
            break
        else:
            valid.insert(0, design)
    if not valid:
        raise NoTwin("twin.features", f"no smaller config is the same architecture: {faults[0]}")
    if valid[0].parameters > MOST_PARAMETERS:
        why = f"the smallest twin has {valid[0].parameters:,} parameters, and the most is {MOST_PARAMETERS:,}"
        raise NoTwin("twin.size", why)
    return valid[0]


def _candidates(source: Examined, plan: Plan, keep: Collection[str]) -> Iterator[Shrunk]:
    config = source.checkpoint.config or {}
    yield from shrunk_configs(
        config,
        source.options.context,
        keep=keep,
        defaults=_defaults(source),
        limit=source.traced.limit,
        used=features.thresholds(plan),
    )


def _reader(source: Examined, config: Mapping[str, Any]) -> tuple[Family, Config]:
    name = str(source.traced.family)
    if source.checkpoint.container == "gguf":
        family = text_family(ARCHITECTURES[name])
        return family, GgufConfig(config, source.checkpoint.types, name, family)
    return choosing.choose(name, config, Findings())[:2]


def _defaults(source: Examined) -> dict[str, Any]:
    """The values of the keys that the family read and the config lacks, by path."""
    _, config = _reader(source, source.checkpoint.config or {})
    absent = set(source.traced.keys) - set(source.traced.given)
    found = {config.prefix + key: value for key, value in config.defaults.items() if not config.given(key)}
    return {path: value for path, value in found.items() if path in absent}


def _design(source: Examined, shrunk: Shrunk) -> Design:
    stored = source.traced.tensors
    family, config = _reader(source, shrunk.config)
    m = Builder(family, config, stored, shrunk.context, shrunk.vocabulary)
    graph = Graph(family.forward(m))
    plan, unlowered = find_units(graph, shrunk.context)
    if unlowered:
        raise ShapeError(unlowered[0].message)
    if refusals := [each for each in m.findings.refusals if each not in source.findings.refusals]:
        raise ShapeError(refusals[0].message)
    usual = _usual_format(source)
    tensors = {}
    for name, shape in {**m.inert, **graph.weights}.items():
        info = stored.get(name) or TensorInfo(name, usual, (), 0, 0, 0)
        tensors[name] = info._replace(name=name, shape=tuple(map(int, shape)))
    return Design(shrunk, plan, tensors, m.tied_copy)


def _usual_format(source: Examined) -> str:
    """That of a tensor which the source does not show."""
    config = source.checkpoint.config or {}
    blocks = (config, config.get("text_config") or {})
    named = (str(block.get(key)) for block in blocks for key in ("dtype", "torch_dtype"))
    return next((_DTYPES[name] for name in named if name in _DTYPES), "F32")


def _difference(real: set[features.Feature], twin: set[features.Feature]) -> str:
    for verb, only in (("loses", real - twin), ("gains", twin - real)):
        if only:
            layer, what = min(only, key=lambda each: (each[0] or 0, each[1]))
            return f"{'the model' if layer is None else f'layer {layer}'} {verb} {what[:200]}"
    return ""
