"""The formats in which reports are written. Each is one module with a `render`, imported when it is asked for."""

from importlib import import_module

from enginecheck.refusals.formats.outcome import Outcome

__all__ = ["FORMATS", "Outcome", "render"]

_MODULES = {
    "text": "text",
    "json": "json_report",
    "sarif": "sarif",
    "junit": "junit",
    "markdown": "markdown",
    "html": "html_report",
}
FORMATS = tuple(_MODULES)


def render(format: str, outcome: Outcome) -> str:
    """The whole document, with a line end."""
    document: str = import_module(f"{__name__}.{_MODULES[format]}").render(outcome)
    return document
