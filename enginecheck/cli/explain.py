"""`enginecheck explain [CODE]`: what a code means."""

from difflib import get_close_matches
from typing import Annotated

import typer

from enginecheck.cli import common
from enginecheck.cli.common import UsageError
from enginecheck.cli.output import show, width, write
from enginecheck.refusals.catalogue import Entry, catalogue
from enginecheck.refusals.features import features
from enginecheck.refusals.formats.manual import MEANINGS, by_kind, manual
from enginecheck.refusals.formats.page import Page, Span

app = common.new_app()


@app.command()
@common.guarded
def explain(
    code: Annotated[str, typer.Argument(metavar="[CODE]", help="A code, a kind, or a code's first part.")] = "",
    format: Annotated[str, typer.Option(metavar="NAME", help="text or markdown.")] = "text",
) -> int:
    """Say what a code such as attention.sliding-window means, and what to do. With a kind or nothing, list codes."""
    entries = _matching(code)
    if common.one_of(format, ("text", "markdown"), "--format") == "markdown":
        write(manual(entries), encoding="utf-8")
        return 0
    page = Page(width())
    if entries[0].code == code.lower():
        _entry(page, entries[0])
    else:
        for kind, found in by_kind(entries).items():
            page.blank()
            page.paragraph(Span(f"{kind}: {MEANINGS[kind]}", "bold"))
            page.table([(Span(entry.code, "cyan"), entry.meaning) for entry in found], 2)
    show(page)
    return 0


def _matching(asked: str) -> list[Entry]:
    name = asked.lower()
    if name in catalogue():
        return [catalogue()[name]]
    entries = catalogue().values()
    found = [entry for entry in entries if entry.kind == asked] or [
        entry for entry in entries if name in ("", entry.kind.lower(), entry.code.partition(".")[0])
    ]
    if found:
        return found
    name = name[:100].replace("_", "-")
    near = [code for code in catalogue() if name in code][:5] or get_close_matches(name, [*catalogue(), *MEANINGS])
    hint = f"did you mean {' or '.join(near)}?" if near else "`enginecheck explain` lists them all"
    raise UsageError(f"there is no code or kind {asked!r}; {hint}")


def _entry(page: Page, entry: Entry) -> None:
    page.paragraph(Span(entry.code, "bold"))
    page.blank()
    unit, _, variant = entry.code.partition(".")
    listing = f"{unit} = []" if variant == "unit" else f'{unit} = ["{variant}"]'
    rows = {
        "kind": entry.kind,
        "meaning": entry.meaning,
        "remedy": entry.remedy,
        "keys": ", ".join(entry.keys),
        "target": f"lists it under [units] as {listing}" if entry.code in features() else "",
    }
    page.table([(Span(name, "dim"), value) for name, value in rows.items() if value], 2)
