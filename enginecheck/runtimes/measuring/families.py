"""Measures one family: find a config that the engine gets right, then change each of its keys."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from enginecheck.families.registry import FAMILIES, text_family
from enginecheck.lowering.family_tables import FamilyTable
from enginecheck.runtimes.measured import effects
from enginecheck.runtimes.measured.reading import Substitution
from enginecheck.runtimes.measured.settings import ABSENT, TIE, Values, is_model_key, text_config, value_at
from enginecheck.runtimes.measuring import changes
from enginecheck.runtimes.measuring.record import Record
from enginecheck.runtimes.measuring.ropes import Change, Ropes
from enginecheck.runtimes.measuring.runs import MeasuredEngine
from enginecheck.runtimes.measuring.tiny import VOCABULARY, Tiny
from enginecheck.runtimes.measuring.tiny_encoder import tiny_of
from enginecheck.runtimes.measuring.trials import Trials

_NONE: Mapping[str, Any] = MappingProxyType({})
_LACKS_FAMILY = re.compile(
    r"Model type \S+ not supported|does not recognize this architecture|has model type"
    r"|(unsupported|unknown model) architecture|Model architectures? .*(not supported|was supported)"
)


class Seed(NamedTuple):
    """A family's tiny config as transformers saves it, with what is particular to the family."""

    config: Values
    changes: Sequence[Values] = ()  # keys of the text model to try together; "absent" removes one
    buffers: Sequence[str] = ()  # that published checkpoints have in each layer
    older: Mapping[str, str] = _NONE  # transformers 4's names for keys of a rope block
    scalings: Sequence[str] = ()  # the kinds of rope scaling to try
    quantisation: Values = _NONE  # the `quantization_config` of a family that is published in MXFP4
    for_gguf: Values = _NONE  # by dotted keys, what its conversion needs


@cache
def seeds() -> dict[str, list[Seed]]:
    """By `model_type`. A multimodal family has one for each text model that it may hold."""
    found: dict[str, list[Seed]] = {}
    for entry in json.loads(Path(__file__).with_name("seeds.json").read_bytes()):
        found.setdefault(entry["config"]["model_type"], []).append(Seed(**entry))
    return found


def measure_family(engine: MeasuredEngine, family: str, is_suspect: Callable[[str], bool]) -> FamilyTable:
    """Its table for safetensors. Raises EngineError."""
    record = Record()
    errors = [FamilyTrials(engine, Trials(engine, record, is_suspect), seed).measure() for seed in seeds()[family]]
    own = {key for seed in seeds()[family] for key in text_config(seed.config)[2].defaults}
    return finished(record, errors[0], own)


def finished(record: Record, error: str, own: set[str]) -> FamilyTable:
    """`error` is why no config agreed, if none did. The family's `own` keys count whether or not they are asked for."""
    if not record.reads:
        return FamilyTable(unsupported=error) if _LACKS_FAMILY.search(error) else FamilyTable(unmeasured=error)
    table = record.table()
    return replace(table, asks=tuple(key for key in table.asks if key not in own and is_model_key(key)))


def settle(trials: Trials, bases: Sequence[Values], after_run: Callable[[], None] = lambda: None) -> str:
    """Start from the first base that the engine gets right, or else the first that is explained. Returns why none."""
    tried = []
    for base in bases:
        if tiny := trials.tiny(base=base):
            trials.base, error = base, trials.run(tiny).error
            if _LACKS_FAMILY.search(error):
                return error
            after_run()
            trials.find_form_of_gelu(tiny)
            if trials.agrees(tiny):
                return ""
            tried.append((base, tiny))
    for trials.base, tiny in [each for each in tried if trials.run(each[1]).seen][:2]:
        if trials.is_explained(tiny, trials.record.read(tiny).settings):
            return ""
    if not tried:
        return "enginecheck cannot write a tiny checkpoint of it"
    if any(trials.run(tiny).seen for _, tiny in tried):
        return "a tiny checkpoint gave other logits, and no change of a key reproduced them"
    return f"it did not load a tiny checkpoint ({trials.run(tried[-1][1]).error})"


def seed_ropes(seed: Seed) -> Ropes | None:
    """None for a family whose config has no rope block, or none for its layers of full attention."""
    start = text_config(seed.config)[0]
    section = value_at(seed.config, start)
    block = section.get("rope_parameters") or {}
    return Ropes(section, start, seed.older) if "rope_type" in block or block.get("full_attention") else None


def seed_changes(seed: Seed) -> list[Change]:
    """The seed's own, by their paths."""
    start = text_config(seed.config)[0]
    found = [
        {(*start, key): ABSENT if value == "absent" else value for key, value in each.items()} for each in seed.changes
    ]
    return [each | {("vocab_size",): ABSENT} if (*start, "vocab_size") in each else each for each in found]


def rope_pairs(tiny: Tiny) -> int:
    """How many pairs of values the last rope turns; 0 without one."""
    return next((node.attrs["rope"].dims // 2 for node in tiny.plan.graph.nodes[::-1] if node.op == "rope"), 0)


class FamilyTrials:
    """The order in which the changes to one seed are tried."""

    def __init__(self, engine: MeasuredEngine, trials: Trials, seed: Seed) -> None:
        self._engine, self._trials, self._seed, self._record = engine, trials, seed, trials.record
        self._scalings = list(dict.fromkeys((*seed.scalings, *("yarn", "linear") * engine.quick)))
        self._saved, self._ropes = tiny_of(seed.config), seed_ropes(seed)
        self._lists = changes.derived_lists(self._saved)

    def measure(self) -> str:
        """Returns why nothing could be measured, or nothing."""
        trials, record = self._trials, self._record
        if error := settle(trials, list(self._bases()), self._note_asked):
            return error
        base = trials.tiny()
        assert base
        pairs, newer = rope_pairs(base), value_at(trials.base, (*self._start, "rope_parameters")) is not ABSENT
        ropes = self._ropes if pairs else None
        keys = list(changes.key_changes(base, record.read(base).settings, record.reads))
        first = [
            *(ropes.kinds(pairs, newer, self._scalings) if ropes else ()),
            *changes.tying(base),
            *seed_changes(self._seed),
        ]
        first += [*changes.list_changes(self._seed.config, self._lists), *self._added_keys(base)]
        first += changes.aliases(base)
        first += changes.activations(record.read(base).settings) if self._engine.quick else ()
        trials.try_all([*first, *self._layouts(), *keys, *self._with_lists_absent(keys)])
        if ropes:
            kinds = [each for each in self._kinds(ropes, newer) if each in self._scalings]
            trials.try_all(ropes.refinements(kinds, pairs, newer))
            if self._reads_other_spelling(ropes, not newer):
                trials.try_all(ropes.scaled(each, pairs, not newer) for each in kinds or self._scalings[:1])
                kinds = [each for each in self._kinds(ropes, not newer) if each in self._scalings]
                trials.try_all(ropes.refinements(kinds, pairs, not newer))
        if self._seed.quantisation and (quantised := trials.tiny(self._quantised)):
            trials.agrees(quantised)  # a failure may be this device's, and is left unknown
        self._note_asked()
        return ""

    def _added_keys(self, base: Tiny) -> Iterator[Change]:
        return changes.added_keys(base, self._record.asks)

    def _layouts(self) -> Iterator[Change]:
        return changes.layouts(self._saved, self._seed.buffers)

    @property
    def _start(self) -> tuple[str, ...]:
        return text_config(self._seed.config)[0]

    @property
    def _quantised(self) -> Change:
        return {("quantization_config",): self._seed.quantisation}

    def _bases(self) -> Iterator[Values]:
        """The spelling of transformers 4 comes first, and no list that would hide the keys that it is made from."""
        saved, plain = self._seed.config, effects.program_of(self._saved.plan.graph)
        older = self._ropes.spelled(newer=False) if self._ropes else {}
        if not (tiny := self._trials.tiny(older, base=saved)) or effects.program_of(tiny.plan.graph) != plain:
            older = {}
        shortest: Change = dict.fromkeys(self._lists, ABSENT)
        layouts = [each for each in changes.layouts(self._saved, ()) if "buffers" not in repr(each)]
        aliases = list(changes.aliases(self._saved))
        for edits in (
            [older, shortest],
            [older, shortest, *aliases],
            [older],
            [older, *aliases],
            [shortest],
            [],
            *([older, each] for each in layouts),
        ):
            yield changes.applied(saved, edits)
        yield changes.applied(saved, layouts)
        if self._seed.quantisation:
            yield changes.applied(saved, [older, shortest, self._quantised])
        if self._start:
            yield changes.applied(saved, [older, shortest, {(TIE,): False, (*self._start, TIE): False}])
        yield from (changes.applied(saved, [older, each]) for each in self._written_out(older))

    def _written_out(self, older: Change) -> Iterator[Change]:
        """Keys that published configs have and transformers does not need; then also with their rope's scaling."""
        start, section = self._start, value_at(self._seed.config, self._start)
        keys: Change = {("vocab_size",): VOCABULARY} if start else {}
        if not section.get("head_dim") and {"num_key_value_heads", "hidden_size"} <= section.keys():
            keys[*start, "head_dim"] = section["hidden_size"] // section["num_attention_heads"]
        if older.get((*start, "rope_scaling")) is ABSENT:
            keys[*start, "rope_scaling"] = None
        yield keys
        if self._ropes and older and self._seed.scalings:
            yield keys | self._ropes.scaled(self._seed.scalings[0], rope_pairs(self._saved), newer=False)

    def _note_asked(self) -> None:
        config = self._seed.config
        kinds = [config["model_type"], value_at(config, (*self._start, "model_type"))]
        self._record.asks |= set(self._engine.asked([each for each in kinds if each is not ABSENT]) or _every_key())

    def _with_lists_absent(self, keys: Sequence[Change]) -> Iterator[Change]:
        """Where the base needs its lists, the keys that they hide."""
        given = {path: ABSENT for path in self._lists if value_at(self._trials.base, path) is not ABSENT}
        hidden = re.compile("pattern|interval|use_sliding")
        return (each | given for each in keys if given and any(hidden.search(path[-1]) for path in each))

    def _kinds(self, ropes: Ropes, newer: bool) -> list[str]:
        """The kinds of scaling that the engine computes in this spelling."""
        start = f"{text_config(self._seed.config)[1]}{'.'.join(ropes.name(newer)[len(self._start) :])}="
        return sorted(name.removeprefix(start) for name in self._record.reads if name.startswith(start))

    def _reads_other_spelling(self, ropes: Ropes, newer: bool) -> bool:
        """If not, the block is given beside the base's keys, to tell one that is ignored from one that is misread."""
        trials, alone = self._trials, ropes.other_spelling(newer)
        if not (tiny := trials.tiny(alone)):
            return False
        if trials.agrees(tiny):
            return True
        path = (*self._start, "rope_parameters")
        both = trials.tiny({path: alone[path]}) if newer else None
        base = trials.tiny()
        if both and base and trials.run(both).distance(both.graph_under(self._record.read(base).config)) <= 1:
            block = next(each for each in self._record.read(tiny).settings if each.path == path)
            self._record.substitute(Substitution(block, "ignores", ABSENT), block.key)
        trials.try_all([alone])
        return False


@cache
def _every_key() -> set[Any]:
    """For an engine that cannot be watched: the keys that any family or seed has."""
    sections = [value_at(each.config, text_config(each.config)[0]) for own in seeds().values() for each in own]
    families = [text_family(name) for name in FAMILIES]
    return {key for each in (*sections, *(family.defaults for family in families)) for key in each}
