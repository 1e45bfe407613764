"""How much the stages in a tokenizer.json can lengthen a text, worked out before any of them runs.

`tokenizers` sets no bound, and aborts the process when memory runs out. It runs the normalizer while it parses.
"""

import base64
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from enginecheck.text.errors import TextError

MOST_GROWTH = 64
MOST_ADDED = 1024
"""Tokens that the post-processor puts around a text."""

_STAGES = ("normalizer", "pre_tokenizer", "decoder", "post_processor")
# Parsing the whole file in Python would double the time that it takes to load. JSON may escape any letter of a key.
_KEY = re.compile(
    '"({})"\\s*:\\s*(?=[{{\\[])'.format(
        "|".join("".join(rf"(?:{letter}|\\u(?i:{ord(letter):04x}))" for letter in name) for name in _STAGES)
    )
)
_MAY_MATCH_NOTHING = re.compile(r"^$|[*?^$|(]|\{0|\{,|\\[bBAzZGKyY]")


def require_bounded(data: bytes) -> None:
    """Raise TextError if a stage can pass the limits."""
    text, end = data.decode(errors="replace"), 0
    while found := _KEY.search(text, end):
        name = json.loads(f'"{found[1]}"')
        stage, end = json.JSONDecoder().raw_decode(text, found.end())
        steps = list(_steps(stage))
        if name == "post_processor":
            _require_few_added(steps)
        elif _grows_too_much(steps):
            raise TextError(f"its {name} can make a text more than {MOST_GROWTH} times as long, which is the limit")


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(stage, dict):
        raise TextError("one of its stages is not a JSON object")
    yield stage
    for key in ("normalizers", "pretokenizers", "decoders", "processors"):
        for inner in stage.get(key) or ():
            yield from _steps(inner)


def _grows_too_much(steps: list[dict[str, Any]]) -> bool:
    """Replacements multiply only where one can match what an earlier one wrote."""
    of_all = 1.0  # the most characters that one character of the input can have become
    of_letter: dict[str, float] = {}  # the same for the letters that a replacement writes, where it is more
    most = 1.0
    for step in steps:
        pattern = step.get("pattern") if "content" in step else None
        if isinstance(pattern, dict):
            content = unicodedata.normalize("NFKD", str(step["content"]))  # as a later step may spell it out
            if literal := str(pattern.get("String") or ""):
                letters = set(_plainest(literal))
                growth = max([of_all, *(of_letter.get(each, 1) for each in letters)]) * len(content) / len(literal)
            elif _MAY_MATCH_NOTHING.search(str(pattern.get("Regex") or "")):
                growth = of_all = most * (1 + len(content))
            else:
                growth = most * len(content)
            for letter in set(_plainest(content)):
                of_letter[letter] = max(growth, of_letter.get(letter, 1))
        elif (growth := _growth(step)) > 1:
            of_all = most * growth
        if (most := max(most, of_all, growth)) > MOST_GROWTH:
            return True
    return False


def _plainest(text: str) -> str:
    return unicodedata.normalize("NFKD", text).casefold()


def _growth(step: dict[str, Any]) -> int:
    if "prepend" in step:
        return 1 + len(str(step["prepend"]))
    if table := step.get("precompiled_charsmap"):  # the size of a trie, the trie, then the replacements
        data = base64.b64decode(table + "==")
        return max(map(len, data[4 + int.from_bytes(data[:4], "little") :].decode(errors="replace").split("\0")))
    if "handle_chinese_chars" in step:
        return 3
    return 2 if step.get("type") in ("ByteLevel", "Metaspace") else 1


def _require_few_added(steps: list[dict[str, Any]]) -> None:
    added = 0
    for step in steps:
        longest = max((len(each["ids"]) for each in (step.get("special_tokens") or {}).values()), default=0)
        added += max(len(step.get(key) or ()) for key in ("single", "pair")) * max(longest, 1)
    if added > MOST_ADDED:
        raise TextError(f"its post_processor can add more than {MOST_ADDED:,} tokens to a text, which is the limit")
