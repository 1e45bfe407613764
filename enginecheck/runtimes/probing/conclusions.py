"""From trials to findings: what the engine gets wrong, from which real length, and what only the twin's size caused."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from enginecheck.refusals import Findings, Program
from enginecheck.runtimes.probing.agreement import is_coarse
from enginecheck.runtimes.probing.edits import (
    ACTIVATION,
    LENGTH,
    ROPE_TYPE,
    Edit,
    in_words,
    leaves,
    setting,
    value_at,
)
from enginecheck.runtimes.probing.experiments import Guess, find_cause
from enginecheck.runtimes.probing.process import EngineProcess
from enginecheck.runtimes.probing.respelling import added, working_respelling
from enginecheck.runtimes.probing.subjects import UNVERIFIED, Subject
from enginecheck.runtimes.probing.trials import Trial
from enginecheck.runtimes.probing.weak_keys import unread_keys
from enginecheck.writer.drafts import REMOVE

_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python")
_MOST_SAID = 400  # characters of an engine's error
_MOST_STRAY = 12  # keys that are taken from the engine one by one


class Probe:
    """Probes one subject. `trial` is the one that the findings rest on."""

    def __init__(self, engine: EngineProcess, subject: Subject) -> None:
        self.findings, self._engine, self._subject = Findings(), engine, subject
        first = Trial(engine, subject)
        if not first.seen and (wider := subject.with_real_heads()) and (again := Trial(engine, wider)).seen:
            first, self._subject = again, wider
        self.trial = first
        self._name = f"{engine.runner.name} {first.answer.version}".strip()
        if first.agrees():
            self._accept_first(first)
        else:
            self._investigate(first)

    def _investigate(self, first: Trial) -> None:
        subject = first.subject
        cause = find_cause(first) if first.seen else None
        if cause and (near := tuple(filter(self._is_near, cause))):
            for edit in near:
                self.findings.note("probe.near", f"{self._says(edit)}. That is within the rounding of 16 bits")
            subject.near, cause = near, tuple(each for each in cause if each not in near)
            if not cause and first.agrees():
                return self._accept_first(first)
        harmful = [each for each in cause or () if self._is_harmful(each)]
        if any(each.path not in subject.changed and self._length(each) == 1 for each in harmful):
            return self._refuse(first, cause)
        if not cause and first.seen and subject.routed and self._was_a_tie(first):
            return self._accept(self.trial)
        if not (real := subject.unshrunk([each.path for each in cause or ()])):
            if cause and not harmful and first.agrees(cause):
                return self._excuse(first, cause, assumed=cause)
            return self._refuse(first, cause)
        second = Trial(self._engine, real)
        if not second.agrees():
            if harmful or not second.seen:
                return self._refuse(first, cause)
            return self._refuse(second, find_cause(second))
        # The second twin clears the engine of a cause only if that cause would have shown in it.
        if harmful and second.agrees([each._replace(value=each.real) for each in harmful]):
            return self._refuse(first, cause)
        threshold = min(subject.thresholds(), default=subject.context)
        if real.complete or (first.seen and ((cause and not harmful) or threshold >= subject.context)):
            return self._excuse(second, cause or ())
        if first.seen:
            return self._refuse(first, cause, threshold + 1)
        self._cannot_tell(f"{self._name} loads no twin short enough to pass {threshold:,} tokens", None)

    def _was_a_tie(self, first: Trial) -> bool:
        """Two experts' scores may tie within float32's rounding. With other ids, they do not."""
        if is_coarse(first.tolerance):
            return False
        subject, ids = first.subject, first.subject.ids
        subject.ids = ids[::-1]
        if (again := Trial(self._engine, subject)).agrees():
            self.trial = again
        else:
            subject.ids = ids
        return self.trial is again

    def _accept_first(self, first: Trial) -> None:
        self._accept(first)
        self._try_absent_lengths()

    def _accept(self, trial: Trial, assumed: Guess = ()) -> None:
        """The twin agrees. That leaves the keys which it cannot show."""
        self.trial = trial
        for edit, outcome in unread_keys(trial, assumed):
            if outcome == "same":
                self.findings.note("probe.same-value", f"{self._says(edit)}, which is the same", edit.key)
            elif outcome == "unclear":
                why = f"{self._name} ignores {edit.key}, and its rounding hides whether its own value is the same"
                self._cannot_tell(why, edit.key)
            else:
                default = trial.subject.defaults().get(edit.path)
                self._blame(edit, added({edit.path: default}) if edit.value is REMOVE else None)

    def _try_absent_lengths(self) -> None:
        """The twin states a short window even where the source states none, and so hides the engine's default."""
        subject = self._subject
        hidden = [path for path in subject.changed if LENGTH.search(path[-1]) and not subject.is_stated(path)]
        lengths = {each for each in subject.thresholds() if each < subject.context}
        if not (hidden := [path for path in hidden if subject.defaults().get(path) in lengths]):
            return
        real, key = subject.unshrunk(), ".".join(hidden[0])
        remedy = added({path: subject.defaults()[path] for path in hidden})
        if not real or not real.complete:
            self._cannot_tell(f"the config has no {key}, and {self._name}'s default was not measured", key, remedy)
        elif not (trial := Trial(self._engine, real)).agrees():
            self.trial = trial
            self._blame(Edit(hidden[0]), remedy, min(lengths) + 1)

    def _excuse(self, trial: Trial, cause: Guess, assumed: Guess = ()) -> None:
        late = [each for each in cause if (self._length(each) or 0) > self._subject.context]
        for edit in late:
            message = f"{self._says(edit)}. That matters from {self._length(edit):,} tokens, beyond the context"
            self.findings.note("probe.beyond-context", message, edit.key)
        if not late:
            keys = ", ".join(each.key for each in cause) or "sizes and lengths"
            message = f"{self._name} differs only for a shrunken twin, and not with the real {keys} in this context"
            self.findings.note("probe.shrunken", message)
        self._accept(trial, assumed)

    def _refuse(self, trial: Trial, cause: Guess | None, length: int | None = None) -> None:
        self.trial = trial
        if not trial.seen:
            said = " ".join(str(trial.answer.error).replace(str(trial.subject.path), "TWIN").split())
            said = said if len(said) <= _MOST_SAID else f"{said[:_MOST_SAID]}..."
            why = f"{self._name} will not {trial.answer.stage} it: {said}"
            self.findings.refuse(Program(why, code="probe.unloadable", advice=working_respelling(trial) or ""))
        elif harmful := [each for each in cause or () if self._is_harmful(each)]:
            remedy = working_respelling(trial, tuple(harmful))
            for edit in harmful:
                self._blame(edit, remedy)
        elif absent := self._absent_key(trial):
            self._blame(Edit(absent.path), f"{added({absent.path: absent.value})} With that, the twin agrees.")
        elif key := self._stray_key(trial):
            why = f"{self._name} acts on {key}, which {trial.subject.reference} does not read for this model"
            self.findings.refuse(Program(why, code="probe.stray-key", key=key))
        elif trial.agrees(cause or (), decoding=False):
            why = f"{self._name} is right in one pass, but its cached decoding is off by {trial.error():.2g}"
            self.findings.refuse(_from_length(Program(why, code="probe.decoding"), length))
        else:
            error = trial.error()
            how = f"are off by {error:.2g} of their spread" if np.isfinite(error) else "are not finite"
            why = f"{self._name} computes another model: its logits {how}, and no change of a key reproduces them"
            self.findings.refuse(_from_length(Program(why, code="probe.unexplained"), length))

    def _absent_key(self, trial: Trial) -> Edit | None:
        """A key that the config leaves out, and with whose default, stated, the engine agrees."""
        subject, plain = trial.subject, trial.subject.program(())

        def mends(edits: Sequence[Edit]) -> bool:
            return Trial(self._engine, subject, subject.variant(edits)).agrees()

        defaults = [setting(*each) for each in subject.defaults().items() if each[1] is not None]
        absent = [each for each in defaults if value_at(subject.config, each.path) is REMOVE]
        absent = [each for each in absent if subject.program([each]) == plain]
        return next((each for each in absent if mends([each])), None) if absent and mends(absent) else None

    def _stray_key(self, trial: Trial) -> str | None:
        """A key that is nothing to the reference, and without which the engine agrees."""
        subject, plain = trial.subject, trial.subject.program(())
        given = [path for path, value in leaves(subject.config) if value is not None and path not in subject.changed]
        stray = [Edit(path) for path in given if subject.program([Edit(path)]) == plain]
        stray.sort(key=lambda each: each.path in subject.defaults())
        for edit in stray[:_MOST_STRAY]:
            if Trial(self._engine, subject, subject.variant([edit])).agrees():
                return edit.key
        return None

    def _blame(self, edit: Edit, remedy: str | None, length: int | None = None) -> None:
        length = length or self._length(edit)
        code = "probe.ignored-key" if edit.kind == "key" else "probe.other-model"
        refusal = Program(self._says(edit), code=code, key=edit.key if edit.kind == "key" else None)
        refusal = _from_length(refusal, length or 1)
        self.findings.refuse(replace(refusal, advice=f"{remedy} {refusal.advice}".strip()) if remedy else refusal)

    def _cannot_tell(self, why: str, key: str | None, remedy: str = "") -> None:
        self.findings.refuse(Program(why, code=UNVERIFIED, key=key, advice=remedy))

    def _length(self, edit: Edit) -> int | None:
        return self._subject.matters_from([edit])

    def _is_harmful(self, edit: Edit) -> bool:
        return not self._is_near(edit) and (self._length(edit) or np.inf) <= self._subject.context

    def _is_near(self, edit: Edit) -> bool:
        """A rounded constant; or the exact GELU for its tanh form, and the reverse."""
        if edit.kind == "rounding":
            return True
        real = value_at(self._subject.real, edit.path)
        real = self._subject.defaults().get(edit.path) if real is REMOVE else real
        return bool(ACTIVATION.search(edit.key)) and edit.real in _GELUS and real in _GELUS

    def _says(self, edit: Edit) -> str:
        if edit.kind == "rounding":
            return f"{self._name} rounds the embedding's scale to bfloat16"
        if edit.kind == "pairs":
            return f"{self._name} pairs rope's values in the other order (halves for neighbours)"
        if edit.kind == "tensors":
            return f"{self._name} leaves out the tensors *.{edit.key}"
        real = value_at(self._subject.real, edit.path)
        used = edit.like or ("a default of its own" if edit.real is REMOVE else in_words(edit.real))
        if edit.like and not isinstance(edit.real, Sequence):
            used += f" ({in_words(edit.real)})"
        if real is REMOVE:
            return f"{self._name} uses {used} for {edit.key}, which the config leaves out"
        if ROPE_TYPE.search(edit.key) and edit.real in ("default", "none"):
            return f"{self._name} ignores {edit.key} ({in_words(real)}) and does not scale rope"
        return f"{self._name} ignores {edit.key} ({in_words(real)}) and uses {used}"


def _from_length(refusal: Program, length: int | None) -> Program:
    if length is None:
        return refusal
    if length == 1:
        return replace(refusal, why=f"{refusal.why}. That matters from the first tokens")
    advice = f"Keep inputs and replies to {length - 1:,} tokens together, and say so with `--context {length - 1}`."
    return replace(refusal, why=f"{refusal.why}. That matters from {length:,} tokens", advice=advice)
