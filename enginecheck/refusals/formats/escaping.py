"""Keeps text from a checkpoint, or from a file's name, from acting on whatever shows it."""

import re

from enginecheck.refusals.words import visible

# CI runners obey `##[…]` and `##vso[…]` anywhere in a log's line, and `::…` at its start.
_RUNNER_COMMAND = re.compile(r"(?i)(?<=#)#(?=(vso)?\[)")
_LEADING_COLONS = re.compile(r"(?m)^(\s*):(?=:)")


def without_commands(text: str, hash_sign: str = r"\x23", colon: str = r"\x3a") -> str:
    """`text` with nothing that a CI runner takes for a command. The arguments are the format's own escapes."""
    text = _RUNNER_COMMAND.sub(lambda _: hash_sign, text)
    return _LEADING_COLONS.sub(lambda found: found[1] + colon, text)


def code_span(text: str, in_table: bool = False) -> str:
    """Markdown that shows `text` as it is. Outside a code span, GitHub would still link addresses and @names."""
    text = without_commands(visible(text))
    if not text.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    return fence + pad + (text.replace("|", r"\|") if in_table else text) + pad + fence
