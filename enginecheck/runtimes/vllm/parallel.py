"""What keeps vLLM from sharing a model among some devices."""

from collections.abc import Iterator
from math import gcd

from enginecheck.lowering.units.ffn import Experts
from enginecheck.refusals import Program, Refusal
from enginecheck.runtimes.sizing import padded
from enginecheck.runtimes.vllm.model import VllmModel
from enginecheck.runtimes.vllm.splits import Split

MOST_DEVICES = 64
_VOCABULARY_PADDING = 64
_SMALLEST_GROUP = 32  # into which GPTQ, AWQ and FP8 cut the groups of experts
_AN_EXPERT_A_DEVICE = (
    *("ernie4_5_moe", "exaone_moe", "lfm2_moe", "mimo_v2_flash", "minimax_m2", "qwen2_moe", "qwen3_moe"),
    *("qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe"),
)


def obstacles(model: VllmModel, devices: int) -> list[Refusal]:
    """One refusal for each size that does not divide, with the numbers of devices that would do."""
    reasons = dict.fromkeys(reasons_against(model, devices))
    if not reasons:
        return []
    possible = [str(n) for n in range(1, MOST_DEVICES + 1) if not any(reasons_against(model, n))]
    advice = f"Check and serve with `--tensor-parallel` set to one of {', '.join(possible)}." if possible else ""
    return [Program(why, code=code, advice=advice) for code, why in reasons]


def reasons_against(model: VllmModel, devices: int) -> Iterator[tuple[str, str]]:
    """Codes and messages. A size that does not divide hides what would be wrong with its groups."""
    for split in (split for fused in model.splits for split in fused):
        if not split.divides(devices):
            yield "vllm.split", f"{devices} devices cannot share {split.pieces:,} {split.what}"
        elif why := _cut_group(model, split, devices):
            yield "vllm.group-split", why
    if (vocabulary := model.examined.traced.vocabulary) and padded(vocabulary, _VOCABULARY_PADDING) % devices:
        yield "vllm.split", f"{devices} devices cannot share a vocabulary of {vocabulary:,}, even when it is padded"
    if model.family in _AN_EXPERT_A_DEVICE:
        for count in {unit.router.width for unit in model.plan.units if isinstance(unit, Experts)}:
            if count < devices:
                yield "vllm.split", f"{devices} devices are more than the {count} experts"


def _cut_group(model: VllmModel, split: Split, devices: int) -> str | None:
    layout = model.layouts.get(split.names[0])
    if not layout or model.method == "mxfp4" or split.ways(devices) == 1:  # the experts of gpt_oss are padded
        return None
    if model.family == "mimo_v2_flash" and split.what == "KV heads":  # its blocks start anew at each head
        return None
    group, part = layout.tile[split.axis == "inputs"], split.part(devices)
    if split.weight.rank > 2 and model.method in ("gptq", "awq", "fp8") and gcd(group, part) >= _SMALLEST_GROUP:
        return None
    if not group or part % group == 0:
        return None
    tile = "block" if layout.tile[0] > 1 else "group"
    share = f"{part:,} {split.axis} of a matrix for its {split.what}"
    return f"each of {devices} devices gets {share}, which is no multiple of {layout.format}'s {tile} of {group}"
