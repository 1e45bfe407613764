"""`--adapter`: the adapter's fit, the base that it names, and with `--deep` its values, tokenizer and template."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from enginecheck.examine.lora import CONFIG, Adapter, read_adapter
from enginecheck.loader import Checkpoint, Progress
from enginecheck.loader.checkpoint import Files
from enginecheck.loader.vocabulary import RANK_FILES, SideFiles, tokenizer_file
from enginecheck.refusals.words import listed

if TYPE_CHECKING:
    from enginecheck.examine.examined import Examined

T = TypeVar("T")

_BASE_KEY = "base_model_name_or_path"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model", *RANK_FILES)
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json")


def review_adapter(examined: "Examined", source: str | os.PathLike[str], deep: bool, progress: Progress | None) -> None:
    """Add the adapter's findings to its base's, and what of it was not looked at."""
    adapter = read_adapter(examined, source, progress)
    findings, checkpoint = adapter.findings, adapter.checkpoint
    words = f"an adapter of {len(checkpoint.tensors):,} tensors was given"
    if adapter.fitted:
        words = f"the adapter updates {len(adapter.updates):,} matrices and replaces {len(adapter.replaced):,} tensors"
    else:
        examined.unchecked.append("whether the adapter's tensors fit the base")
    findings.note("adapter.given", words)
    _named_base(examined, adapter)
    if idle := [update.b for update in adapter.updates.values() if not update.scale]:
        findings.warn("adapter.no-effect", f"lora_alpha is 0, so nothing comes of {listed(idle, 1)}", "lora_alpha")
    if deep:
        _values(adapter, progress)
    else:
        examined.unchecked.append("the adapter's values (--deep)")
    if any(map(checkpoint.folder.exists, (*_VOCABULARIES, *_TEMPLATES, *_SETTINGS))):
        if not deep:
            examined.unchecked.append("the adapter's own tokenizer and chat template (--deep)")
        elif not _text(examined.checkpoint, adapter):
            examined.unchecked.append("the adapter's own tokenizer and chat template (the base has no usable one)")
    examined.findings.extend(findings)


def _model_name(path: str) -> str:
    """The last part of a repository or a folder. In the hub's cache, that is the repository's."""
    cached = re.search(r"models--[^/\\]*?--([^/\\]+)", path)
    return (cached[1] if cached else re.split(r"[/\\]", path.rstrip("/\\"))[-1]).partition("@")[0].casefold()


def _named_base(examined: "Examined", adapter: Adapter) -> None:
    named, base, source = adapter.config.get(_BASE_KEY), examined.checkpoint, examined.source
    if not named or not isinstance(named, str):
        return
    places = [source] if "://" in source else [os.path.abspath(source), os.path.realpath(source)]
    places += [os.path.dirname(place) for place in places if place.endswith((".safetensors", ".json"))]
    names = {_model_name(str(each)) for each in (*places, base.name, (base.config or {}).get("_name_or_path"))}
    if _model_name(named) not in names and os.path.realpath(named) not in places:
        message = f"{CONFIG} names {named[:200]} as the adapter's base, and this is {base.name}"
        adapter.findings.warn("adapter.other-base", message, _BASE_KEY)


def _values(adapter: Adapter, progress: Progress | None) -> None:
    from enginecheck.checks.values import WeightScan
    from enginecheck.families import Traced
    from enginecheck.loader.weights import Weights
    from enginecheck.refusals import Findings

    found = Findings()
    with closing(Weights(adapter.checkpoint, progress)) as weights:
        empty = WeightScan(weights, Traced(tensors=adapter.checkpoint.tensors), found).values(progress)
    adapter.findings.refusals += [
        replace(each, detail=", ".join(filter(None, ("in the adapter", each.detail)))) for each in found.refusals
    ]
    factors = {name for update in adapter.updates.values() for name in (update.a, update.b)}
    if idle := [name for name in empty if name in factors]:
        message = f"all zero in the adapter, as before training, and so of no effect: {listed(idle, 1)}"
        adapter.findings.warn("adapter.no-effect", message, idle[0])
    if whole := [name for name in empty if name not in factors]:
        adapter.findings.warn("values.all-zero", f"all zero in the adapter: {listed(whole, 1)}", whole[0])


def _text(base: Checkpoint, adapter: Adapter) -> bool:
    """Warn where the adapter's own files give other tokens than the base's. Gives whether they could be compared."""
    from enginecheck.compare.tokenizers import Text, compare_text

    own = adapter.checkpoint.folder
    hidden = list(_VOCABULARIES) if tokenizer_file(own) else []
    files = SideFiles(own)
    templated = any(map(own.exists, _TEMPLATES)) or "chat_template" in files.table("tokenizer_config.json")
    texts = Text.of(base), Text.of(replace(base, folder=_Overlay(own, base.folder, [*hidden, *_TEMPLATES * templated])))
    differences = compare_text(*texts, adapter.findings)
    for each in differences:
        code = "adapter.own-template" if each.code == "diff.chat-template" else "adapter.own-tokenizer"
        message = f"the adapter's own files change the {each.what}: {each.b}, and in the base {each.a}"
        adapter.findings.warn(code, message, next(iter(each.keys), None))
    if templated and not texts[0].codec and _template(files) != _template(SideFiles(base.folder)):
        adapter.findings.warn("adapter.own-template", "the adapter brings its own chat template", "chat_template")
    return bool(texts[0].codec)


def _template(files: SideFiles) -> object:
    tables = (files.table(name).get("chat_template") for name in (_TEMPLATES[1], "tokenizer_config.json"))
    return files.text(_TEMPLATES[0]) or next(filter(None, tables), None)


@dataclass
class _Overlay:
    """The adapter's files over the base's. Those that are `hidden` are never taken from the base."""

    top: Files
    below: Files
    hidden: Sequence[str]

    def _holder(self, name: str) -> Files:
        return self.top if name in self.hidden or self.top.exists(name) else self.below

    def read(self, name: str) -> bytes | None:
        return self._holder(name).read(name)

    def exists(self, name: str) -> bool:
        return self._holder(name).exists(name)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        return self._holder(name).read_range(name, offset, size)

    def each(self, work: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return map(work, names)

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        return self._holder(name).local_path(name, progress)
