"""An opened checkpoint: its headers and config, and the way to its files. No weight has been read."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from enginecheck.loader.pipeline import Pipeline
from enginecheck.refusals import Findings

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Told of long work: what is being done, how much of it is done, and of how much."""


class TensorInfo(NamedTuple):
    """Where a tensor lies.

    `shape` is row-major, outermost axis first, in GGUF too. `format` is the container's own name for the type ("BF16",
    "Q4_K", "I32"), or the name of a quantisation scheme. A tensor in a scheme has the name and shape of the float
    weight that it stands for, and `parts` holds the stored tensors by role.
    """

    name: str
    format: str
    shape: tuple[int, ...]
    file: int  # an index into Checkpoint.files
    offset: int  # from the start of the file
    nbytes: int
    parts: "Mapping[str, TensorInfo] | None" = None


class Digest(NamedTuple):
    """A file's size, and its header's size and CRC-32."""

    file_bytes: int
    header_bytes: int
    checksum: int


class Files(Protocol):
    """The folder, hub repository or URL that a checkpoint's files are in."""

    def read(self, name: str) -> bytes | None:
        """A small file such as `tokenizer.json`, whole; None if it is not there."""

    def exists(self, name: str) -> bool:
        """Whether a file is there."""

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Exactly `size` bytes of a file."""

    def each(self, work: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        """`work` for each name, in order. A remote folder works on several at a time."""

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        """A path to the file on this machine. A remote file is downloaded first."""


class Modelfile(Protocol):
    """What an Ollama manifest sets beside the weights. A blob is read when asked for, and may raise CheckpointError."""

    @property
    def manifest(self) -> str:
        """The manifest's path."""

    def template(self) -> str | None:
        """TEMPLATE, in Go's template language."""

    def system(self) -> str | None:
        """SYSTEM, the default system message."""

    def stops(self) -> tuple[str, ...]:
        """The strings of `PARAMETER stop`."""

    def renderer(self) -> str | None:
        """RENDERER, the name of Ollama's own code that builds prompts in the template's place."""

    def paths(self, kind: str) -> tuple[str, ...]:
        """The blobs of the layers of one kind, such as "adapter" or "projector"."""


@dataclass
class Checkpoint:
    """What the headers say.

    `config` is config.json for safetensors (None if there is none) and the metadata for GGUF, where a long array is a
    Sequence that is decoded on first use. `findings` holds what opening found, such as ignored files.
    `types` gives the stored type of each GGUF key: "u32", "f32", "bool", "str", "array[i32]" and so on.
    """

    name: str
    container: Literal["safetensors", "gguf"]
    config: Mapping[str, Any] | None
    tensors: dict[str, TensorInfo]
    files: Sequence[str]
    folder: Files
    findings: Findings = field(default_factory=Findings)
    types: Mapping[str, str] = field(default_factory=dict)
    digests: Mapping[str, Digest] = field(default_factory=dict)  # of GGUF files, whose headers are slow to parse again
    source: str = field(default="", repr=False)  # opens the same files again; it may hold a password, so never show it
    modelfile: Modelfile | None = None  # of an ollama:// source
    stored: "Checkpoint | None" = field(default=None, repr=False)  # the file as it is, if that is in Ollama's spelling
    pipeline: Pipeline | None = None  # of a sentence-transformers folder, once `with_modules` has read it
    activation_scales: Collection[str] = field(default=(), repr=False)  # stored, and taken out of `tensors`
    mlx: bool = False  # it is in the layout that mlx-lm saves; see formats/mlx_layout.py
    stored_names: Mapping[str, str] = field(default_factory=dict, repr=False)  # of the tensors that were renamed
    claimed_family: str | None = None  # the `model_type` that the user declared, which `config` then has
