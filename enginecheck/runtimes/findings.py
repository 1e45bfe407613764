"""A checkpoint's findings on one runtime: every fault, the needs that it does not meet, its reading and its rules."""

from enginecheck.examine.needs import is_need
from enginecheck.refusals import Findings, Notice, Refusal
from enginecheck.runtimes.runtime import Runtime


def findings_on(runtime: Runtime) -> Findings:
    """Everything but what the target's lists lack."""
    given, found = runtime.accounted, Findings()

    def answered(finding: Refusal | Notice) -> bool:
        answer = runtime.answers(finding) if is_need(finding) else None
        # Without a program, nothing shows that the engine computes this model, so some refusal must stand.
        if answer is None or (isinstance(finding, Refusal) and not (runtime.examined.plan or answer.refusals)):
            return False
        found.extend(answer)
        return True

    for refusal in given.refusals:
        if not answered(refusal):
            found.refuse(refusal)
    for notices, standing in ((given.warnings, found.warnings), (given.notes, found.notes)):
        for notice in notices:
            if not answered(notice):
                standing.append(notice)
    if type(runtime).reads is not Runtime.reads:
        from enginecheck.runtimes.trials import compare_with_remedies

        found.extend(compare_with_remedies(runtime))
    found.extend(runtime.rules())
    return found
