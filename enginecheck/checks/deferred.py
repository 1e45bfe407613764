"""The tokenizer's checks, put off until a loaded engine's report is first read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from enginecheck.checks.judging import judge
from enginecheck.collector import collecting_rarely
from enginecheck.examine.examined import Examined
from enginecheck.loader import Progress
from enginecheck.loader.checkpoint import Files, T
from enginecheck.loader.vocabulary import GENERATION, tokenizer_file
from enginecheck.lowering import Target
from enginecheck.refusals import CheckpointError, Findings, Report

if TYPE_CHECKING:
    from enginecheck.engine.serving.defaults import CheckpointDefaults
    from enginecheck.text.codec import Codec

_BESIDE = {"vocab.json": ("merges.txt",), "source.spm": ("vocab.json", "target_vocab.json")}
_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
)


class _Copied:
    """A folder's tokenizer files as they are now, since a download may be deleted as soon as it is loaded."""

    def __init__(self, folder: Files, weights_alone: bool) -> None:
        self._folder = folder
        self._copies: dict[str, bytes | Exception | None] = {}
        if weights_alone:
            return
        source = tokenizer_file(folder)
        for name in (source, *_BESIDE.get(source, ()), *_SETTINGS) if source else (GENERATION,):
            try:
                self._copies[name] = folder.read(name)
            except (CheckpointError, OSError) as error:
                self._copies[name] = error

    def read(self, name: str) -> bytes | None:
        copy = self._copies.get(name)
        if isinstance(copy, Exception):
            raise copy
        return copy

    def exists(self, name: str) -> bool:
        return self._copies.get(name) is not None

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        return self._folder.read_range(name, offset, size)

    def each(self, work: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return map(work, names)

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        return self._folder.local_path(name, progress)


class DeferredText:
    """Parsing a tokenizer takes as long as the rest of `load`, and a caller with token ids never needs it."""

    def __init__(self, examined: Examined, target: Target) -> None:
        checkpoint = examined.checkpoint
        self._checkpoint = replace(checkpoint, folder=_Copied(checkpoint.folder, checkpoint.container == "gguf"))
        self._state: Examined | Report = examined
        self._codec = examined.codec
        self._target = target
        if target.runtime:  # its verdict reads the checkpoint's folder
            self.report()

    def report(self) -> Report:
        """The verdict, with what the tokenizer's checks add to it.

        It works on a copy and takes no lock, so that Ctrl-C or a fork in the middle leaves nothing half done.
        """
        state = self._state
        if isinstance(state, Examined):
            examined = replace(state, findings=Findings(), codec=self._codec)
            examined.findings.extend(state.findings)
            self._codec = examined.check_tokenizer(self._checkpoint) or self._codec
            self._state = state = judge(examined, self._target)
        return state

    def codec(self) -> "Codec":
        """Raises TextError if there is no usable tokenizer. Its checks, which need Jinja, wait for the report."""
        if self._codec is None:
            with collecting_rarely():
                from enginecheck.text.codec import Codec

                self._codec = Codec(self._checkpoint)
        return self._codec

    def defaults(self) -> "CheckpointDefaults":
        """The checkpoint's own settings for generating."""
        from enginecheck.engine.serving.defaults import checkpoint_defaults

        return checkpoint_defaults(self._checkpoint)
