"""The runtime `vllm`: what was measured on its model code, and the rules that it has for GPUs."""

from functools import cached_property

from enginecheck.examine.examined import Examined
from enginecheck.examine.needs import ROUNDING
from enginecheck.lowering import Target
from enginecheck.lowering.family_tables import FamilyTable
from enginecheck.refusals import Findings, Notice, Refusal
from enginecheck.runtimes.measured.encoders import is_encoder
from enginecheck.runtimes.measured.runtime import MeasuredRuntime
from enginecheck.runtimes.runtime import Reading
from enginecheck.runtimes.vllm import rules
from enginecheck.runtimes.vllm.model import VllmModel
from enginecheck.runtimes.vllm.pinned import VLLM

_TUNES_ABOVE = 32768


class VllmRuntime(MeasuredRuntime):
    """The splits among devices are held in memory.py, since the fewest devices depend on them."""

    def __init__(self, examined: Examined, target: Target) -> None:
        super().__init__(examined, target)
        self._is_gguf = examined.checkpoint.container == "gguf"
        self._model = VllmModel(examined, examined.plan) if examined.plan and not self._is_gguf else None
        context = (examined.plan.context or 0) if examined.plan else 0
        if str(examined.traced.family).startswith("llama4") and context > _TUNES_ABOVE:
            why = f"it tunes the attention's temperature only at a context above {_TUNES_ABOVE:,}, unlike a tiny one's"
            self.table = FamilyTable(unmeasured=why)

    def answers(self, need: Refusal | Notice) -> Findings | None:
        """A scheme that the builtin engine cannot decode is judged by `rules`, which accounts for its tensors."""
        if need.code == "quant.scheme" and self._model and need.key == self._model.block[0]:
            return Findings()
        return Findings() if need.code in ROUNDING else super().answers(need)

    def reads(self) -> Reading | None:
        """Nothing is read of a model that vLLM has no class for."""
        return None if self._no_class else super().reads()

    def rules(self) -> Findings:
        """Its classes, contexts, heads and schemes, and then what was not measured."""
        if self._no_class:
            return Findings([self._no_class])
        found = super().rules()
        if model := self._model:
            rules.judge_model(model, found)
            if model.block[1] or model.layouts:
                from enginecheck.runtimes.vllm.schemes import scheme_refusals

                found.refusals += scheme_refusals(model)
            found.note(
                "vllm.read-not-run",
                f"schemes and head sizes are held to the GPU rules of {VLLM}, which were read, not run",
            )
        return found

    def unchecked(self) -> list[str]:
        """What only a named GPU decides."""
        if not self._model or self._no_class:
            return []
        return ["the GPU's capability (--gpu)"] * (self._model.capability is None)

    def unmeasured_storage(self) -> list[Refusal]:
        """A declared scheme has rules instead."""
        return [] if self._model and (self._model.block[1] or self._model.layouts) else super().unmeasured_storage()

    @cached_property
    def _no_class(self) -> Refusal | None:
        """An encoder's class is a setting of its table."""
        return rules.class_refusal(self.examined) if self.examined.plan and not is_encoder(self.examined) else None


create = VllmRuntime
