"""How `gemma-embedding` is loaded, and converted without `--sentence-transformers-dense-modules`."""

from enginecheck.runtimes.llamacpp.architectures import gemma3
from enginecheck.runtimes.llamacpp.converted_header import WINDOW, Header
from enginecheck.runtimes.llamacpp.converted_pooling import pooling_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter
from enginecheck.runtimes.llamacpp.loading import Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    gemma3.keys(h, c)
    if c.given.get("sliding_window") is None:
        raise Unconvertible("sliding_window", "config.json has no sliding_window")
    h.copy(WINDOW)
    pooling_keys(h, c)


def rename(name: str, _: ConverterConfig) -> str | None:
    """It does not open the folders of sentence-transformers' modules."""
    return None if "/" in name else name


def assertions(keys: Numbers) -> Assertions:
    """It makes a mask for each kind of layer, and aborts at one that is unused."""
    yield "block_count", len(set(keys.sliding(6))) < 2, "llama.cpp aborts unless some layers slide and some do not"


_TASKS = frozenset(("embed", "generate"))  # one that generates would become an encoder, which is a drift
CONVERTERS = {
    "Gemma3TextModel": Converter(
        "gemma-embedding", keys, bare=True, vocabulary="either", tokenizer_type="BPE", tasks=_TASKS, rename=rename
    )
}
LOADING = Loading(assertions=assertions)
