"""The lists with which a quantisation block picks modules. Each maker has its own rules for them."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from functools import cache

from enginecheck.loader.formats.layout import Invalid

Matcher = Callable[[str], bool]

_PLAIN = re.compile(r"[\w.]*\w")
_FLAGS = re.compile(r"(?:\(\?[aiLmsux]+\))*")
_WILDCARD = re.compile(r"[*?[]")
_TAIL = 3


def by_boundary(patterns: Iterable[str], key: str) -> Matcher:
    """As transformers reads `modules_to_not_convert`: an expression that matches up to a dot, or a suffix."""
    plain: set[str] = set()
    expressions: list[str] = []
    # Stock lists have hundreds of names and checkpoints tens of thousands of modules, so names are looked up.
    tails: dict[str, tuple[str, ...]] = {}
    for pattern in patterns:
        if _PLAIN.fullmatch(pattern) and len(pattern) >= _TAIL:
            plain.add(pattern)
            tails[pattern[-_TAIL:]] = (*tails.get(pattern[-_TAIL:], ()), pattern)
        else:
            expressions += [f"(?:{_bounded(pattern, key)})(?:(?<=\\.)|(?=\\.|$))", f".*{re.escape(pattern)}$"]
    matches = _any_of(expressions, key)

    @cache
    def inside(name: str) -> bool:
        while name and name not in plain:
            name = name.rpartition(".")[0]
        return bool(name)

    if not plain:
        return matches
    return lambda name: name.endswith(tails.get(name[-_TAIL:], ())) or inside(name.rpartition(".")[0]) or matches(name)


def by_name(patterns: Iterable[str], key: str) -> Matcher:
    """As compressed-tensors reads `targets` and `ignore`: a whole name, or an expression after "re:"."""
    names = set(patterns)
    matches = by_expression([each[3:] for each in names if each.startswith("re:")], key)
    return lambda name: name in names or matches(name)


def by_expression(patterns: Iterable[str], key: str) -> Matcher:
    """Expressions that match from the start of a name."""
    patterns = [_bounded(pattern, key) for pattern in patterns]
    # Flags, and the names and numbers of groups, belong to a whole expression, so that those cannot be joined.
    matchers = [_compiled(each, key) for each in patterns if "(" in each]
    matchers.append(_any_of([each for each in patterns if "(" not in each], key))
    return lambda name: any(matches(name) for matches in matchers)


def by_wildcard(patterns: Collection[str], key: str) -> Matcher:
    """As ModelOpt's lists are read: shell wildcards."""
    # Stock lists have hundreds of entries, nearly all a name or the start of one, and those are looked up.
    names = {each for each in patterns if not _WILDCARD.search(each)}
    starts = {each[:-1] for each in patterns if each.endswith("*") and not _WILDCARD.search(each[:-1])}
    cuts = [slice(size) for size in {len(each) for each in starts}]
    others = set(patterns) - names - {f"{each}*" for each in starts}
    matches = _any_of([fnmatch.translate(each) for each in sorted(others)], key)
    return lambda name: name in names or not starts.isdisjoint(map(name.__getitem__, cuts)) or matches(name)


def _any_of(expressions: list[str], key: str) -> Matcher:
    if not expressions:
        return lambda _: False
    return _compiled("|".join(f"(?:{each})" for each in expressions), key)


def _compiled(expression: str, key: str) -> Matcher:
    try:
        match = re.compile(expression).match
    except (re.error, RecursionError, OverflowError) as error:
        raise Invalid(key, f"holds a pattern that is no regular expression ({error})") from error
    return lambda name: match(name) is not None


def _bounded(pattern: str, key: str) -> str:
    """Turn down an expression that could backtrack without end: Python's matcher has no time limit."""
    bare = re.sub(r"\\d[+*]?(?=\\?\.|\$|$)|\\.", "x", _FLAGS.sub("", pattern, count=1))
    bare = re.sub(r"\(\?[aiLmsux-]*:", "(", bare)
    branches = [bare] if "(" in bare else bare.split("|")
    # In verbose mode, blanks and comments may stand between a group and its repeat.
    for branch in (*branches, *(re.sub(r"\s|#.*", "", each) for each in branches)):
        repeats = len(re.findall(r"[*+{]", branch))
        if re.search(r"\)[*+{]", branch) or repeats > 4 or 2 * repeats + len(re.findall(r"[?(]", branch)) > 12:
            raise Invalid(key, f"holds a pattern with too many repeats to be matched safely: {pattern[:80]!r}")
    return pattern
