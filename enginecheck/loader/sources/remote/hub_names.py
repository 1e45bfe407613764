"""The ways in which users of huggingface_hub, llama.cpp and Ollama name a model on the hub."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from enginecheck.loader.faults import Damaged
from enginecheck.loader.filenames import gguf_models, has_file_ending
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.words import listed, shown

_ID = r"(?a:(?P<name>\w[\w.-]*/\w[\w.-]*))"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/:]+|[^/:]+)"
_TAG = r"(?a::(?P<tag>\w[\w.-]*))"
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NO_MODEL = r"(imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-)[^/]*$"  # what llama.cpp never picks by a tag


class HubName(NamedTuple):
    """`tag` picks a GGUF file by its quantisation."""

    name: str
    revision: str
    path: str
    tag: str


def parse_id(text: str) -> HubName:
    """What follows `hf://`."""
    kind, _, rest = text.partition("/")
    if kind in ("datasets", "spaces", "buckets") and "/" in rest:
        raise CheckpointError(
            f"hf://{shown(text)} is not in a model repository. Download it, or give a file's URL.",
            code="source.address",
        )
    text = rest if kind == "models" and "/" in rest else text
    found = re.fullmatch(rf"{_ID}(?:@{_REVISION})?(?:{_TAG}|/(?P<path>.*))?", text)
    if not found:
        forms = "hf://org/name[@revision][/file] or hf://org/name[@revision]:quantisation"
        raise CheckpointError(f"hf://{shown(text)} is not of the form {forms}.", code="source.address")
    return HubName(found["name"], unquote(found["revision"] or "main"), found["path"] or "", found["tag"] or "")


def parse_page(path: str) -> HubName | None:
    """The path of a URL on the hub, if it is that of a model's page or file."""
    found = re.fullmatch(rf"{_ID}(?:/(?:resolve|blob|tree)/{_REVISION}(?P<path>/.*)?|{_TAG}|/?)", path)
    if not found or (not found["revision"] and has_file_ending(found["name"])):
        return None
    name, revision, inside, tag = (unquote(found[part] or "") for part in HubName._fields)
    return HubName(name, revision or "main", inside, tag)


def tagged_file(tag: str, listing: Sequence[str] | None) -> str:
    """The file that llama.cpp's `-hf org/name:tag` picks. As in Ollama, a tag may be `latest` or a file's name."""
    if listing is None:
        raise Damaged(
            "cannot be found by its tag, since this hub does not list files. Give hf://org/name/FILE.",
            code="source.network",
        )
    models = [name for name in gguf_models(listing) if not re.search(_NO_MODEL, name)]
    latest = tag.lower() == "latest"
    for each in _DEFAULT_TAGS if latest else (tag,):
        for name in models:
            if re.search(rf"(?i)(^|[-./]){re.escape(each)}([.-]|$)", name):
                return name
    if latest and models:
        return models[0]
    raise Damaged(
        f"matches none of the repository's GGUF models: {listed(models, 40) or 'it has none'}.", code="source.absent"
    )
