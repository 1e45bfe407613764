"""Chooses a twin's config, and works out its tensors from the source's names and the shapes that the config implies."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import lcm, prod
from typing import Any

from enginecheck.families import choosing
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.family import Family
from enginecheck.families.registry import gguf_family
from enginecheck.loader import TensorInfo
from enginecheck.lowering import Plan
from enginecheck.lowering.admission import expert_tables
from enginecheck.lowering.plan import find_units
from enginecheck.program import Graph, ShapeError
from enginecheck.refusals import Findings
from enginecheck.runtimes.twins import features, sizes
from enginecheck.runtimes.twins.keys import Keys
from enginecheck.runtimes.twins.originals import Original, tile_of
from enginecheck.runtimes.twins.refusals import NoTwin
from enginecheck.runtimes.twins.shrinking import Shrunk, shrunk_configs

USUAL_PARAMETERS, MOST_PARAMETERS = 120_000_000, 250_000_000


@dataclass(frozen=True, eq=False)
class Design:
    """A twin without its values. `tensors` are those that its program or its class reads."""

    shrunk: Shrunk
    plan: Plan
    tensors: dict[str, TensorInfo]
    hidden: int
    tied_copy: tuple[str, str] | None  # a stored head, and the embedding that the config ties it to

    @property
    def parameters(self) -> int:
        """The number of values in its tensors."""
        return sum(prod(info.shape) for info in self.tensors.values())


def design_twin(source: Original, keep: Collection[str]) -> Design:
    """The first valid design of a usual size, or else the smallest valid one. Raises NoTwin if there is none."""
    wanted, best, faults = features.features(source.plan), None, []
    for shrunk in _candidates(source, keep):
        try:
            design = _design(source, shrunk)
        except (ConfigError, ShapeError) as error:
            faults.append(str(error))
            continue
        if difference := features.difference(wanted, features.features(design.plan)):
            faults.append(difference)
        elif design.parameters <= USUAL_PARAMETERS:
            return design
        elif best is None or design.parameters < best.parameters:
            best = design
        elif design.parameters > 2 * best.parameters:  # the later ones have still more heads
            break
    if best is None:
        raise NoTwin("twin.features", f"no smaller config is the same architecture: {faults[0]}")
    if best.parameters > MOST_PARAMETERS:
        why = f"the smallest twin has {best.parameters:,} parameters, and the most is {MOST_PARAMETERS:,}"
        raise NoTwin("twin.size", why)
    return best


def _candidates(source: Original, keep: Collection[str]) -> Iterator[Shrunk]:
    """llama.cpp tells some models apart by their number of experts or of tokens, so a GGUF may have to keep those."""
    defaults, traced = _defaults(source), source.examined.traced
    step = lcm(32, *{side for info in source.tensors.values() for side in tile_of(info)})
    options: list[tuple[Collection[str], int | None]] = [(keep, None)]
    if source.gguf:
        options += [({*keep, *Keys(source.config, {}, ()).paths(sizes.EXPERTS)}, None), (keep, traced.vocabulary)]
    for kept, vocabulary in options:
        yield from shrunk_configs(
            source.config,
            source.examined.options.context,
            keep=kept,
            defaults=defaults,
            limit=traced.limit,
            used=features.thresholds(source.plan),
            step=step,
            vocabulary=vocabulary,
        )


def _reader(source: Original, config: Mapping[str, Any]) -> tuple[Family, Config]:
    name = str(source.examined.traced.family)
    if source.gguf:
        family = gguf_family(name)
        return family, GgufConfig(config, source.examined.checkpoint.types, name, family)
    return choosing.choose(name, config, Findings())[:2]


def _defaults(source: Original) -> dict[str, Any]:
    """The values of the keys that the family read and the config lacks, by path."""
    traced, (_, config) = source.examined.traced, _reader(source, source.config)
    absent = set(traced.keys) - set(traced.given)
    found = {config.prefix + key: value for key, value in config.defaults.items() if not config.given(key)}
    return {path: value for path, value in found.items() if path in absent}


def _design(source: Original, shrunk: Shrunk) -> Design:
    family, config = _reader(source, shrunk.config)
    m = Builder(family, config, source.tensors, shrunk.context, shrunk.vocabulary)
    graph = Graph(family.forward(m))
    plan, unlowered = find_units(graph, shrunk.context)
    known = {each.code for each in source.examined.findings.refusals}
    if refusals := [each for each in (*m.findings.refusals, *unlowered) if each.code not in known]:
        raise ShapeError(refusals[0].message)
    tensors, tables = {}, {table.attrs["name"] for table in expert_tables(graph)}
    for name, shape in {**m.inert, **graph.weights}.items():
        real = source.tensors.get(name) or TensorInfo(name, "I64" if name in tables else source.floats, (), 0, 0, 0)
        tensors[name] = real._replace(name=name, shape=tuple(map(int, shape)))
        # A last tile may be cut short only where the source's is.
        for size, real_size, side in zip(shape[::-1], real.shape[::-1], tile_of(real)[::-1], strict=False):
            if int(size) % side and not real_size % side:
                raise ShapeError(f"{name} would have a side of {size}, and {real.format} needs a multiple of {side}")
    return Design(shrunk, plan, tensors, m.hidden, m.tied_copy)
