"""A model in the local Ollama store, where a manifest names blobs by their digests."""

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from enginecheck.loader import limits
from enginecheck.loader.faults import Damaged
from enginecheck.loader.jsontext import parse_file
from enginecheck.loader.sources.folders import LocalFolder, Place
from enginecheck.refusals import CheckpointError, Findings, Program
from enginecheck.refusals.words import shown

_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_NAME = r"(?a)(?:(?:(\w[\w.:-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?"
_DEFAULTS = ("registry.ollama.ai", "library", "", "latest")
MANIFEST = r"(?P<store>(.*/)?)manifests/[^/]+/[^/]+/(?P<name>[^/]+)/(?P<tag>[^/]+)"
_DIGEST = r"sha256[:-][0-9a-fA-F]{64}"
_LAYER = "application/vnd.ollama.image."


def locate_ollama(name: str) -> Place:
    """The GGUF blob of `[host/][namespace/]name[:tag]`."""
    found = re.fullmatch(_NAME, name)
    if not found:
        raise CheckpointError(f"ollama://{shown(name)} is not of the form ollama://name:tag.", code="source.address")
    parts = [part or default for part, default in zip(found.groups(), _DEFAULTS, strict=True)]
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [os.path.expanduser(store) for store in ([chosen] if chosen else _STORES)]
    for store in stores:
        parent, tag = os.path.split(_spelled_as_stored(os.path.join(store, "manifests"), parts))
        manifests = LocalFolder(parent)
        if (data := manifests.read(tag, limits.CONFIG)) is not None:
            with manifests.blaming(tag):
                return _place(store, name, manifests.where(tag), parse_file(data, tag, Findings()))
    raise CheckpointError(
        f"ollama://{name} is not in the store {shown(stores[0])}. Run `ollama pull {name}`, or set OLLAMA_MODELS.",
        code="source.absent",
    )


def locate_manifest(path: str) -> Place | None:
    """The model of a manifest in any store, by the manifest's path; None for another file."""
    found = re.fullmatch(MANIFEST, os.path.abspath(path).replace(os.sep, "/"))
    if not found or not os.path.isdir(os.path.join(found["store"], "blobs")):
        return None
    manifests, tag = LocalFolder(os.path.dirname(path)), found["tag"]
    with manifests.blaming(tag):
        manifest = parse_file(manifests.read(tag, limits.CONFIG) or b"", tag, Findings())
        return _place(found["store"], f"{found['name']}:{tag}", path, manifest)


def _spelled_as_stored(path: str, parts: list[str]) -> str:
    """Ollama matches names without regard to case."""
    for part in parts:
        with suppress(OSError):
            present = os.listdir(path)
            part = part if part in present else next((each for each in present if each.lower() == part.lower()), part)
        path = os.path.join(path, part)
    return path


def _place(store: str, name: str, path: str, manifest: dict[str, Any]) -> Place:
    layers = manifest.get("layers")
    digests: dict[str, list[str]] = {}
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict):
            digests.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER), []).append(str(layer.get("digest")))
    models = digests.get("model", [])
    if not models and "tensor" in digests:
        raise Damaged(
            "is a safetensors import, which Ollama stores as a layer for each tensor, and enginecheck does not read. "
            "Check the safetensors folder that it was created from.",
            code="source.not-a-checkpoint",
        )
    if not digests.keys() - {"template", "system", "params", "license", "messages"}:
        raise Damaged("lists no weights. A cloud model has none on this machine.", code="source.not-a-checkpoint")
    if len(models) != 1:
        raise Damaged(f"lists {len(models)} GGUF models, not one. Pull or create the model again.")
    if not re.fullmatch(_DIGEST, models[0]):
        raise Damaged(f"gives the malformed digest {shown(models[0])}. Pull the model again.")
    if isinstance(config := manifest.get("config"), dict) and config.get("digest"):
        digests["config"] = [str(config["digest"])]
    blobs = LocalFolder(os.path.join(store, "blobs"))
    names = {kind: [digest.replace(":", "-") for digest in each] for kind, each in digests.items()}
    findings = Findings()
    if "adapter" in digests:
        why = "Ollama applies a LoRA adapter to this model, and the engine would leave it out"
        findings.refuse(Program(why, code="file.ollama-adapter"))
    return Place(blobs, names["model"][0], name, findings, _Modelfile(path, blobs, names))


class _Modelfile(NamedTuple):
    manifest: str
    blobs: LocalFolder
    names: dict[str, list[str]]  # the blobs of each kind of layer

    def template(self) -> str | None:
        return self._text("template") or self._text("prompt")  # its older name

    def system(self) -> str | None:
        return self._text("system")

    def stops(self) -> tuple[str, ...]:
        if "params" not in self.names:
            return ()
        with self.blobs.blaming(name := self.names["params"][-1]):
            stops = parse_file(self._read(name), name, Findings()).get("stop") or []
            if not isinstance(stops, list) or not all(isinstance(each, str) for each in stops):
                raise Damaged("has a `stop` that is not a list of strings. Pull or create the model again.")
        return tuple(stops)

    def renderer(self) -> str | None:
        if "config" not in self.names:
            return None
        with self.blobs.blaming(name := self.names["config"][0]):
            return str(parse_file(self._read(name), name, Findings()).get("renderer") or "") or None

    def paths(self, kind: str) -> tuple[str, ...]:
        if malformed := [name for name in self.names.get(kind, ()) if not re.fullmatch(_DIGEST, name)]:
            raise CheckpointError(f"{shown(self.manifest)} gives the malformed digest {shown(malformed[0])}.")
        return tuple(map(self.blobs.where, self.names.get(kind, ())))

    def _text(self, kind: str) -> str | None:
        return self._read(self.names[kind][-1]).decode(errors="replace") if kind in self.names else None

    def _read(self, name: str) -> bytes:
        data = self.blobs.read(name, limits.CONFIG)
        if data is None:
            raise self.blobs.error(
                name, "is missing from Ollama's store. Pull or create the model again.", code="source.absent"
            )
        return data
