"""Reports as JUnit XML: a suite for each target, and a case for each source."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from enginecheck.refusals.formats import gating, text, wording
from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.formats.page import Page
from enginecheck.refusals.report import Report
from enginecheck.refusals.words import visible


def render(outcome: Outcome) -> str:
    """A refusal is a failure, or is skipped if it does not fail; an unreadable source is an error. All is ASCII."""
    root = Element("testsuites", name="enginecheck")
    for target in outcome.targets:
        suite = SubElement(root, "testsuite", name=visible(f"enginecheck {target}"))
        properties = SubElement(suite, "properties")
        for name, value in _properties(outcome).items():
            SubElement(properties, "property", name=name, value=visible(value))
        suite.extend([_case(outcome, report) for report in outcome.reports if report.target == target])
        if skipped := len(suite.findall(".//skipped")):
            suite.set("skipped", str(skipped))
    if closing := str(text.lay_out_run(outcome, Page())):
        SubElement(root[0], "system-out").text = closing
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(len(element.findall(f".//{tag}"))))
    indent(root)
    body = without_commands(tostring(root, "us-ascii").decode(), "&#35;", "&#58;")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _properties(outcome: Outcome) -> dict[str, str]:
    gate, properties = outcome.gate, {"strict": str(outcome.strict).lower()}
    if outcome.is_gated:
        properties |= {"fail-on": ",".join(gate.policy.fail_on), "raise": ",".join(gate.policy.raised)}
    return properties | ({"baseline": gate.baseline.file} if gate.baseline else {})


def _case(outcome: Outcome, report: Report) -> Element:
    case = Element("testcase", classname=visible(f"enginecheck.{report.target}"), name=visible(report.source))
    if report.error is not None:
        detail = SubElement(case, "error", type="unreadable", message=visible(report.error))
    elif failing := [each for each in report.refusals if outcome.fails(report, each)]:
        kinds = ", ".join(dict.fromkeys(refusal.kind for refusal in failing))
        why = wording.CANNOT_JUDGE if wording.cannot_judge(report) else kinds
        detail = SubElement(case, "failure", type="refused", message=f"refused: {why}")
    elif not outcome.passed(report):
        kind = "strict" if gating.failing_notices(outcome, report)[0] else "raised"
        detail = SubElement(case, "failure", type=kind, message=" ".join(gating.remarks(outcome, report)))
    elif report.refusals:
        detail = SubElement(case, "skipped", message=wording.status(outcome, report)[2:])
    else:
        detail = SubElement(case, "system-out")
    detail.text = str(text.lay_out_one(outcome, report, Page()))
    return case
