"""The runtime `mlx`: its target's tables, and its own quantisation, which no twin can hold."""

from dataclasses import replace
from functools import cached_property

from enginecheck.examine.examined import Examined
from enginecheck.loader.formats import mlx
from enginecheck.lowering import Target
from enginecheck.refusals import Refusal
from enginecheck.runtimes.measured.runtime import MeasuredRuntime
from enginecheck.runtimes.measured.settings import tensor_names


class MlxExport(MeasuredRuntime):
    """A checkpoint that mlx-lm quantised. The loader takes only the families whose layout was held to its logits."""

    def unmeasured_storage(self) -> list[Refusal]:
        """mlx-lm stacks experts before it quantises them, so it never wrote any one by one."""
        if any(".experts.*." in name for name in self._tensors):
            return [self.unmeasured("MLX's quantisation with experts that are not stacked")]
        return self.unmeasured_formats((*self.engine.formats, mlx.NAME))

    @cached_property
    def _tensors(self) -> set[str]:
        """The tables have the publishers' names, so they say nothing of those that are mlx-lm's own."""
        traced, renamed = self.examined.traced, self.examined.checkpoint.stored_names
        kept = {name: info for name, info in traced.tensors.items() if info.name not in renamed}
        return tensor_names(replace(self.examined, traced=replace(traced, tensors=kept)))


def create(examined: Examined, target: Target) -> MeasuredRuntime:
    """The runtime for one checkpoint."""
    return (MlxExport if examined.checkpoint.mlx else MeasuredRuntime)(examined, target)
