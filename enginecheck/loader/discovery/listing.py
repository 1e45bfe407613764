"""The checkpoints in a listing of relative names, wherever it came from. Only a few small files are read."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from enginecheck.loader import limits
from enginecheck.loader.adapters import ADAPTER_CONFIG
from enginecheck.loader.containers.shards import ADAPTER, is_index, safetensors_among, shards_of_index
from enginecheck.loader.containers.sniff import kind_of
from enginecheck.loader.faults import Damaged
from enginecheck.loader.filenames import gguf_models, is_gguf_companion
from enginecheck.loader.inputs import TEMPLATES, is_part_of_model
from enginecheck.loader.modules import listed_modules
from enginecheck.loader.opening import CONFIG
from enginecheck.loader.pipeline import MODULES
from enginecheck.loader.sources.folders import Folder, LocalFolder, Place
from enginecheck.loader.sources.locating import Located
from enginecheck.loader.sources.ollama import MANIFEST
from enginecheck.loader.vocabulary import SideFiles
from enginecheck.refusals import CheckpointError, Findings

NO_WEIGHTS = "a model's config with no safetensors or GGUF weights"
NO_MODEL = "a projector or an importance matrix with no model beside it"

_TRAINING_STATE = r"(?i)(optimizer|scheduler|scaler|rng_state|random_states|training_args|sampler)([._-].*)?"
_PICKLED_MODEL = r"(pytorch|adapter)_model.*\.bin(\.index\.json)?"
_PICKLE = r"(?i)model\.bin|.*\.(pth?|ckpt)"
_ANY_NAME = r"[^.]+|.*\.bin"  # a GGUF file may have one of these, and is then known by its content


class Discovered(NamedTuple):
    """A checkpoint: a folder of the tree, or one file in it. `parts` are the subfolders that belong to it."""

    folder: str
    file: str = ""
    is_adapter: bool = False
    is_gguf: bool = False
    parts: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        """From the root, which is itself empty."""
        return posixpath.join(self.folder, self.file) if self.file else self.folder


def may_matter(name: str) -> bool:
    """Whether a file's name has to be in the listing."""
    return not name.startswith(".") and bool(is_part_of_model(name) or re.fullmatch(_ANY_NAME, name))


def is_training_state(name: str) -> bool:
    """Whether a trainer saves a file of this name beside the weights."""
    return bool(re.fullmatch(_TRAINING_STATE, name))


def is_model_config(folder: Folder, name: str = CONFIG) -> bool:
    """Whether a file is a model's config and not another tool's. It may be damaged; if it cannot be read, it may be."""
    try:
        data = folder.read(name, limits.CONFIG) or b""
    except CheckpointError as error:
        return error.code != "source.limit"
    return bool(re.search(rb'"(model_type|architectures)"\s*:', data.replace(b"\0", b"")))  # UTF-16 pads with zeros


class Tree:
    """The files of each folder below `root`, and the checkpoints among them."""

    def __init__(
        self,
        root: Folder,
        files: Mapping[str, Sequence[str]],
        config_only: bool = False,
        findings: Findings | None = None,
    ) -> None:
        self.root, self.files, self._config_only = root, files, config_only
        self._findings = findings  # of looking the root up, which hold for all below it
        self._children: dict[str, list[str]] = {}
        for path in filter(None, files):
            self._children.setdefault(posixpath.dirname(path), []).append(path)
        self.passed_over: list[tuple[str, str]] = []
        self.entries = list(self._find())

    def source(self, entry: Discovered) -> Located:
        """The entry as a source, which needs no second listing to be opened."""
        folder = self.root.below(entry.folder) if entry.folder else self.root
        if folder is None or isinstance(folder, LocalFolder):
            return Located(self.root.where(entry.path))
        return Located(self.root.where(entry.path), Place(folder, entry.file, findings=self._findings))

    def folder(self, path: str) -> Folder:
        """A folder of the tree."""
        return (self.root.below(path) or Located(self.root.where(path)).place().folder) if path else self.root

    def _find(self) -> Iterator[Discovered]:
        claimed: set[str] = set()
        holders: set[str] = set()
        bare: list[str] = []
        for path in sorted(self.files):  # a folder comes before those in it
            if not claimed.isdisjoint(_lineage(path)):
                continue
            names = [name for name in self.files[path] if not is_training_state(name)]
            entries = list(self._manifests(path) or self._entries(path, names))
            claimed.update(part for entry in entries for part in entry.parts)
            holders.update(entry.folder for entry in entries)
            if not entries and any(map(is_gguf_companion, names)):
                self.passed_over.append((path, NO_MODEL))
            elif not entries and CONFIG in names:
                bare.append(path)
            yield from entries
        # An export's folder in a model has a copy of its config, and so has a folder of quantisations or checkpoints.
        near = {*map(posixpath.dirname, holders)}
        for path in bare:
            if path not in near and posixpath.dirname(path) not in holders and is_model_config(self.folder(path)):
                self.passed_over.append((path, NO_WEIGHTS))

    def _entries(self, path: str, names: Sequence[str]) -> Iterator[Discovered]:
        ggufs = [name for name in gguf_models(names) if not is_gguf_companion(name)]
        ggufs += [name for name in names if self._is_unnamed_gguf(path, name)]
        yield from (Discovered(path, name, is_gguf=True) for name in ggufs)
        models = safetensors_among(names)
        only_adapter = models == [ADAPTER] or not (models or ggufs)
        if ADAPTER_CONFIG in names and only_adapter and not any(name.startswith("pytorch_model") for name in names):
            yield Discovered(path, is_adapter=True, parts=self._parts(path, names))
        elif models:
            named = len(safetensors_among(self.files[path])) > 1  # the folder alone would be ambiguous
            yield from (Discovered(path, name * named, parts=self._parts(path, names)) for name in models)
        elif not ggufs and self._is_model_without_weights(path, names):
            yield Discovered(path, parts=self._parts(path, names))
        elif MODULES in names and (modules := self._modules(path)) and modules[0] in self.files:
            # Early sentence-transformers keep the transformer in a subfolder too.
            yield from (
                each._replace(parts=tuple(modules)) for each in self._entries(modules[0], self.files[modules[0]])
            )

    def _is_model_without_weights(self, path: str, names: Sequence[str]) -> bool:
        """A pickled model is a checkpoint that cannot be read, and must not pass as no checkpoint."""
        if any(re.fullmatch(_PICKLED_MODEL, name) for name in names):
            return True
        wanted = self._config_only or any(re.fullmatch(_PICKLE, name) for name in names)
        return wanted and CONFIG in names and is_model_config(self.folder(path))

    def _is_unnamed_gguf(self, path: str, name: str) -> bool:
        """In a bucket, a look at every such file would be a request each."""
        if not re.fullmatch(_ANY_NAME, name) or not (isinstance(self.root, LocalFolder) or name.startswith("sha256-")):
            return False
        if self._is_store(posixpath.dirname(path)) and posixpath.basename(path) == "blobs":
            return False
        with suppress(CheckpointError, Damaged):
            head = self.folder(path).head(name, 1024)
            return head is not None and kind_of(head) == "gguf"
        return False

    def _is_store(self, path: str) -> bool:
        both = (posixpath.join(path, name) in self.files for name in ("blobs", "manifests"))
        return isinstance(self.root, LocalFolder) and all(both)

    def _manifests(self, path: str) -> list[Discovered]:
        """The models of an Ollama store are its manifests, not its blobs."""
        found = re.fullmatch(MANIFEST, f"{path}/tag")
        if not found or not self._is_store(found["store"].rstrip("/")):
            return []
        return [Discovered(path, name, is_gguf=True) for name in self.files[path]]

    def _parts(self, path: str, names: Sequence[str]) -> tuple[str, ...]:
        if path not in self._children:
            return ()
        parts = [posixpath.join(path, TEMPLATES), *(self._modules(path) if MODULES in names else ())]
        if any(CONFIG not in self.files[each] for each in self._children[path]):
            for index in filter(is_index, names):
                with suppress(CheckpointError):  # the check will say what is wrong with it
                    shards = shards_of_index(self.folder(path), index, Findings()).files
                    parts += {posixpath.join(path, posixpath.dirname(name)) for name in shards if "/" in name}
        return tuple(parts)

    def _modules(self, path: str) -> list[str]:
        """The subfolders that sentence-transformers loads as parts of one model."""
        with suppress(CheckpointError):
            return [posixpath.join(path, own) for _, own in listed_modules(SideFiles(self.folder(path))) if own]
        return []


def _lineage(path: str) -> Iterator[str]:
    """A path and the folders above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]
