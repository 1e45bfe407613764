"""Remedies as text: sentences whose code spans may hold placeholders, such as `--ignore KEY`."""

import re
import shlex
from collections.abc import Mapping

_PLACEHOLDER = re.compile(r"(--[a-z-]+ )?\b([A-Z]+)\b")
_SENTENCE = re.compile(r"(?:`[^`]*`|[^`])+?(?:\.(?= [A-Z`])|$)")
_LONGEST = 1000  # characters of a value


def filled(remedy: str, values: Mapping[str, object]) -> str:
    """`remedy` with `values` for its placeholders, quoted for a shell where the span is a command or a flag.

    A tuple repeats the flag before it. A value may come from a checkpoint: one that could end its span or act on a
    terminal stays a placeholder.
    """

    def fill(span: str) -> str:
        def value(found: re.Match[str]) -> str:
            given = values.get(found[2])
            texts = [str(each) for each in (given if isinstance(given, tuple) else (given,))]
            if given is None or not (whole := "".join(texts)).isprintable() or "`" in whole or len(whole) > _LONGEST:
                return found[0]
            quote = shlex.quote if span.startswith(("enginecheck ", "--")) else str
            return " ".join((found[1] or "") + quote(text) for text in texts)

        return _PLACEHOLDER.sub(value, span)

    parts = remedy.split("`")
    parts[1::2] = map(fill, parts[1::2])
    return "`".join(parts)


def sentences(remedy: str) -> list[str]:
    """A remedy's sentences. Each must make sense alone, since a run prints a repeated one only once."""
    return [sentence.strip() for sentence in _SENTENCE.findall(remedy)]


def as_argument(source: str) -> str:
    """A source as a command takes it: one that starts with a dash would read as a flag."""
    return f"./{source}" if source.startswith("-") else source
