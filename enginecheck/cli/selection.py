"""From the sources on a command line to the checkpoints to check, each once and with its own settings."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from enginecheck.cli.defaults import Defaults, Settings
from enginecheck.loader import expand_source
from enginecheck.loader.sources.locating import Located
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.gate import PassedOver

if TYPE_CHECKING:
    from enginecheck.loader.discovery.bases import Bases
    from enginecheck.loader.discovery.search import Found, Searched

Map = Callable[..., Iterator[Any]]

TWICE = "checked under another path"


class SelectedSource(NamedTuple):
    """A source of the report. A LoRA folder has the `adapter_base` to check it against; `error` ends its check."""

    source: str
    settings: Defaults
    adapter_base: str | None = None
    error: CheckpointError | None = None


class Selection(NamedTuple):
    """What a run checks, and what it does not."""

    chosen: list[SelectedSource]
    passed_over: Sequence[PassedOver] = ()
    roots: Sequence[str] = ()  # what was searched


def named(sources: Sequence[str], settings: Settings, each: Map = map) -> Selection:
    """The sources as they were given, and each model of a folder of GGUFs. The shards of one model count once."""
    models = list(dict.fromkeys(model for models in each(expand_source, dict.fromkeys(sources)) for model in models))
    return Selection(_whole_checkpoints([SelectedSource(model, settings.of(model)) for model in models]))


def _whole_checkpoints(chosen: list[SelectedSource]) -> list[SelectedSource]:
    """Without the sources that are another file of a checkpoint that came before."""
    if len(chosen) == 1:
        return chosen
    from enginecheck.loader.discovery.same import identities

    firsts: dict[object, SelectedSource] = {}
    for each, key in zip(chosen, identities([Located(each.source) for each in chosen]), strict=True):
        firsts.setdefault((key, id(each.settings)), each)
    return list(firsts.values())


def recursive(roots: Sequence[str], settings: Settings, each: Map = map) -> Selection:
    """Every checkpoint below the roots. One that is a file stands for itself."""
    from enginecheck.loader.discovery.bases import Bases
    from enginecheck.loader.discovery.search import root_of, search

    def search_in(root: str) -> "Searched":
        return search(root, lambda path: settings.excludes(path, root), settings.common.config_only)

    roots = list(each(root_of, map(Located, dict.fromkeys(roots))))
    searched = list(each(search_in, roots))
    found = [(model, root) for root, result in zip(roots, searched, strict=True) for model in result.found]
    whole = map(search, roots) if settings.common.exclude else searched  # a base may be excluded from the check
    bases = Bases(lambda: (model for result in whole for model in result.found), filter(os.path.isdir, roots))
    chosen, twice = _once_each(found, settings, bases)
    chosen.sort(key=lambda each: each.source.split("/"))
    passed_over = [*dict.fromkeys(each for result in searched for each in result.passed_over), *twice]
    return Selection(
        _whole_checkpoints(chosen) if any(map(os.path.isfile, roots)) else chosen,
        passed_over,
        list(map(without_secrets, roots)),
    )


def changed(files: Sequence[str], settings: Settings) -> Selection:
    """The checkpoints that the files belong to."""
    from enginecheck.loader.discovery.bases import Bases
    from enginecheck.loader.discovery.changed import checkpoints_of
    from enginecheck.loader.discovery.search import search

    found = [each for each in checkpoints_of(files, settings.common.config_only) if not settings.excludes(each.source)]
    bases = Bases(lambda: [each._replace(source=os.path.normpath(each.source)) for each in search(os.curdir).found])
    return Selection(_once_each([(each, "") for each in found], settings, bases)[0])


def _once_each(
    found: Iterable[tuple["Found", str]], settings: Settings, bases: "Bases"
) -> tuple[list[SelectedSource], list[PassedOver]]:
    """Two paths to one checkpoint are both checked only if their settings differ."""
    alike: dict[object, list[tuple[Found, Defaults]]] = {}
    for model, root in found:
        own = settings.of(model.source, root)
        alike.setdefault((model.identity or str(model.source), id(own)), []).append((model, own))
    chosen, twice = [], []
    for paths in alike.values():
        model, own = min(paths, key=lambda pair: _links_in(pair[0].source)) if paths[1:] else paths[0]
        chosen.append(
            _with_base(model, own, bases) if model.is_adapter else SelectedSource(model.source, own, None, model.error)
        )
        others = {os.path.abspath(other.source): other.source for other, _ in paths}
        del others[os.path.abspath(model.source)]
        twice += [PassedOver(without_secrets(source), TWICE) for source in others.values()]
    return chosen, twice


def _links_in(path: str) -> int:
    from pathlib import Path

    return sum(each.is_symlink() for each in (Path(path), *Path(path).parents))


def _with_base(adapter: "Found", own: Defaults, bases: "Bases") -> SelectedSource:
    try:
        return SelectedSource(adapter.source, own, own.base or bases.of(adapter.source))
    except CheckpointError as error:
        return SelectedSource(adapter.source, own, error=error)
