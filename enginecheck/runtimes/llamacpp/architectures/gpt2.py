"""How `gpt2` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import LAYER_EPS, SIZES, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(("context_length", "u32", "n_ctx"), SIZES[1], SIZES[3], LAYER_EPS, needed=True)
    h.put("feed_forward_length", "u32", 4 * c.need("n_embd"))


CONVERTERS = for_classes(Converter("gpt2", keys, (tensors.flip_matrices,), bare=True), others="GPT2LMHeadModel")
LOADING = Loading(square=True, ignored=("rope.dimension_count",))
