"""The target `llama.cpp`: whether it loads a GGUF, and whether conversion keeps a safetensors model."""

from enginecheck.checks.verdict import Examined
from enginecheck.lowering import Target
from enginecheck.refusals import Findings


def judge(examined: Examined, target: Target, listed: Findings) -> Findings:
    """All findings: those of the target's lists, the checkpoint's own that llama.cpp shares, and llama.cpp's."""
    found = Findings()
    found.extend(listed)
    found.extend(examined.findings)
    if examined.checkpoint.container == "gguf":
        from enginecheck.checks.llamacpp.loading import judge_file

        return judge_file(examined, target, found)
    from enginecheck.checks.llamacpp.conversion import judge_conversion

    return judge_conversion(examined, found)
