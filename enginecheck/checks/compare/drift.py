"""The gate for a fine-tune: it may add tokens and untie its head, and must otherwise be its base's function."""

from enginecheck.checks.compare.diffing import compare, faults
from enginecheck.checks.verdict import Examined
from enginecheck.refusals import Findings, Program
from enginecheck.refusals.comparison import Difference


def drift(tuned: Examined, base: Examined, context: int | None) -> Findings:
    """A refusal for each difference from the base that fine-tuning does not explain."""
    findings = Findings()
    compared = compare(base, tuned, context)
    findings.notes += compared.notes
    own_faults = {str(fault) for fault in faults(tuned)}  # which the verdict has already
    for each in compared.differences:
        key = next(iter(each.keys), None)
        words = f"{each.what}: {each.b}, and in the base {each.a}"
        if _expected(each):
            findings.note("base.expected", words, key)
        elif each.b not in own_faults:
            findings.refuse(Program(words, code="base.drift", key=key))
    return findings


def _expected(difference: Difference) -> bool:
    if difference.code == "diff.vocabulary-size":
        return int(difference.b) > int(difference.a)
    return difference.code == "diff.added-tokens" or (difference.code == "diff.tying" and "tied" in difference.a)
