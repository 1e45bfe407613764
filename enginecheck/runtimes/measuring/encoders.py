"""Measures one task of a text encoder, as a family is measured, with its own classes, layouts and poolings."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from enginecheck.families.registry import text_family
from enginecheck.lowering.family_tables import FamilyTable
from enginecheck.program.task import ANSWER, CLASSIFY, EMBED, FILL, TAG
from enginecheck.runtimes.measured.encoders import POOLING
from enginecheck.runtimes.measured.settings import ABSENT, Values
from enginecheck.runtimes.measuring import changes
from enginecheck.runtimes.measuring.families import FamilyTrials, Seed, finished
from enginecheck.runtimes.measuring.record import Record
from enginecheck.runtimes.measuring.ropes import Change
from enginecheck.runtimes.measuring.runs import MeasuredEngine
from enginecheck.runtimes.measuring.tiny import LAYOUT, Tiny
from enginecheck.runtimes.measuring.trials import Trials

_ENDINGS: dict[str, str] = {
    EMBED.name: "Model",
    CLASSIFY.name: "ForSequenceClassification",
    TAG.name: "ForTokenClassification",
    FILL.name: "ForMaskedLM",
    ANSWER.name: "ForQuestionAnswering",
}
_MODULES = ["models.Transformer", "models.Pooling", "models.Normalize"]
_FLAGS = ("mean_tokens", "cls_token", "max_tokens", "mean_sqrt_len_tokens")
_WIDTH = 64  # of every seed


@cache
def encoder_seeds() -> dict[str, Any]:
    """By `model_type`: the bare class's `config`, its `changes`, and the `unused` tensors that checkpoints have."""
    found = json.loads(Path(__file__).with_name("encoder_seeds.json").read_bytes())
    return {each["config"]["model_type"]: each for each in found}


def encoder_tasks(family: str) -> list[str]:
    """Those for which transformers has a class."""
    return [task for task in _ENDINGS if (family, task) != ("nomic_bert", ANSWER.name)]


def measure_encoder(engine: MeasuredEngine, name: str, is_suspect: Callable[[str], bool]) -> FamilyTable:
    """The table of a name such as "bert:embed". Raises EngineError."""
    family, _, task = name.partition(":")
    entry, record, declared = encoder_seeds()[family], Record(), text_family(family)
    layout: Values = {"task": task, "body": declared.bodies[0]}
    if task == EMBED.name:
        layout = {"task": task, "body": "", "modules": _MODULES, POOLING: _pooling(_FLAGS[0])}
    config = {**entry["config"], "architectures": _classes(family, _ENDINGS[task]), LAYOUT: layout}
    if task in (CLASSIFY.name, TAG.name):
        config["id2label"] = _labels(5)
    error = _Encoder(engine, Trials(engine, record, is_suspect), Seed(config, entry["changes"])).measure()
    return finished(record, error, set(declared.defaults))


def _classes(family: str, ending: str) -> list[str]:
    return [encoder_seeds()[family]["config"]["architectures"][0].removesuffix("Model") + ending]


def _labels(count: int) -> dict[str, str]:
    return {str(each): f"LABEL_{each}" for each in range(count)}


def _pooling(flag: str) -> Values:
    return {"word_embedding_dimension": _WIDTH, **{f"pooling_mode_{each}": each == flag for each in _FLAGS}}


class _Encoder(FamilyTrials):
    def _bases(self) -> Iterator[Values]:
        """The spelling of transformers 4 comes first."""
        if self._ropes:
            yield changes.applied(self._seed.config, [self._ropes.spelled(newer=False)])
        yield self._seed.config
        yield {**self._seed.config, "position_embedding_type": "absolute"}  # transformers 5 no longer saves it

    def _added_keys(self, base: Tiny) -> Iterator[Change]:
        if base.task in (CLASSIFY.name, TAG.name):
            yield {("id2label",): _labels(1)}
            yield {("id2label",): ABSENT}
        if base.task == CLASSIFY.name:
            yield {("sbert_ce_default_activation_function",): "torch.nn.modules.linear.Identity"}
        activations = changes.activations(self._record.read(base).settings) if self._engine.quick else ()
        yield from (dict.fromkeys(each, "gelu_new") for each in activations)
        family = base.config["model_type"]
        if base.task == EMBED.name:
            yield {("architectures",): _classes(family, _ENDINGS[FILL.name])}
            yield {("architectures",): ABSENT}
        if (own := text_family(family).pretraining) and base.task in (own.name, EMBED.name):
            yield {("architectures",): _classes(family, "ForPreTraining"), ("id2label",): ABSENT}

    def _layouts(self) -> Iterator[Change]:
        family, task = self._seed.config["model_type"], self._saved.task
        usual: Change = {(LAYOUT, "body"): text_family(family).bodies[0]}
        unused: Change = {(LAYOUT, "unused"): encoder_seeds()[family]["unused"]}
        inner = {name: shape for name, shape in unused[LAYOUT, "unused"].items() if "pooler" in name or "_ids" in name}
        yield {(LAYOUT, "body"): self._saved.layout["body"], (LAYOUT, "unused"): inner}
        if task == EMBED.name:
            yield usual | {(LAYOUT, "unused"): inner}
            yield usual | unused | {(LAYOUT, "masks"): True}
            yield {(LAYOUT, POOLING): _pooling(_FLAGS[1])}
            yield {(LAYOUT, "modules"): _MODULES[:2]}
            yield {(LAYOUT, "modules"): ABSENT, (LAYOUT, POOLING): ABSENT}
        if task == FILL.name:
            yield unused
        if family == "bert":
            yield usual | {(LAYOUT, "legacy"): True}
