"""transformers' tokenizer classes: which one AutoTokenizer picks, and how it sets the tokenizer up.

A class takes only the vocabulary, the merges and the post-processor from tokenizer.json, and brings its own normalizer,
pre-tokenizer and decoder. Classes that are not listed here use the file as it is.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from enginecheck.text import encoder_classes
from enginecheck.text.lexicon import SPACE

PLAIN = "TokenizersBackend"

_MODEL_TYPES = {
    PLAIN: "aria beam bigbird_pegasus flex_olmo glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe got_ocr2 gpt_bigcode"
    " granite granitemoe granitemoehybrid granitemoeshared kimi_k25 kimi_linear mimo_v2_flash minicpmv4_6"
    " minicpmv4_7 olmo2 olmo3 olmo_hybrid persimmon stablelm ministral ministral3 mistral mistral3 mistral_large4"
    " mixtral pixtral umt5 voxtral xlm-roberta-xl",
    "GPT2Tokenizer": "codegen dbrx emu3 gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    "Qwen2Tokenizer": "internvl ovis2 qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe"
    " qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe moss_transcribe_diarize dots3_note hunyuan_vl"
    " llava_onevision1_5 qianfan_ocr lighton_ocr",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4 qwen4_exp qwen4_moe qwen4_moe_text"
    " qwen4_text",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma zaya",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "BertTokenizer": "bert distilbert electra ernie git megatron-bert nomic_bert",
    "MPNetTokenizer": "mpnet",
    "RobertaTokenizer": "bart data2vec-text roberta roberta-prelayernorm",
    "T5Tokenizer": "mt5 musicgen musicgen_melody t5",
    "XLMRobertaTokenizer": "trocr xlm-roberta xmod",
    "AlbertTokenizer": "albert",
    "DebertaV2Tokenizer": "deberta-v2",
    "CohereTokenizer": "aya_vision cohere cohere2",
}
_OVERRULED = (
    "arctic chatlm ernie4_5 ernie4_5_moe fuyu h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder"
    " jamba llava llava_next minicpm3 minicpmv minimax_m2 modernbert modernbert-decoder molmo molmo2 nemotron"
    " paddleocr_vl phi3 phi3_v phimoe qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp smolvlm step3_vl"
    " vipllava"
)
OVERRULED = frozenset(_OVERRULED.split())
"""Model types whose checkpoints are known to name the wrong class."""

CLASS_OF_MODEL = dict.fromkeys(OVERRULED, PLAIN)
CLASS_OF_MODEL |= {model: name for name, models in _MODEL_TYPES.items() for model in models.split()}

_SAME_AS = {
    "ElectraTokenizer": "BertTokenizer",
    "BartTokenizer": "RobertaTokenizer",
    "MT5Tokenizer": "T5Tokenizer",
    "WhisperTokenizer": "GPT2Tokenizer",
}
_END = "<|endoftext|>"
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_QWEN = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA,
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoXTokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
    "CohereTokenizer": {
        **{f"{role}_token": f"<{role.upper()}>" for role in ("unk", "sep", "pad", "cls")},
        **{"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>", "mask_token": "<MASK_TOKEN>"},
    },
    **encoder_classes.TOKENS,
}
"""The classes that are known here, with the special tokens that each has unless the settings name others."""

SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}


def pick_class(config: Mapping[str, Any], settings: Mapping[str, Any], byte_level: bool) -> str:
    """The name of a class in DEFAULT_TOKENS, or PLAIN. `settings` is tokenizer_config.json."""
    model = str(config.get("model_type"))
    usual = CLASS_OF_MODEL.get(model)
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or usual).removesuffix("Fast")
    named = _SAME_AS.get(named, named)
    if named == "LlamaTokenizer" and byte_level and model not in OVERRULED:
        return PLAIN
    if usual and (usual == PLAIN or model in OVERRULED):
        return usual
    return named if named in DEFAULT_TOKENS else PLAIN


def set_up(tokenizer: Any, name: str, settings: Mapping[str, Any], unknown: str | None) -> None:
    """Give a BPE tokenizer the stages of the class `name`."""
    model = tokenizer.model
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.ignore_merges = False
    model.fuse_unk = model.byte_fallback = name in SENTENCEPIECE_CLASSES
    model.unk_token = unknown if name in ("GemmaTokenizer", "CodeLlamaTokenizer") else None
    stages = _sentencepiece_stages if name in SENTENCEPIECE_CLASSES else _byte_level_stages
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = stages(name, settings)


def sentencepiece_decoder(pads_start: bool) -> Any:
    """The decoder that turns ▁ and byte tokens back into text."""
    strip = [decoders.Strip(" ", left=1)] if pads_start else []
    return decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip])


def _sentencepiece_stages(name: str, settings: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    if name == "GemmaTokenizer":
        return normalizers.Replace(" ", SPACE), None, sentencepiece_decoder(False)
    pads_start = settings.get("add_prefix_space") is not False
    scheme = "always" if name == "LlamaTokenizer" and settings.get("legacy") else "first"
    spaces = pre_tokenizers.Metaspace(SPACE, scheme if pads_start else "never", split=False)
    return None, spaces, sentencepiece_decoder(pads_start or name == "CodeLlamaTokenizer")


def _byte_level_stages(name: str, settings: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if name == "CohereTokenizer" else []
    if letters := _QWEN_LETTERS.get(name):
        words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
        rest = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps.append(pre_tokenizers.Split(Regex(f"{words}|{rest}"), "isolated"))
    pads_start = bool(settings.get("add_prefix_space"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=pads_start, use_regex=not letters))
    normalizer = None if name == "GPT2Tokenizer" else normalizers.NFC()
    return normalizer, pre_tokenizers.Sequence(steps), decoders.ByteLevel()
