"""The target `llama.cpp`: whether it loads a GGUF, and whether conversion keeps a safetensors model."""

from dataclasses import replace

from enginecheck.examine.examined import Examined
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.admission import limit_refusals
from enginecheck.refusals import Findings


def judge(examined: Examined, target: Target, listed: Findings) -> Findings:
    """All findings: those of the target's lists, the checkpoint's own that llama.cpp shares, and llama.cpp's."""
    found = Findings()
    found.extend(listed)
    found.extend(examined.findings)
    target = _within_own_lists(examined, target, found)
    if examined.checkpoint.container == "gguf":
        from enginecheck.runtimes.llamacpp.loading import judge_file

        return judge_file(examined, target, found)
    from enginecheck.runtimes.llamacpp.conversion import judge_conversion

    return judge_conversion(examined, found)


def _within_own_lists(examined: Examined, target: Target, found: Findings) -> Target:
    """A user's target can narrow llama.cpp's formats and limits, and cannot widen them."""
    own = load_target("llama.cpp")
    if examined.plan:
        found.refusals += limit_refusals(examined.plan.steps, own, examined.plan.context)
    return replace(target, formats={role: names & own.formats[role] for role, names in target.formats.items()})
