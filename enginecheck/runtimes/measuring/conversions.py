"""Measures one GGUF architecture, on the headers that llama.cpp's converter would write for a family's tiny configs."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from enginecheck.families.registry import ARCHITECTURES
from enginecheck.lowering.family_tables import FamilyTable
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import CONVERTERS
from enginecheck.runtimes.llamacpp.prediction import chosen_class, predict
from enginecheck.runtimes.measured.settings import ABSENT, Values, value_at
from enginecheck.runtimes.measuring import changes
from enginecheck.runtimes.measuring.families import Seed, finished, rope_pairs, seed_changes, seed_ropes, seeds, settle
from enginecheck.runtimes.measuring.record import Record
from enginecheck.runtimes.measuring.ropes import Change
from enginecheck.runtimes.measuring.runs import MeasuredEngine
from enginecheck.runtimes.measuring.tiny import LAYOUT, InvalidConfig, Tiny
from enginecheck.runtimes.measuring.trials import Trials

_BETAS = (("beta_fast", 32.0), ("beta_slow", 1.0))
_ALSO = {"llama": ("mixtral", "mistral")}  # the other families that are converted to an architecture


def measure_architecture(engine: MeasuredEngine, architecture: str, is_suspect: Callable[[str], bool]) -> FamilyTable:
    """Its table for GGUF. Raises EngineError."""
    trials, seed = Trials(engine, Record(), is_suspect), seeds()[ARCHITECTURES[architecture]][0]
    starts = [(source, header) for source in _starts(seed) if (header := converted(source))]
    starts = [(source, header) for source, header in starts if header["general.architecture"] == architecture]
    if error := settle(trials, [header for _, header in starts]):
        return finished(trials.record, error, set())
    start = next(source for source, header in starts if header is trials.base)
    sources = [changes.applied(start, [each]) for each in _edits(seed)]
    sources += [seeds()[name][0].config for name in _ALSO.get(architecture, ())]
    base = trials.tiny()
    assert base
    others = [_difference(trials.base, each) for each in map(converted, sources) if each]
    keys = changes.key_changes(base, trials.record.read(base).settings, trials.record.reads)
    trials.try_all([*others, *keys])
    return finished(trials.record, "", set())


def _starts(seed: Seed) -> Iterator[Values]:
    """The seed without draft layers; then with what published checkpoints have, and a converter or an engine needs."""
    base: Values = {**seed.config, **{key: 0 for key in ("num_nextn_predict_layers",) if key in seed.config}}
    base = changes.applied(base, [{tuple(key.split(".")): value for key, value in seed.for_gguf.items()}])
    yield base
    yield {**base, "rotary_pct": base.get("rope_parameters", {}).get("partial_rotary_factor", 1.0)}
    yield {**base, "attention_bias": True}
    if ropes := seed_ropes(seed):
        yield changes.applied(base, [ropes.scaled("default", 0, newer=True)])


def _edits(seed: Seed) -> list[Change]:
    """The changes that a converter may carry over."""
    saved, ropes = Tiny(seed.config), seed_ropes(seed)
    lists = changes.derived_lists(saved)
    edits: list[Change] = [*changes.tying(saved), *seed_changes(seed), *changes.list_changes(seed.config, lists)]
    if ropes and (pairs := rope_pairs(saved)):
        edits += [
            *ropes.kinds(pairs, True, [each for each in seed.scalings if each != "dynamic"]),
            *ropes.refinements({"yarn"}.intersection(seed.scalings), pairs, newer=True),
        ]
        if "yarn" in seed.scalings:  # as they are published
            edits.append(ropes.scaled("yarn", pairs, True) | {(*ropes.name(True), key): value for key, value in _BETAS})
    keys = changes.key_changes(saved, Record().read(saved).settings, ())
    return edits + [each for each in keys if ABSENT not in each.values()]


def converted(config: Values) -> Values | None:
    """The metadata of a config's conversion, with its tensors' names as the layout. None if there is none."""
    with suppress(InvalidConfig, Unconvertible):
        if converter := CONVERTERS.get(chosen_class(config)[0] or ""):
            tiny = Tiny(config)
            header = predict(tiny.examined, converter, ConverterConfig(tiny.config))
            names = {re.sub(r"^blk\.\d+", "blk.*", name): True for name in sorted(header.tensors)}
            return {**header.metadata, LAYOUT: names}
    return None


def _difference(base: Values, other: Values) -> Change:
    paths: Iterable[tuple[str, ...]] = [
        *((key,) for key in {**base, **other} if key != LAYOUT),
        *((LAYOUT, name) for name in {**base[LAYOUT], **other[LAYOUT]}),
    ]
    # One change of rope's scaling must not be mixed with the keys of another.
    kind = (f"{base['general.architecture']}.rope.scaling.type",)
    found = {path: value_at(other, path) for path in paths if value_at(other, path) != value_at(base, path)}
    return found | ({kind: value_at(other, kind)} if any("rope_f" in path[-1] for path in found) else {})
