"""An earlier JSON report as a baseline: which of a run's findings it has, and which of its own have gone."""

import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from enginecheck.refusals import Report
from enginecheck.refusals.gate import BaselineMatch, Finding, Gone
from enginecheck.refusals.report import SCHEMA
from enginecheck.refusals.words import shown

_MAX_BYTES = 1 << 30
_WRITE = "Write one with `--no-baseline -o json=FILE`."
_SECTIONS = ("refusals", "warnings", "notes")
_WHOLE_FOLDER = r"(^|/)(config\.json|model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?)$"


class BaselineError(ValueError):
    """The file is no report. The message names it, and the cause."""


class _Identity(NamedTuple):
    section: str
    code: str
    key: str | None
    layer: int | None


class _Said(NamedTuple):
    message: str
    layers: frozenset[int]  # of a refusal that stands for several; the first release did not store them


class _Entry(NamedTuple):
    """The findings of one source for one target."""

    source: str
    name: str
    target: str
    findings: Mapping[_Identity, list[_Said]]


class Baseline(NamedTuple):
    """The reports of an earlier run that gave a verdict. `root` is the folder that it searched, if it did."""

    file: str
    entries: Sequence[_Entry]
    root: str | None


def read_baseline(path: str) -> Baseline:
    """Raises BaselineError for what is no report of `check` in JSON."""
    file = path_name(path)
    try:
        document = _document(path)
        reports = document.get("reports", [document])
        entries = [_entry(each) for each in reports if each["verdict"] != "unreadable"]
        return Baseline(file, entries, path_name(document["root"]) if "root" in document else None)
    except BaselineError as error:
        fault = str(error)
    except KeyError as error:
        fault = f"is no report of `enginecheck check`: it lacks {error}"
    except (TypeError, AttributeError, ValueError):
        fault = "is no report of `enginecheck check`: a value in it has the wrong type"
    raise BaselineError(f"the baseline {shown(file, 400)} {fault}. {_WRITE}")


def _document(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(1024)
            if not re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\x00]*\{", data):
                raise BaselineError("is not a JSON object" if data.strip() else "is empty")
            if os.fstat(file.fileno()).st_size > _MAX_BYTES:
                raise BaselineError("is larger than the limit of 1 GiB")
            data += file.read()
    except OSError as error:
        raise BaselineError(f"cannot be read: {(error.strerror or str(error)).lower()}") from None
    try:
        document: dict[str, Any] = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BaselineError(f"is not valid JSON: {shown(error)}") from None
    if "runs" in document:
        raise BaselineError("is SARIF, not enginecheck's own JSON")
    if document["schema"] != SCHEMA:
        raise BaselineError(f"has schema {shown(repr(document['schema']), 40)}, and this release reads {SCHEMA}")
    return document


def _entry(report: Mapping[str, Any]) -> _Entry:
    source, target, model = _text(report["source"]), _text(report["target"]), report.get("model") or {}
    findings: dict[_Identity, list[_Said]] = {}
    for section in _SECTIONS:
        for each in report[section]:
            key, layer = each.get("key"), each.get("layer")
            identity = _Identity(
                section, _text(each["code"]), key and _text(key), None if layer is None else int(layer)
            )
            findings.setdefault(identity, []).append(
                _Said(_text(each.get("message", "")), frozenset(each.get("layers", ())))
            )
    return _Entry(source, _name(source, model.get("container"), model.get("name")), target, findings)


def _text(value: str) -> str:
    """As JSON holds a file name that is not UTF-8."""
    return value.encode(errors="backslashreplace").decode()


def path_name(source: str) -> str:
    """One spelling for a path: from the working directory if it is below that, and with slashes."""
    if "://" in source:
        return source.rstrip("/")
    whole, here = os.path.abspath(source), os.getcwd()
    inside = os.path.join(whole, "").startswith(os.path.join(here, ""))
    return (os.path.relpath(whole, here) if inside else whole).replace(os.sep, "/")


def _name(source: str, container: str | None, title: str | None) -> str:
    """One name for a checkpoint, whichever of its files was given."""
    name = path_name(_text(source))
    if container != "gguf":
        return re.sub(_WHOLE_FOLDER, "", name) or os.curdir
    if name.lower().endswith(".gguf") or posixpath.basename(name) == title or ":" in str(title):
        return re.sub(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)", "", name)
    return _joined(name, f"{title}.gguf")  # the folder stood for its only model


def compare(
    baseline: Baseline,
    reports: Sequence[Report],
    raised: Callable[[str], Sequence[str]],
    root: str | None = None,
    was_sought: Callable[[str], bool] = lambda source: False,
) -> BaselineMatch:
    """Match findings by source, target, code, key and layer. `raised` gives the codes of a source's notes that count.

    `root` is the folder that this run searched, if it did, and `was_sought` says whether it would have found a source.
    """
    names = [
        _name(each.source, *((each.model.container, each.model.name) if each.model else (None, None)))
        for each in reports
    ]
    moved = _move(baseline, set(names), root)
    left = {(_moved(each.name, moved), each.target): each for each in baseline.entries}
    earlier, known, gone = dict(left), {}, list[Gone]()
    for name, report in zip(names, reports, strict=True):
        if report.error is None and (entry := earlier.get((name, report.target))):
            known[report.source, report.target], rest = _match(report, entry)
            if left.pop((name, report.target), None):
                gone += _gone(report.source, report.target, rest, raised(report.source))
    not_checked, present = 0, set(names)
    for (name, target), entry in left.items():
        source = _moved(path_name(entry.source), moved)
        lost = _gone(source, target, entry.findings, raised(source))
        if name not in present and (was_sought(source) or _is_deleted(source)):
            gone += [each._replace(source_gone=True) for each in lost]
        else:
            not_checked += len(lost)
    return BaselineMatch(baseline.file, known, gone, not_checked, moved[0] if moved else None)


def _match(report: Report, entry: _Entry) -> tuple[set[Finding], dict[_Identity, list[_Said]]]:
    """The known findings, and the entry's that are left. Each of its findings accounts for one of the report's."""
    rest = {identity: list(alike) for identity, alike in entry.findings.items()}
    known: set[Finding] = set()
    for same_message in (True, False):  # it only chooses among several of one identity
        for section in _SECTIONS:
            for each in getattr(report, section):
                identity = _Identity(section, each.code, each.key and _text(each.key), getattr(each, "layer", None))
                for said in () if each in known else rest.get(identity, ()):
                    in_its_layers = not said.layers or said.layers.issuperset(getattr(each, "layers", ()))
                    if in_its_layers and (each.message == said.message or not same_message):
                        rest[identity].remove(said)
                        known.add(each)
                        break
    return known, rest


def _gone(source: str, target: str, findings: Mapping[_Identity, list[_Said]], raised: Sequence[str]) -> list[Gone]:
    return [
        Gone(source, target, code, key, layer, message)
        for (section, code, key, layer), alike in findings.items()
        for message, _ in alike
        if section != "notes" or code in raised
    ]


def _is_deleted(source: str) -> bool:
    """Without its folder, `org/name` may be the hub's."""
    return "://" not in source and not os.path.lexists(source) and os.path.isdir(os.path.dirname(source) or os.curdir)


def _move(baseline: Baseline, names: set[str], root: str | None) -> tuple[str, str] | None:
    """The folder that held the baseline's sources and the one that holds them now, unless that is the same."""
    old = {each.name for each in baseline.entries}
    if not old or not names.isdisjoint(old):
        return None
    stayed = any("://" in each.source or os.path.lexists(each.source) for each in baseline.entries)
    if root is None:
        names = {name for name in names if os.path.lexists(name)}
        if stayed or not names:
            return None
        new_root = common_folder(posixpath.dirname(name) or os.curdir for name in names)
    else:
        new_root, old_root = root, baseline.root or common_folder(posixpath.dirname(name) or os.curdir for name in old)
        if old_root == root or (stayed and (is_within(root, old_root) or is_within(old_root, root))):
            return None
        if baseline.root is not None:
            return baseline.root, root
    # A report of named sources has no root. It is the folder under which most of them have this run's relative names.
    tails = {_below(name, new_root) for name in names}
    votes = Counter(head for name in old for head, tail in _splits(name) if tail in tails).most_common(2)
    return (votes[0][0], new_root) if votes and [count for _, count in votes[1:]] != [votes[0][1]] else None


def common_folder(folders: Iterable[str]) -> str:
    """The deepest folder that holds all these, which are spelled as `path_name` does."""
    folders = set(folders)
    if len(folders) == 1:
        return folders.pop()
    columns = zip(*(_whole(each).split("/") for each in folders), strict=False)
    return path_name("/".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)) or "/")


def _whole(name: str) -> str:
    return name if "://" in name else os.path.abspath(name).replace(os.sep, "/")


def is_within(name: str, folder: str) -> bool:
    """Whether a path or an address is a folder, or lies below it."""
    return f"{_whole(name)}/".startswith(f"{_whole(folder).rstrip('/')}/")


def _below(name: str, folder: str) -> str:
    return _whole(name).removeprefix(_whole(folder)).lstrip("/")


def _joined(folder: str, tail: str) -> str:
    return path_name(posixpath.join(folder, tail))


def _splits(name: str) -> list[tuple[str, str]]:
    parts = name.split("/")
    heads = ("/".join(parts[:at]) or ("/" if at else os.curdir) for at in range(len(parts) + 1))
    return [(head, "/".join(parts[at:])) for at, head in enumerate(heads)]


def _moved(name: str, move: tuple[str, str] | None) -> str:
    return _joined(move[1], _below(name, move[0])) if move and is_within(name, move[0]) else name
