"""What the models that take text share: a tokenizer that is parsed on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec


class HasTokenizer:
    """A subclass sets `_codec`, which parses the tokenizer."""

    _codec: "Callable[[], Codec]"
    _tokenizer: "Codec | None" = None

    @property
    def tokenizer(self) -> "Codec":
        """Raises TextError if the checkpoint has no usable one."""
        # Not a cached_property, whose lock in Python 3.11 a forked child could inherit while it is held.
        if self._tokenizer is None:
            self._tokenizer = self._codec()
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, codec: "Codec") -> None:
        self._tokenizer = codec
