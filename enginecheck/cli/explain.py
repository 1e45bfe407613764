"""`enginecheck explain [CODE]`: what a code means."""

from difflib import get_close_matches

import click

from enginecheck.cli import common
from enginecheck.cli.common import UsageError
from enginecheck.cli.output import show, width, write
from enginecheck.refusals.catalogue import CAUSES, Entry, catalogue, examples
from enginecheck.refusals.formats.manual import MEANINGS, by_kind, general_remedy, manual
from enginecheck.refusals.formats.page import Page, Span


@click.command()
@click.argument("code", default="", help="A code, a kind, or a code's first part.")
@click.option("--format", default="text", metavar="NAME", help="text or markdown.")
@common.guarded
def explain(code: str, format: str) -> int:
    """Say what a code such as attention.sliding-window means, why, and what to do.

    With a kind or nothing, list codes.
    """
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
    rows = {
        "kind": entry.kind,
        "cause": entry.cause and f"{entry.cause}: {CAUSES[entry.cause]}",
        "meaning": entry.meaning,
        **examples().get(entry.code, {}),
        "keys": ", ".join(entry.keys),
        "remedy": general_remedy(entry),
    }
    page.table([(Span(name, "dim"), value) for name, value in rows.items() if value], 2)
