"""How `llama` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import VOCABULARY, Header, default_keys, llama3_divisors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    if "draft_vocab_size" in c.values and c.depth == 1:
        raise Unconvertible(
            c.path("draft_vocab_size"), "it treats a model of one layer with draft_vocab_size as EAGLE-3"
        )
    default_keys(h, c)
    h.copy(VOCABULARY)
    h.put("rope.dimension_count", "u32", c.head)
    if c.get("rope.rope_type") == "llama3":
        h.generate("rope_freqs", llama3_divisors(c))


CONVERTER = Converter("llama", keys, (tensors.drop_text_model, tensors.mixtral), bare=True, vocabulary="llama")
CONVERTERS = for_classes(CONVERTER, "Llama LLaMA VLlama3 Mistral Mixtral IQuestCoder", "Llava", "LlamaModel")
CONVERTERS |= for_classes(Converter("llama", keys, bare=True, vocabulary="sentencepiece"), "InternLM3")
LOADING = Loading(types={"vocab_size": "u32"})
