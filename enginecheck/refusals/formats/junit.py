"""Reports as JUnit XML: a suite for each target, and a case for each source."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from enginecheck.refusals.formats import text, wording
from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.report import Report
from enginecheck.refusals.words import visible


def render(outcome: Outcome) -> str:
    """A refusal is a failure, and an unreadable source an error. The document is ASCII."""
    root = Element("testsuites", name="enginecheck")
    for target in outcome.targets:
        suite = SubElement(root, "testsuite", name=visible(f"enginecheck {target}"))
        SubElement(SubElement(suite, "properties"), "property", name="strict", value=str(outcome.strict).lower())
        suite.extend([_case(outcome, report) for report in outcome.reports if report.target == target])
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(len(element.findall(f".//{tag}"))))
    indent(root)
    body = without_commands(tostring(root, "us-ascii").decode(), "&#35;", "&#58;")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _case(outcome: Outcome, report: Report) -> Element:
    case = Element("testcase", classname=visible(f"enginecheck.{report.target}"), name=visible(report.source))
    if report.error is not None:
        detail = SubElement(case, "error", type="unreadable", message=visible(report.error))
    elif report.refusals:
        kinds = ", ".join(dict.fromkeys(refusal.kind for refusal in report.refusals))
        why = wording.CANNOT_JUDGE if wording.cannot_judge(report) else kinds
        detail = SubElement(case, "failure", type="refused", message=f"refused: {why}")
    elif not outcome.passed(report):
        detail = SubElement(case, "failure", type="strict", message=wording.strict_failure(outcome, report))
    else:
        detail = SubElement(case, "system-out")
    detail.text = text.render(Outcome([report], outcome.strict))
    return case
