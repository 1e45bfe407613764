"""The KL divergence of the server's logprobs from the checkpoint's, and whether rounding explains it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from enginecheck.compare.endpoint.forcing import Forced, Logprobs, replay
from enginecheck.compare.metrics import Divergence, kl_divergence, relative_error
from enginecheck.engine.engine import Engine
from enginecheck.refusals.verification import MAX_KL, PromptDivergence, ServerCheck

LOGPROBS = "endpoint.logprobs"

FEWEST_POSITIONS = 64
FEWEST_LISTED = 5
# The measurements behind these two are in fixtures/engines/README.md.
ROUNDING_MARGIN = 1.1  # times the divergence of the checkpoint's own 4-bit copy
UNEVEN = 5.0  # rounding affects all prompts alike: one kind may be so many times as far off as the nearest
_LEAST_MASS = 1e-4  # below it, what a list leaves to the other tokens is the error of its own digits


class Judged(NamedTuple):
    """The check, the figures over all positions, and their limit."""

    check: ServerCheck
    figures: Divergence
    max_kl: float | None
    by_prompt: tuple[PromptDivergence, ...] = ()


def listed_kl(want: Logprobs, got: Logprobs, renormalise: bool) -> float:
    """KL(want ‖ got) over the listed tokens, with all others as one more: a lower bound of the whole divergence.

    With `renormalise` it is over the listed tokens alone, which a sampler's top-k or min-p does not change.
    """
    if not len(want):
        return 0.0
    if not renormalise:
        want, got = (np.append(each, math.log(max(1 - np.exp(each).sum(), _LEAST_MASS))) for each in (want, got))
    return kl_divergence(want[None], got[None])


def check_logprobs(
    replies: Sequence[Forced],
    obstacle: str | None,
    renormalise: bool,
    max_kl: float | None,
    four_bit_engine: Callable[[], Engine],
) -> Judged:
    """Without `max_kl`, a divergence beyond MAX_KL is held against that of `four_bit_engine` on the same text."""
    replies = [each for each in replies if each.positions]
    positions = [position for each in replies for position in each.positions]
    listed = float(np.median([len(each.ids) for each in positions])) if positions else 0
    if not positions or (renormalise and listed < 2):
        why = "the server gives logprobs only after sampling, for one token" if positions else obstacle
        why = why or "none of the server's tokens could be identified in the checkpoint's vocabulary"
        return Judged(ServerCheck(LOGPROBS, "unseen", why), Divergence(math.nan, math.nan, math.nan), max_kl)

    def divergences(rows: Sequence[Logprobs]) -> Logprobs:
        return np.array([listed_kl(each.ours, row, renormalise) for each, row in zip(positions, rows, strict=True)])

    kl = divergences([each.theirs for each in positions])
    ours, theirs = (
        np.concatenate(side) for side in zip(*((each.ours, each.theirs) for each in positions), strict=True)
    )
    top1 = float(np.mean([each.ids[:1] == [each.our_best] for each in positions]))
    figures = Divergence(float(kl.mean()), top1, relative_error(ours, theirs))
    if not np.isfinite(ours).all():
        return Judged(ServerCheck(LOGPROBS, "failed", "the checkpoint's own logits are not finite"), figures, max_kl)
    kinds = np.array([each.kind for each in replies for _ in each.positions])
    groups = {str(kind): kinds == kind for kind in dict.fromkeys(kinds)}
    limit, rounded = MAX_KL if max_kl is None else max_kl, None
    if max_kl is None and any(kl[rows].mean() > MAX_KL for rows in groups.values()):
        with four_bit_engine() as engine:
            rounded = divergences([row for each in replies for row in replay(engine, each)])
        limit = max(ROUNDING_MARGIN * float(rounded.mean()), MAX_KL)
    by_prompt = tuple(
        PromptDivergence(
            kind, int(rows.sum()), float(kl[rows].mean()), None if rounded is None else float(rounded[rows].mean())
        )
        for kind, rows in groups.items()
    )
    check = _verdict(by_prompt, figures.kl, limit, None if rounded is None else float(rounded.mean()), max_kl is None)
    if check.status == "passed" and listed < FEWEST_LISTED:
        check = ServerCheck(
            LOGPROBS, "unseen", f"the server lists {listed:g} of the {FEWEST_LISTED} tokens a position that are needed"
        )
    elif check.status == "passed" and len(positions) < FEWEST_POSITIONS:
        why = f"only {len(positions)} of the {FEWEST_POSITIONS} positions that are needed could be compared"
        check = ServerCheck(LOGPROBS, "unseen", f"{why}: {obstacle}" if obstacle else why)
    return Judged(check, figures, limit, by_prompt)


def _verdict(
    groups: Sequence[PromptDivergence], kl: float, limit: float, rounded: float | None, own_limit: bool
) -> ServerCheck:
    if rounded is None:
        if beyond := [each.prompts for each in groups if not each.kl <= limit]:
            return ServerCheck(LOGPROBS, "failed", f"the divergence on {' and '.join(beyond)} is beyond {limit:g}")
        return ServerCheck(LOGPROBS, "passed", "this model, at 8 bits or more" if own_limit else f"within {limit:g}")
    times = f"{kl / rounded:.2g} times as far off as" if rounded else "further off than"
    against = f"{times} the checkpoint rounded to 4 bits"
    if not kl <= limit:
        return ServerCheck(LOGPROBS, "failed", f"another model, or one of under 4 bits: {against}")
    # A few positions can happen to be insensitive to rounding, so no kind is expected to be closer than all together.
    shares = {each: each.kl / max(each.kl_at_4_bits or 0, rounded, MAX_KL) for each in groups}
    worst = max(groups, key=shares.__getitem__)
    others = [each for each in groups if each is not worst]
    if others and worst.kl > MAX_KL:
        usual = sum(shares[each] * each.positions for each in others) / sum(each.positions for each in others)
        if shares[worst] > UNEVEN * usual:
            why = f"another computation on {worst.prompts}: rounding would move the other prompts as much"
            return ServerCheck(LOGPROBS, "failed", why)
    return ServerCheck(LOGPROBS, "passed", f"this model, quantised: {against}")
