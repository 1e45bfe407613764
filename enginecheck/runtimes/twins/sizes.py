"""Cuts heads, widths, experts and the vocabulary, by the names that configs and GGUF files have for them.

Depth and head sizes stay, since engines infer other things from them. No size grows, except the vocabulary.
"""

from typing import Any, NamedTuple

from enginecheck.runtimes.twins.keys import Keys

VOCABULARY = 512
SPECIAL_IDS = 32  # the config's token ids are all below this

HIDDEN = r"hidden_size|n_embd|n_embed|d_model|embedding_length"
_LIKE_HIDDEN = r"word_embed_proj_dim|block_dim|conv_dim(_out)?|emb_dim|embedding_(size|dim)|lru_width|model_dim"
HEADS = r"(swa_)?num_attention_heads(_per_layer)?|n_heads?|attention\.head_count|((num_)?decoder_)?attention_heads"
_KV_HEADS = r"(swa_)?num_(global_)?key_value_heads|num_kv_heads|n_head_kv|kv_n_heads|attention\.head_count_kv"
_HEAD_SIZE = r"head_dim|attention\.key_length"
_STATE_HEADS = r"mamba_(n|num)_heads|n_mamba_heads|linear_num_(value_)?heads|ssm\.time_step_rank"
_STATE_GROUPS = r"(mamba_)?(n|num)_?groups|linear_num_key_heads|ssm\.group_count"
_STATE_WIDTH = r"mamba_d_ssm|ssm\.inner_size"
_FOUR_TIMES = r"n_inner|ffn_hidden_size"
_WIDTHS = (
    r"\w*intermediate_size(_mlp)?|\w*ffn_hidden_size|n_inner|(decoder_)?ffn_dim|block_ff_dim|d_ff|dff"
    r"|\w*feed_forward_length|[qo]_lora_rank|moe_latent_size|hc_lowrank"
)
EXPERTS = r"num_(local_)?experts|n_routed_experts|moe_num_experts|expert_count"
_TOP = r"num_experts_per_tok(en)?|experts_per_token|moe_k|moe_top_?k|top_k_experts|expert_used_count"
_GROUPS, _KEPT_GROUPS = r"n_group|num_expert_group|expert_group_count", r"topk_group|expert_group_used_count"
VOCABULARIES = r"(unpadded_|padded_)?vocab_size(_per_layer_input)?"


class Cut(NamedTuple):
    """One way to cut a config."""

    heads: int
    proportional: bool  # the width shrinks as the heads do, even where it is not heads x head size
    step: int  # every width is a multiple of this


def head_keys(keys: Keys) -> tuple[str, str]:
    """The patterns of attention heads and of recurrent heads. `num_heads` is the latter only in a pure Mamba."""
    mamba = keys.first("state_size") and not keys.first(HEADS)
    return (HEADS, f"{_STATE_HEADS}|num_heads") if mamba else (f"{HEADS}|num_heads", _STATE_HEADS)


def cut_sizes(keys: Keys, cut: Cut) -> int:
    """Record the changes of every size in `keys`, and return the new width."""
    attention, recurrent = head_keys(keys)
    real = keys.first(HIDDEN)
    hidden = real if keys.kept(HIDDEN) else _hidden(keys, cut, keys.first(attention))
    keys.resize(f"{HIDDEN}|{_LIKE_HIDDEN}", lambda value: hidden if value == real else value)
    keys.resize("dim_model_base", lambda value: max(value * hidden // real, 1))  # the logits' scale is their ratio
    _cut_heads(keys, attention, cut.heads)
    _cut_recurrent_heads(keys, recurrent, hidden / real)
    # Engines derive these widths, GPT-NeoX's among them, as four times the model's.
    derived = f"{_FOUR_TIMES}|intermediate_size" if keys.paths("use_parallel_residual|rotary_pct") else _FOUR_TIMES
    _cut_widths(keys, cut.step, derived)
    keys.resize(derived, lambda value: 4 * hidden if value == 4 * real else _width(keys, cut.step, value))
    _cut_experts(keys, 4 if cut.step < 256 or keys.first(_GROUPS) < 2 else 2)
    keys.resize("o_groups", lambda value: min(value, 2))
    keys.resize("index(er)?_n_heads", lambda value: min(value, 32))  # with few, ReLU leaves many keys tied at 0
    keys.resize("(mamba_)?chunk_size", lambda value: min(value, 64))  # so that a state passes between chunks
    return hidden


def _hidden(keys: Keys, cut: Cut, heads: int) -> int:
    real, size = keys.first(HIDDEN), keys.first(_HEAD_SIZE)
    if heads:
        share = real * min(cut.heads, heads) // heads
        # Engines derive the head size, or Gemma's query scale, from the width over the heads.
        if cut.proportional or real / heads in (size or real // heads, keys.first("query_pre_attn_scalar")):
            return share
    hidden = _round_up(32 * cut.heads, cut.step)
    return min(hidden + cut.step if heads and hidden == size * cut.heads else hidden, real)


def _cut_heads(keys: Keys, pattern: str, heads: int) -> None:
    """Multi-head, grouped and multi-query attention each stay what they are."""
    real = max(keys.numbers(pattern), default=0)
    if real > heads:
        keys.resize(pattern, lambda value: min(value, heads))
        keys.resize(_KV_HEADS, lambda value: heads if value == real else min(value, 2))


def _cut_recurrent_heads(keys: Keys, pattern: str, ratio: float) -> None:
    """Mamba's heads fill a multiple of the width, so they shrink as it does."""
    real, real_groups = keys.first(pattern), keys.first(_STATE_GROUPS) or 1
    if not real or ratio == 1:
        return
    groups = real_groups if keys.kept(_STATE_GROUPS) else min(real_groups, 2)
    heads = groups if real == real_groups else max(_round_up(round(real * ratio), groups), 2 * groups)
    heads = real if keys.kept(pattern) else min(heads, real)
    keys.resize(_STATE_GROUPS, lambda _: groups)
    keys.resize(pattern, lambda _: heads)
    keys.resize(_STATE_WIDTH, lambda value: value * heads // real)


def _cut_widths(keys: Keys, step: int, derived: str) -> None:
    for path in set(keys.paths(_WIDTHS)) - set(keys.paths(derived)):
        keys.map(path, lambda value: _width(keys, step, value) if type(value) is int and value > 0 else value, "size")


def _width(keys: Keys, step: int, real: int) -> int:
    """Widths that differ still do, so that an engine that reads the wrong key still gets a wrong shape."""
    widths = sorted(set(keys.numbers(_WIDTHS)))
    return min(real, step * (widths.index(real) + 1) if len(widths) > 1 else max(step, 64))


def _cut_experts(keys: Keys, in_group: int) -> None:
    """Each limit on the choice of experts that binds in the source still does."""

    def cut(pattern: str, most: int) -> int:
        real = keys.first(pattern) or 1
        return real if keys.kept(pattern) else min(real, most)

    real, real_top, real_groups = keys.first(EXPERTS), keys.first(_TOP), keys.first(_GROUPS) or 1
    limited = keys.first(_KEPT_GROUPS) < real_groups
    kept = cut(_KEPT_GROUPS, 2)
    groups = cut(_GROUPS, 2 * kept if limited else kept)
    top = cut(_TOP, kept + 1 if limited else 2)
    count = cut(EXPERTS, _round_up(max(in_group * groups, 2 * top), groups))
    if count < real or keys.kept(EXPERTS):
        keys.resize(EXPERTS, lambda _: count)
        keys.resize(_TOP, lambda _: count if real_top == real else top)
        keys.resize(_GROUPS, lambda _: groups)
        keys.resize(_KEPT_GROUPS, lambda _: kept if limited else groups)


def cut_vocabulary(keys: Keys, size: int) -> None:
    """Set the vocabulary's size, and move the config's token ids below SPECIAL_IDS. Equal ids stay equal."""
    keys.resize(VOCABULARIES, lambda _: size)
    moved: dict[int, int] = {}

    def move(value: Any) -> Any:
        if type(value) is not int or value < 3:
            return value
        return moved.setdefault(value, min(3 + len(moved), SPECIAL_IDS - 1))

    for path in keys.paths(r"\w*token_(ids?|index)"):
        keys.map(path, move, "token")
    for path in keys.paths("vocab_size")[:1] if not keys.gguf else ():
        # A config class's default may be far outside the twin's vocabulary, and the embedding checks this one.
        if (padding := path.replace("vocab_size", "pad_token_id")) not in keys.real:
            keys.set(padding, 0, "token")


def cut_towers(keys: Keys, hidden: int) -> None:
    """A twin has no tensors for vision or audio towers. An engine that builds them anyway gets one small layer."""
    rules: dict[str, Any] = {
        r"num_hidden_layers|depth|num_(global_)?layers|num_blocks|encoder_layers|conf_num_hidden_layers": 1,
        r"intermediate_size|projector_(in|out)put_dim|vision_output_dim": 64,
        r"out_hidden_size": hidden,
        r"deepstack_visual_indexes|fullatt_block_indexes": [0],
    }
    for pattern, value in rules.items():
        for path in keys.paths(pattern, tower=True):
            if type(keys.real[path]) is type(value) and keys.real[path] > value:
                keys.set(path, value, "tower")


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
