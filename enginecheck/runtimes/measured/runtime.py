"""`MeasuredRuntime`: an engine that is known by the tables of its target. What they do not vouch for is refused."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from enginecheck.examine.examined import Examined
from enginecheck.examine.sizing import held_tensors
from enginecheck.loader.pipeline import MODULES
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.admission import needs
from enginecheck.lowering.family_tables import Measured
from enginecheck.lowering.target import FORMATS
from enginecheck.program.task import GENERATE
from enginecheck.refusals import Findings, Program, Refusal
from enginecheck.refusals.features import features
from enginecheck.refusals.words import listed, shown
from enginecheck.runtimes.measured import effects
from enginecheck.runtimes.measured.drift import MeasuredReading
from enginecheck.runtimes.measured.encoders import LABELS, POOLING, is_encoder, table_name
from enginecheck.runtimes.measured.reading import ReadConfig, Substitution, read_config
from enginecheck.runtimes.measured.settings import (
    ABSENT,
    NO_SCHEME,
    SCHEME,
    TOGETHER,
    USUAL_VOCABULARY,
    Setting,
    exact_name,
    is_idle_limit,
    is_read,
    quantisation,
    tensor_names,
    value_at,
    with_value,
)
from enginecheck.runtimes.runtime import ReadError, Reading, Runtime

UNMEASURED = "target.unmeasured"
ANOTHER_MODEL = "it computes another model"

EXACT_GELUS = ("gelu", "gelu_python")
GELUS = (*EXACT_GELUS, "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_VERIFY = "Compare that engine's output with `enginecheck verify SOURCE --logits FILE`."
_WRITE_OUT = "Set `KEY` to `VALUE` in config.json. `enginecheck fix SOURCE -t TARGET -o OUT` writes a copy that has it."


class MeasuredRuntime(Runtime):
    """`table` is None for a family that the target says nothing of."""

    def __init__(self, examined: Examined, target: Target) -> None:
        super().__init__(examined, target)
        self.engine = target.measured or Measured(target.runtime)
        family, task = examined.traced.family, examined.traced.task
        name = table_name(family, task.name) if family and task and is_encoder(examined) else family
        self.table = target.families.of(examined.checkpoint.container, name)
        reads = self.table.reads if self.table else ()
        self.classes = [name.partition("=")[2] for name in reads if name.startswith("architectures=")]

    def tasks(self) -> frozenset[str]:
        """An encoder's table says nothing of another family, nor of a decoder with the same head."""
        return self.target.tasks if self.table and is_encoder(self.examined) else self.target.tasks & {GENERATE.name}

    def unchecked(self) -> list[str]:
        """Encoders were given token ids."""
        has_modules = self.read and self.examined.checkpoint.pipeline and is_encoder(self.examined)
        return ["sentence-transformers' prompts and length limit"] if has_modules else []

    def lists(self) -> Target:
        """What the builtin engine lacks, this one may have. `rules` refuses that as unmeasured, and not as lacking."""
        builtin, target = load_target("builtin"), self.target
        formats = {role: own | (FORMATS - builtin.formats[role]) for role, own in target.formats.items()}
        return replace(target, features=target.features | (features().keys() - builtin.features), formats=formats)

    @cached_property
    def read(self) -> ReadConfig | None:
        """The config as the engine reads it, and each substitution that led there. None if that is not known."""
        if not (self.table and self.table.reads and self.examined.plan) or self.table.unsupported:
            return None
        return read_config(self.examined, self.table, {*self.engine.asks, *self.table.asks})

    def reads(self) -> Reading | None:
        """The checkpoint under the config that the engine reads."""
        if self.table and self.table.unsupported and self.examined.plan:
            why = f"{self.engine} does not have the family {self.examined.traced.family}: {self.table.unsupported}"
            raise ReadError(
                Program(why, code="target.unsupported").with_placeholders(ENGINE=self.engine.engine or None)
            )
        if not (read := self.read):
            return None
        config, failures = read.config, list(self._failures())
        for each in filter(self._is_near, read.substitutions):
            config = with_value(config, each.setting.path, value_at(self.examined.checkpoint.config, each.setting.path))
        if config == self.examined.checkpoint.config and not failures:
            return None
        return MeasuredReading(self.examined, read._replace(config=config), str(self.engine), failures)

    def rules(self) -> Findings:
        """What was not measured, and on which engine the rest was."""
        found, table = Findings(), self.table
        if self.engine.version:
            device = f", on the {self.engine.device.upper()}" * bool(self.engine.device)
            found.note("target.measured", f"{self.target.name} was measured on {self.engine}{device}")
        if not self.examined.plan or (table and table.unsupported):
            return found
        if not (table and self.read):
            container = " in GGUF" * (self.examined.checkpoint.container == "gguf")
            detail = table.unmeasured if table else ""
            found.refuse(self.unmeasured(f"the family {self.examined.traced.family}{container}", detail=detail))
            return found
        found.refusals += self.unmeasured_storage()
        found.refusals += self._unmeasured_settings() or self._unmeasured_variants()
        found.refusals += self._unmeasured_tensors()
        for each in filter(self._is_near, self.read.substitutions):
            message = (
                f"{self.engine} uses {each.value} for {each.setting.where}, which differs by less than 16 bits round"
            )
            found.note("target.near", message, each.setting.where)
        return found

    def unmeasured(self, what: str, key: str | None = None, detail: str = "") -> Refusal:
        """The refusal of something that no measurement vouches for."""
        advice = _VERIFY if is_encoder(self.examined) else ""  # there is no twin to probe
        why = f"{what} was not measured on {self.engine}"
        refusal = Program(why, code=UNMEASURED, key=key, detail=detail, advice=advice)
        return refusal.with_placeholders(ENGINE=self.engine.engine or None)

    def unmeasured_storage(self) -> list[Refusal]:
        """The formats and quantisation schemes that the engine was not run on."""
        checkpoint = self.examined.checkpoint
        measured = self.engine.gguf_formats if checkpoint.container == "gguf" else self.engine.formats
        if (scheme := quantisation(checkpoint.config or {})).value != NO_SCHEME:
            if not (self.table and scheme.name in self.table.reads):
                return [self.unmeasured(f"quantisation by {shown(scheme.value)}", scheme.where)]
            measured += (scheme.value.upper(),)
        return self.unmeasured_formats(measured)

    def unmeasured_formats(self, measured: tuple[str, ...]) -> list[Refusal]:
        """The formats of the model's weights that are not among the `measured` ones."""
        traced = self.examined.traced
        infos = map(held_tensors(self.examined).get, traced.graph.weights if traced.graph else ())
        others = sorted({info.format for info in infos if info}.difference(measured))
        return [self.unmeasured(f"the format {each}") for each in others if not each.startswith("?")]

    def _is_near(self, made: Substitution) -> bool:
        """The exact GELU in the place of its tanh form, or the reverse."""
        checkpoint = self.examined.checkpoint
        if made.value not in GELUS:
            return False
        own = effects.value_in_effect(checkpoint, checkpoint.config or {}, made.setting.path)
        return own in GELUS and (own in EXACT_GELUS) != (made.value in EXACT_GELUS)

    def _is_vouched(self, setting: Setting) -> bool:
        """The last two tests trace the model again, and are needed only now and then."""
        assert self.table and self.read and self.examined.plan
        table, examined, config = self.table, self.examined, self.read.config
        if setting.key == SCHEME and setting.value != NO_SCHEME:
            return True  # `unmeasured_storage` judges it
        names = {setting.name, exact_name(setting, value_at(config, setting.path))}
        if (
            setting.key.endswith(("head_dim", "_length"))
            and setting.value == "derived"
            and setting.name not in table.fails
        ):
            names.add(setting.key)
        if setting.value == USUAL_VOCABULARY:
            names.add(f"{setting.key}=absent")
        if names.intersection(table.reads):
            return True
        if names.intersection(table.accepts):
            if not is_read(examined, setting):
                return True
            if is_idle_limit(setting, self.examined.plan.graph) or not effects.has_effect(
                examined, config, setting.path
            ):
                return True
        stated = value_at(config, setting.path) not in (ABSENT, None) and not setting.structural
        return stated and f"{setting.key}=default" in table.reads and effects.is_default(examined, config, setting.path)

    @cached_property
    def _doubtful(self) -> list[Setting]:
        return [each for each in self.read.settings if not self._is_vouched(each)] if self.read else []

    @cached_property
    def _failing(self) -> list[tuple[list[Setting], str]]:
        """The entries of `fails` that apply, each with its settings and its error."""
        assert self.table and self.read
        given, found = {each.name: each for each in self.read.settings}, []
        for names, error in self.table.fails.items():
            own = [given[name] for name in names.split(TOGETHER) if name in given]
            if not own or not self._has_tensors([name for name in names.split(TOGETHER) if name not in given]):
                continue
            if not self._is_consistent(own) if TOGETHER in names else own[0] in self._doubtful:
                found.append((own, error))
        return found

    def _failures(self) -> Iterator[Refusal]:
        assert self.table
        failing: list[tuple[str, str | None, str]] = [
            (" together with ".join(map(self._in_words, own)), own[0].where, error) for own, error in self._failing
        ]
        if names := sorted(self._other_tensors.intersection(self.table.fails)):
            failing.append((f"tensors named {listed(names, 2)}", None, self.table.fails[names[0]]))
        for what, key, error in failing:
            if error == ANOTHER_MODEL:
                yield Program(f"{self.engine} computes another model with {what}", code="target.drift", key=key)
            else:
                why = f"{self.engine} stops at {what}"
                yield Program(why, code="target.unloadable", key=key, detail=f"a tiny one gave {error}")

    def _is_consistent(self, together: list[Setting]) -> bool:
        """A period and a list of layers were tried where they contradict each other, and here they do not."""
        assert self.read
        config = self.read.config
        lists = [each.path for each in together if isinstance(value_at(config, each.path), list)]
        has_period = any(each.key.endswith(("_interval", "_pattern", "_step")) for each in together)
        return has_period and any(effects.is_default(self.examined, config, path) for path in lists)

    def _has_tensors(self, names: list[str]) -> bool:
        return all("=" not in name and name in self._tensors for name in names)

    @cached_property
    def _tensors(self) -> set[str]:
        return tensor_names(self.examined)

    @property
    def _other_tensors(self) -> set[str]:
        return self._tensors.difference(self.table.tensors if self.table else ())

    def _unmeasured_settings(self) -> list[Refusal]:
        assert self.table and self.read
        found, checkpoint = [], self.examined.checkpoint
        failing = [each.path for own, _ in self._failing for each in own]
        refused: list[tuple[str, ...]] = []
        for setting in self._doubtful:
            if any(setting.path[: len(each)] == each for each in (*failing, *refused)):
                continue  # the keys of a block that is refused whole
            refused.append(setting.path)
            refusal = self.unmeasured(self._in_words(setting), setting.where)
            default = effects.value_in_effect(checkpoint, self.read.config, setting.path)
            if (
                setting.value == "absent"
                and type(default) in (int, float)
                and setting.key.split()[0] in self.table.reads
            ):
                refusal = replace(refusal, advice=_WRITE_OUT).with_placeholders(VALUE=json.dumps(default))
            found.append(refusal)
        return found

    def _unmeasured_variants(self) -> list[Refusal]:
        """Settings that are each vouched for may together make a model that was never measured."""
        assert self.table and self.examined.plan
        needed = {need.code: need for step in self.examined.plan.steps for need in needs(step.unit)}
        near = self.read and any(map(self._is_near, self.read.substitutions))
        others = [code for code in needed if code not in self.table.variants and not (near and ".gelu" in code)]
        if not others or self._is_refused_already():
            return []
        words = listed([features()[code].what.format(needed[code].figure) for code in others], 3)
        return [self.unmeasured(f"{self.examined.traced.family} with {words}")]

    def _unmeasured_tensors(self) -> list[Refusal]:
        others = sorted(self._other_tensors)
        if not others or self._is_refused_already():
            return []
        return [self.unmeasured(f"{self.examined.traced.family} with tensors named {listed(others, 2)}")]

    def _is_refused_already(self) -> bool:
        """Whether the engine is known to fail, so that what it never got to compute goes without saying."""
        from enginecheck.runtimes.comparing import compare_reading

        return bool(compare_reading(self).findings.refusals)

    def _in_words(self, setting: Setting) -> str:
        assert self.read
        value, last = value_at(self.read.config, setting.path), setting.key.rpartition(".")[2]
        if setting.key == SCHEME:
            return f"{self.examined.traced.family} without quantisation"
        if setting.key == MODULES:
            return f"a folder without {MODULES}" if setting.value == "absent" else f"the modules {shown(setting.value)}"
        if setting.key in (LABELS, POOLING) and setting.structural:
            return f"the {setting.key} ({shown(setting.value)})"
        if setting.key == "infinity":
            return f"a {setting.where} with transformers 5's spelling of infinity"
        if setting.key == "tied head":
            return "a tied head that is stored"
        if setting.value == "overridden":
            return f"a {setting.where} that the other spelling of rope overrides"
        if isinstance(value, dict) and last in ("type", "rope_type"):
            return f"a {setting.where} whose {last} is {setting.value}"
        if value is ABSENT and " and " not in setting.value:
            return f"a config without {setting.where}"
        if setting.value in ("", "derived", "heads", "negative", "alone", "list"):
            return f"{setting.where} = {shown(json.dumps(value, default=list), 40)}"
        return f"{setting.where} = {shown(setting.value)}"
