"""The gate for a fine-tune: it may add tokens and untie its head, and must otherwise be its base's function."""

from enginecheck.compare.checkpoints import NOT_DEEP, compare, faults
from enginecheck.compare.parts import compare_towers, tower_pairs
from enginecheck.examine.examined import Examined
from enginecheck.examine.waivers import CHANGE, DRIFT
from enginecheck.refusals import Findings, Program
from enginecheck.refusals.comparison import Difference


def drift(tuned: Examined, base: Examined, context: int | None) -> Findings:
    """A refusal for each difference from the base that fine-tuning does not explain.

    What was not compared is added to `tuned.unchecked`.
    """
    findings = Findings()
    compared = compare(base, tuned, context, towers=False)
    findings.notes += [note for note in compared.notes if note.code != "diff.cannot-tell"]
    tuned.unchecked += [
        f"against the base, {what.removesuffix(' (--deep)')}" for what in compared.unchecked if what != NOT_DEEP
    ]
    tuned.unchecked.append("the base's weight values (diff --deep)")
    own_faults = {str(fault) for fault in faults(tuned)}  # which the verdict has already
    for each in compared.differences:
        key = next(iter(each.keys), None)
        words = f"{each.what}: {each.b}, and in the base {each.a}"
        if _expected(each):
            findings.note("base.expected", words, key)
        elif own_faults.isdisjoint((each.a, each.b)):
            findings.refuse(_refusal(each, words, key))
    for theirs, ours in tower_pairs(base, tuned):  # it counts only on the targets that judge a tower
        for each in compare_towers(theirs, ours):
            words = f"{each.what}: {each.b}, and in the base {each.a}"
            ours.findings.refuse(_refusal(each, words, next(iter(each.keys), None)))
    return findings


def _refusal(difference: Difference, words: str, key: str | None) -> Program:
    if difference.code == "diff.fault":  # the two could not be compared, which nobody means
        return Program(words, code=DRIFT, key=key, advice="Check the base alone, with `enginecheck BASE`.")
    return Program(words, code=DRIFT, key=key, placeholders={CHANGE: difference.code})


def _expected(difference: Difference) -> bool:
    if difference.code == "diff.vocabulary-size":
        return int(difference.b) > int(difference.a)
    return difference.code == "diff.added-tokens" or (difference.code == "diff.tying" and "tied" in difference.a)
