"""How `bert` is converted, from BERT, DistilBERT and the RoBERTas, and `nomic-bert`, whose class is listed with it."""

import re
from functools import partial

from enginecheck.runtimes.llamacpp.converted_header import LAYER_EPS, Header, default_keys
from enginecheck.runtimes.llamacpp.converted_pooling import ENCODER_TASKS, labels, pooling_keys
from enginecheck.runtimes.llamacpp.converted_tensors import LayerTensors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter

_TYPE_COUNT = "tokenizer.ggml.token_type_count"
# The last are the weights of sentence-transformers' modules, which lie in folders that it does not open.
_DROPPED = re.compile(r"embeddings\.position_ids$|pooler\.dense\.|cls\.(predictions|seq_relationship)|[^/]+/")
_HEADS = {"classifier.dense": "cls", "pre_classifier": "cls", "head.dense": "cls", "head.norm": "cls.norm"}
_HEADS |= {"classifier.out_proj": "cls.output"}
_OLD_ENDS = {"gamma": "weight", "beta": "bias"}
_DISTILBERT = {"embedding_length": "dim", "feed_forward_length": "hidden_dim", "attention.head_count": "n_heads"}
_NOMIC = dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
_NOMIC_ROPE = {"rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None}


def rename(name: str, c: ConverterConfig, prefix: str = "") -> str | None:
    """A tensor's name without the class's `prefix`, and a head's as in the GGUF."""
    module, _, end = name.removeprefix(prefix).removeprefix("bert.").rpartition(".")
    end = _OLD_ENDS.get(end, end)
    if _DROPPED.match(f"{module}.{end}") or (prefix == "distilbert." and module.startswith("vocab_")):
        return None
    if module == "classifier":
        return f"{'cls.output' if labels(c) else 'cls'}.{end}"
    return f"{_HEADS.get(module, module)}.{end}"


def encoder_keys(h: Header, c: ConverterConfig) -> None:
    """The keys that all these converters write."""
    default_keys(h, c)
    h.put("attention.causal", "bool", False)
    pooling_keys(h, c)
    if names := labels(c):
        h.put("classifier.output_labels", "str", names)


def keys(h: Header, c: ConverterConfig) -> None:
    """BERT's keys. Its config has no rope for transformers to give a theta."""
    if "rope_theta" not in c.family.defaults:
        c.rope = {}
    encoder_keys(h, c)
    h.metadata[_TYPE_COUNT], h.types[_TYPE_COUNT] = c.values.get("type_vocab_size", 1), "u32"


def _distilbert_keys(h: Header, c: ConverterConfig) -> None:
    h.put(LAYER_EPS[0], "f32", 1e-12)
    h.copy(*((key, "u32", own) for key, own in _DISTILBERT.items()))
    keys(h, c)


def _roberta_keys(h: Header, c: ConverterConfig) -> None:
    c.values["max_position_embeddings"] -= _padding_rows(c)
    keys(h, c)


def _xlm_roberta_keys(h: Header, c: ConverterConfig) -> None:
    if c.get("lora_adaptations"):
        raise Unconvertible(c.last, "it takes a model with lora_adaptations for jina-embeddings-v3")
    _roberta_keys(h, c)


def _padding_rows(c: ConverterConfig) -> int:
    return 0 if (pad := c.get("pad_token_id")) is None else int(pad) + 1


def _cut_positions(layer: LayerTensors) -> None:
    """The positions up to the padding id's are cut off."""
    if shape := layer.shapes.get(role := "embed_positions.weight"):
        layer.shapes[role] = (shape[0] - _padding_rows(layer.config), shape[1])


def _nomic_keys(h: Header, c: ConverterConfig) -> None:
    """It asserts the keys of the published config, which transformers neither reads nor writes."""
    if c.get("moe_every_n_layers"):
        raise Unconvertible(c.last, "it takes a model with moe_every_n_layers to have experts")
    if c.need("n_positions") not in (2048, 8192):
        raise Unconvertible(c.last, "it takes only 2048 or 8192 as n_positions")
    c.values.setdefault("max_trained_positions", 2048)
    for key, value in {"max_trained_positions": 2048, "activation_function": "swiglu", **_NOMIC, **_NOMIC_ROPE}.items():
        if key not in c.values or c.get(key) != value:
            raise Unconvertible(key, f"it needs {key} to be in config.json, as {value!r}")
    c.values["head_dim"] = c.head
    keys(h, c)


def _converter(prefix: str = "") -> Converter:
    renamed = partial(rename, prefix=prefix)
    return Converter("bert", keys, bare=True, tasks=ENCODER_TASKS, rename=renamed, tokenizer_type="WordPiece")


_ROBERTA = _converter("roberta.")._replace(keys=_roberta_keys, reshape=(_cut_positions,), tokenizer_type="BPE")
_XLM_ROBERTA = _ROBERTA._replace(keys=_xlm_roberta_keys, vocabulary="xlm-roberta", tokenizer_type=None)
_DISTILLED = _converter("distilbert.")._replace(keys=_distilbert_keys)
_SEQUENCE = "ForSequenceClassification"

CONVERTERS = {
    **{f"Bert{head}": _converter() for head in ("Model", "ForMaskedLM", _SEQUENCE)},
    **{f"DistilBert{head}": _DISTILLED for head in ("Model", "ForMaskedLM", _SEQUENCE)},
    **{f"Roberta{head}": _ROBERTA for head in ("Model", _SEQUENCE)},
    **{f"XLMRoberta{head}": _XLM_ROBERTA for head in ("Model", _SEQUENCE)},
    "NomicBertModel": _converter()._replace(architecture="nomic-bert", keys=_nomic_keys),
}
