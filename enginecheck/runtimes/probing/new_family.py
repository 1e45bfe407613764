"""A twin of a family that enginecheck does not know, written by the user's transformers, which is its reference too."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, Self

from enginecheck.examine.examined import Examined
from enginecheck.families.accounts.tensors import pattern
from enginecheck.families.builder import UNLIMITED
from enginecheck.loader import open_checkpoint
from enginecheck.loader.formats.types import FLOATS
from enginecheck.refusals import Program, Refusal, Shape, UnreadTensor
from enginecheck.refusals.words import listed, shown
from enginecheck.runtimes.probing.agreement import Logits, ProbeInput
from enginecheck.runtimes.probing.edits import CAP, LENGTH, THETA, Edit, Values, leaves, value_at
from enginecheck.runtimes.probing.process import EngineAnswer, EngineProcess
from enginecheck.runtimes.probing.subjects import Subject
from enginecheck.runtimes.twins import NoTwin, Shrunk, shrunk_configs

_CODE = "probe.reference"
_MOST_PARAMETERS, _MOST_DESIGNS = 150_000_000, 6
_BUFFERS = re.compile(r"inv_freq$")
_SPANS = re.compile(r"window(_size)?$|attention_chunk|original_|floor_scale")


class NewFamily(Subject):
    """Raises NoTwin. `faults` are those of the source's tensors."""

    tracing_cost = 1.0

    def __init__(self, source: Examined, scratch: Path, process: EngineProcess, keep: Sequence[str] = ()) -> None:
        self.scratch, self._source, self._process, self._keep = scratch, source, process, keep
        self.reference = f"transformers {process.ask()['version']}"
        self.real = _plain(source)
        numbers = {path[-1]: value for path, value in leaves(self.real) if type(value) is int}
        self.context = source.options.context or numbers.get("max_position_embeddings") or UNLIMITED
        real = self._call("describe", self.real, self.new_folder())
        self.path, self.real_parameters = self.new_folder(), real["parameters"]
        shrunk, self.parameters = self._design(real["modules"], keep)
        self.config, self.ids, self.prefix = shrunk.config, shrunk.ids(), shrunk.prefix
        self.heads = 4 * numbers.get("num_hidden_layers", 32)
        self.routed = any("expert" in name for name in real["shapes"])
        self._call("write", self.config, self.path)
        self.faults = self._account(real["shapes"])
        self._answers: dict[tuple[str, ProbeInput], EngineAnswer] = {}
        if error := self._answer(self.feeds()[0], ()).error:
            raise NoTwin(_CODE, f"{self.reference} cannot run its own twin: {shown(error, 400)}")

    def _call(self, function: str, config: Values, folder: Path) -> dict[str, Any]:
        answer = self._process.ask(call=function, arguments={"config": config, "folder": folder})
        if "error" in answer:
            raise NoTwin(_CODE, f"{self.reference} cannot build it: {shown(' '.join(answer['error'].split()), 400)}")
        return answer

    def _design(self, modules: Collection[str], keep: Sequence[str]) -> tuple[Shrunk, int]:
        """The first smaller config that has the source's module classes."""
        failure = NoTwin("twin.size", f"no twin has fewer than {_MOST_PARAMETERS:,} parameters")
        for shrunk in islice(shrunk_configs(self.real, max(self.context, 2), keep=keep), _MOST_DESIGNS):
            try:
                twin = self._call("describe", shrunk.config, self.new_folder())
            except NoTwin as error:
                failure = error
                continue
            if other := sorted(set(modules) ^ set(twin["modules"])):
                failure = NoTwin(_CODE, f"the twin and the source differ in their modules: {listed(other, 3)}")
            elif twin["parameters"] <= _MOST_PARAMETERS:
                return shrunk, twin["parameters"]
        raise failure

    def _account(self, shapes: Mapping[str, Sequence[int]]) -> list[Refusal]:
        """The twin must have the source's tensor names, and the source as many values as its config implies."""
        twin = {pattern(name) for name in open_checkpoint(self.path).tensors}
        stored = {name: info.shape for name, info in self._source.checkpoint.tensors.items()}
        for name in [name for name in stored if pattern(name) not in twin]:
            is_copy = name in shapes and name.endswith("lm_head.weight")  # of a tied embedding
            if is_copy or _BUFFERS.search(name) or self._source.waivers.covers(UnreadTensor(name)):
                del stored[name]
        if self._source.options.config_only:
            return []
        if other := sorted(twin ^ set(map(pattern, stored))):
            raise NoTwin(_CODE, f"the twin and the source differ in their tensor names: {listed(other, 3)}")
        wrong = [name for name, shape in stored.items() if tuple(shapes.get(name, shape)) != shape]
        if not wrong and (count := sum(map(prod, stored.values()))) != self.real_parameters:
            why = f"the source has {count:,} parameters, and {self.reference} builds {self.real_parameters:,}"
            raise NoTwin(_CODE, why)
        return [Shape(name, tuple(shapes[name]), stored[name]) for name in wrong]

    def keeping(self, keys: Sequence[str]) -> Self | None:
        with suppress(NoTwin):
            return type(self)(self._source, self.scratch, self._process, [*self._keep, *keys])
        return None

    def _answer(self, feed: ProbeInput, edits: Sequence[Edit]) -> EngineAnswer:
        if (key := (repr(list(edits)), feed)) not in self._answers:
            path = self.variant(edits) if edits else self.path
            self._answers[key] = self._process.run(path, feed.ids, feed.prefix or len(feed.ids))
        return self._answers[key]

    def logits(self, feed: ProbeInput, edits: Sequence[Edit] = ()) -> Logits | None:
        if any(self._is_size(each) for each in edits):  # transformers might build a model of its default size
            return None
        answer = self._answer(feed, edits)
        return answer.logits if feed.prefix is None else answer.decoded

    def _is_size(self, edit: Edit) -> bool:
        is_setting = any(each.search(edit.key) for each in (LENGTH, THETA, CAP)) or "rope" in edit.path[:-1]
        return type(value_at(self.config, edit.path)) is int and not is_setting

    def program(self, edits: Sequence[Edit]) -> Hashable | None:
        logits = self.logits(ProbeInput(tuple(self.ids)), edits)
        return None if logits is None else hash(logits.tobytes())

    def matters_from(self, edits: Sequence[Edit]) -> int | None:
        lengths = []
        for edit in (each for each in edits if each.real != value_at(self.real, each.path)):
            if re.search("window|chunk", edit.key) and type(real := value_at(self.real, edit.path)) is int:
                lengths.append(min(real, edit.real if type(edit.real) is int else real) + 1)
            elif self.program([edit]) != self.program(()):
                lengths.append(1)
        return min(lengths, default=None)

    def thresholds(self) -> Collection[int]:
        return _lengths(self.real, _SPANS) | _switches(self.real)

    def switches(self) -> Collection[int]:
        return _switches(self.config)


def _plain(source: Examined) -> Values:
    """The source's config without its code, and in floats. Raises NoTwin if that loses what was not waived."""
    config = source.checkpoint.config or {}
    if source.checkpoint.container == "gguf":
        raise NoTwin(_CODE, "transformers is no reference for a GGUF")
    packed = any(info.format not in FLOATS and len(info.shape) > 1 for info in source.checkpoint.tensors.values())
    if packed or config.get("quantization_config"):
        why = "the twin of a family that is not known is in floats, and the source is quantised"
        if not source.waivers.covers(Program(why, code="twin.quantisation")):
            raise NoTwin("twin.quantisation", why)
    return {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}


def _lengths(config: Values, names: re.Pattern[str]) -> set[int]:
    return {value for path, value in leaves(config) if names.search(path[-1]) and type(value) is int and value > 0}


def _switches(config: Values) -> set[int]:
    kinds = [value for path, value in leaves(config) if path[-1] in ("type", "rope_type")]
    name = "^max_position" if "dynamic" in kinds else "^original_max_position" if "longrope" in kinds else None
    return _lengths(config, re.compile(name)) if name else set()
