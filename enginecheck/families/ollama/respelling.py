"""From Ollama's spelling of a GGUF to llama.cpp's, in which the families read it. No weight is changed."""

from collections.abc import Callable
from typing import NamedTuple

from enginecheck.families.ollama.editing import EditedHeader
from enginecheck.loader import Checkpoint
from enginecheck.loader.containers.gguf_values import LazyArray
from enginecheck.loader.vocabulary import MODEL_KEY, PRE_KEY, STOP_KEYS, TEMPLATE_KEY, TOKENS_KEY
from enginecheck.refusals.words import counted

_PARTS = {
    "the vision tower": ("v.", "mm.", "vision_tower.", "model.vision_tower."),
    "the audio tower": ("a.",),
    "the draft (MTP) head": ("mtp.",),
}
PACKED = tuple(start for starts in _PARTS.values() for start in starts)
"""How the names start of the tensors that Ollama packs into the file beside the text model."""

_TOWER_KEYS = ("vision.", "audio.", "mm.")
_FOR_IMAGES = (
    *("image_token_id", "image_token_index", "spatial_merge_size"),
    *("vision_start_token_id", "vision_end_token_id"),
)
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009


def _gemma3(h: EditedHeader) -> None:
    h.move({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    h.default("attention.layer_norm_rms_epsilon", 1e-6)
    h.default("rope.freq_base", 1e6)
    if h.number("context_length") >= 131072:  # 4B, 12B and 27B, whose files leave their scaling out
        h.default("rope.scaling.type", "linear")
        h.default("rope.scaling.factor", 8.0)
    if h.get("block_count") == 26 and h.number("attention.sliding_window") < h.number("context_length"):
        h.drop("final_logit_softcapping")  # 1B's file has a cap that the model lacks
    if rows := h.size("token_embd.weight", -2):  # the tokens for images have no rows
        for key in (TOKENS_KEY, "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            if isinstance(values := h.get(key), list | LazyArray) and len(values) > rows:
                h.metadata[key] = _first(values, rows)
    if h.get(TOKENS_KEY) is not None:
        h.default("tokenizer.ggml.add_space_prefix", False)
        h.default(TEMPLATE_KEY, _GEMMA3_TEMPLATE)


def _first(values: list[object] | LazyArray, count: int) -> LazyArray:
    return LazyArray(count, lambda: values[:count])


def _gemma4(h: EditedHeader) -> None:
    h.rename(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")
    h.default("final_logit_softcapping", 0.0)
    if h.get(MODEL_KEY) == "llama":
        h.set(MODEL_KEY, "gemma4")


def _gptoss(h: EditedHeader) -> None:
    h.become("gpt-oss")
    h.default("rope.scaling.type", "yarn")
    if width := h.size("blk.0.ffn_gate_exps.weight", -2):
        h.default("expert_feed_forward_length", width)
    h.rename(r"\.attn_out\.", ".attn_output.")
    h.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    h.rename(r"\.ffn_norm\.", ".post_attention_norm.")


def _olmo3(h: EditedHeader) -> None:
    h.become("olmo2")
    h.drop("rope.scaling.attn_factor")  # YaRN's own magnitude, which would be applied twice


def _lfm2(h: EditedHeader) -> None:
    h.rename(r"^output_norm\.weight$", "token_embd_norm.weight")
    if width := h.size("blk.0.ffn_gate.weight", -2):
        h.set("feed_forward_length", width)


def _mistral3(h: EditedHeader) -> None:
    betas = {f"rope.scaling.{key}": f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow")}
    for key in betas:
        h.drop_if(key, 0)
    if h.get("rope.scaling.type") in ("", "default"):
        h.drop("rope.scaling.type", "rope.scaling.factor")
    h.move(betas | {"rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier"})
    h.move({"rope.scaling_beta": "attention.temperature_scale"})
    h.drop_if("rope.scaling.mscale", 1)


def _qwen35(h: EditedHeader) -> None:
    if "blk.0.ssm_ba.weight" in h.tensors and not h.get("ssm.v_head_reordered"):
        h.become("qwen3next")  # which Ollama 0.24 converts under the name qwen35moe
    h.rename(r"\.ssm_dt$", ".ssm_dt.bias")
    if (heads := h.items("attention.head_count_kv")) and all(type(each) is int for each in heads):
        if 0 in heads:
            h.default("attention.recurrent_layers", [not each for each in heads])
        if len(counts := set(heads) - {0}) == 1:
            h.set("attention.head_count_kv", counts.pop())
    h.move({"mrope_sections": "rope.dimension_sections", "rope.mrope_section": "rope.dimension_sections"})
    if h.architecture == "qwen3next":
        h.drop("rope.dimension_sections")
    elif len(sections := h.items("rope.dimension_sections")) == 3:
        h.set("rope.dimension_sections", [*sections, 0])
    h.drop("rope.mrope_interleaved")  # in text, every axis has the same position
    h.drop_if("ssm.v_head_reordered", h.architecture != "qwen3next")
    h.drop_if("norm_top_k_prob", True)


def _qwen_vl(h: EditedHeader) -> None:
    """On text, the three axes of its rope have the same position, which leaves the plain language model."""
    h.become({"qwen25vl": "qwen2", "qwen3vl": "qwen3", "qwen3vlmoe": "qwen3moe"}[h.architecture])
    h.drop("rope.mrope_section", "mrope_sections")
    h.drop_if("norm_top_k_prob", True)


def _glm4moelite(h: EditedHeader) -> None:
    """Ollama states a head's sizes where llama.cpp states the cache's, and the other way round."""
    h.become("deepseek2")
    rank = h.number("attention.kv_lora_rank")
    for key, cached in (("key_length", rank + h.number("rope.dimension_count")), ("value_length", rank)):
        h.drop(f"attention.{key}_mla")
        h.move({f"attention.{key}": f"attention.{key}_mla"})
        h.set(f"attention.{key}", cached)
    h.set("attention.head_count_kv", 1)


def _llama4(h: EditedHeader) -> None:
    h.drop_if("attention.head_dim", h.get("attention.key_length"))
    h.drop_if("attention.chunk_size", 8192)
    h.drop_if("use_qk_norm", h.get("expert_count") != 128)


def _llama(h: EditedHeader) -> None:
    h.drop_if("attention.head_dim", h.get("attention.key_length"))
    if _early_llama3(h.source):
        if h.get(PRE_KEY) in (None, "", "default"):
            h.set(PRE_KEY, "llama-bpe")
        h.default(STOP_KEYS[1], _LLAMA3_END_OF_TURN)


def _early_llama3(checkpoint: Checkpoint) -> bool:
    """Nothing in such a file shows that Ollama wrote it, so only a model in its store counts."""
    metadata = checkpoint.config or {}
    tokens = metadata.get(TOKENS_KEY)
    gap = metadata.get(PRE_KEY) in (None, "", "default") or metadata.get(STOP_KEYS[0]) == _LLAMA3_END_OF_TEXT
    if not (checkpoint.modelfile and gap and isinstance(tokens, LazyArray) and len(tokens) > _LLAMA3_END_OF_TURN):
        return False
    return bool(tokens[_LLAMA3_END_OF_TURN] == "<|eot_id|>")


class _Spelling(NamedTuple):
    """Any of `keys`, `tensors` and `test` marks a file. With none, the architecture's name is Ollama's own."""

    respell: Callable[[EditedHeader], None]
    keys: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # how their names start
    test: Callable[[Checkpoint], bool] | None = None
    pre: str = ""  # the pre-tokenizer that Ollama uses where the file says "default"


def _lacks_sections(checkpoint: Checkpoint) -> bool:
    return not any(key.endswith(".rope.dimension_sections") for key in checkpoint.config or {})


def _has_bare_dt(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(".ssm_dt") for name in checkpoint.tensors)


_QWEN35 = _Spelling(_qwen35, ("ssm.v_head_reordered", "rope.mrope_interleaved"), PACKED, _has_bare_dt, "qwen35")
_QWEN3_VL = _Spelling(_qwen_vl, test=_lacks_sections, pre="qwen2")
_SPELLINGS = {
    "gemma3": _Spelling(_gemma3, ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image"), PACKED),
    "gemma4": _Spelling(_gemma4, tensors=PACKED, test=lambda each: (each.config or {}).get(MODEL_KEY) == "llama"),
    "glm4moelite": _Spelling(_glm4moelite, pre="glm4"),
    "gptoss": _Spelling(_gptoss, pre="gpt-4o"),
    "lfm2": _Spelling(_lfm2, test=lambda each: "output_norm.weight" in each.tensors, pre="lfm2"),
    "llama": _Spelling(_llama, ("attention.head_dim",), test=_early_llama3),
    "llama4": _Spelling(_llama4, ("attention.chunk_size", "use_qk_norm"), PACKED, pre="llama4"),
    "mistral3": _Spelling(
        _mistral3, ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"), PACKED, pre="tekken"
    ),
    "olmo3": _Spelling(_olmo3, pre="dbrx"),
    "qwen25vl": _Spelling(_qwen_vl, pre="qwen2"),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3next": _Spelling(_qwen35, test=_has_bare_dt, pre="qwen2"),
    "qwen3vl": _QWEN3_VL,
    "qwen3vlmoe": _QWEN3_VL,
}


def respelled(checkpoint: Checkpoint) -> Checkpoint:
    """A GGUF in llama.cpp's spelling. If it was in Ollama's, the result's `stored` is the file as it is."""
    architecture = str((checkpoint.config or {}).get("general.architecture"))
    spelling = _SPELLINGS.get(architecture)
    if not (spelling and _is_marked(checkpoint, architecture, spelling)):
        return checkpoint
    h = EditedHeader(checkpoint)
    own = [key.removeprefix(f"{architecture}.") for key in h.metadata]
    h.drop(*_FOR_IMAGES, *(key for key in own if key.startswith(_TOWER_KEYS)))
    spelling.respell(h)
    if spelling.pre and h.get(MODEL_KEY) == "gpt2" and h.get(PRE_KEY) in (None, "", "default"):
        h.set(PRE_KEY, spelling.pre)
    further = [each for each in h.items(f"{STOP_KEYS[0]}s") if type(each) is int and 0 <= each != h.get(STOP_KEYS[0])]
    for key, token in zip(STOP_KEYS[1:], further, strict=False):
        h.default(key, token)
    found = h.checkpoint()
    found.stored = checkpoint
    found.findings.note("gguf.ollama-spelling", f"read Ollama's own spelling of {architecture}")
    for what, starts in _PARTS.items() if architecture != "llama" else ():
        if names := [name for name in found.tensors if name.startswith(starts)]:
            found.findings.note("tensor.left-out", f"left out: {what}, {counted(len(names))}", names[0])
            found.tensors = {name: info for name, info in found.tensors.items() if not name.startswith(starts)}
    return found


def _is_marked(checkpoint: Checkpoint, architecture: str, spelling: _Spelling) -> bool:
    if not (spelling.keys or spelling.tensors or spelling.test):
        return True
    if "dense.0.weight" in checkpoint.tensors:  # EmbeddingGemma, which Ollama also calls gemma3
        return False
    return (
        any(f"{architecture}.{key}" in (checkpoint.config or {}) for key in spelling.keys)
        or bool(spelling.tensors and any(name.startswith(spelling.tensors) for name in checkpoint.tensors))
        or bool(spelling.test and spelling.test(checkpoint))
    )
