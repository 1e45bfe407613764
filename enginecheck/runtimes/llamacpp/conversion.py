"""Whether conversion keeps a safetensors model: predict the GGUF's header, trace that, and compare the programs."""

import re
from collections.abc import Mapping

from enginecheck.compare.checkpoints import side
from enginecheck.compare.programs import Side, compare_programs
from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.options import Options
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.refusals import Findings, Program, Refusal
from enginecheck.refusals.comparison import Difference
from enginecheck.runtimes.llamacpp.assertions import metadata_faults
from enginecheck.runtimes.llamacpp.converter_config import ORIGINAL, Settings, Unconvertible
from enginecheck.runtimes.llamacpp.extras import is_read
from enginecheck.runtimes.llamacpp.header import Header
from enginecheck.runtimes.llamacpp.pinned import known
from enginecheck.runtimes.llamacpp.prediction import chosen_class, predict
from enginecheck.runtimes.llamacpp.quantised import require_dequantisable
from enginecheck.runtimes.llamacpp.recipes import RECIPES
from enginecheck.runtimes.llamacpp.tokenizer import judge_tokenizer
from enginecheck.runtimes.llamacpp.tokenizer_losses import warn_of_losses

# The keys that can make a converted tensor missing, unread or of another shape. The first pattern that fits counts.
_BEHIND_TENSORS = {
    r"^(output|token_embd)\.weight": "tie_word_embeddings",
    r"attn_\w+\.bias": "attention_bias qkv_bias use_bias",
    r"(ssm_conv1d|shortconv\.\w+)\.bias": "use_conv_bias conv_bias",
    r"(?<!exp_probs_b)\.bias": "mlp_bias use_bias",
    r"_shexp": "shared_expert_intermediate_size n_shared_experts",
    r"ffn_": "mlp_only_layers decoder_sparse_step moe_layers mlp_layer_types n_inner intermediate_size",
    r"attn_q(_a|_b)?\.|attn_q_a_norm": "q_lora_rank head_dim",
    r"attn_": "head_dim num_key_value_heads",
    r"position_embd": "n_ctx",
    r"per_layer_token_embd": "vocab_size_per_layer_input",
    r"rope_f": "rope_parameters rope_scaling",
}
# Keys behind a difference that only one family has.
_BEHIND = {
    "score scale": "scale_attn_weights scale_attn_by_inverse_layer_idx",
    "activation": "swiglu_alpha",
    "query temperature": "attn_temperature_tuning floor_scale attn_scale",
}
_ROPE_KEY = re.compile(r"[\w-]+\.rope\.(freq_base|scaling\.(type|factor|original_context_length))")
# What llama.cpp assumes for the keys of a rope block, where it does not get them.
_USUAL_ROPE = {
    **{"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1},
    **{"mscale": None, "mscale_all_dim": None, "rope_type": "default", "type": "default", ORIGINAL: None},
    "rotary_pct": 1,
}
_WITHOUT_ROPE = ("no_rope_layers", "no_rope_layer_interval", "layer_types", "sliding_window_pattern")
_BESIDE_ROPE = ("partial_rotary_factor", "rotary_pct", ORIGINAL)


def judge_conversion(examined: Examined, found: Findings) -> Findings:
    """Add what the converter could not do, what llama.cpp would not load, and what would silently change."""
    config = examined.checkpoint.config or {}
    name, key = chosen_class(config)
    if name not in RECIPES:
        if config:
            found.refuse(_no_recipe(name, key))
        return found
    if not examined.plan:
        return found
    recipe, settings = RECIPES[name], Settings(config)
    try:
        _require_usual_files(examined.checkpoint)
        require_dequantisable(examined.checkpoint, recipe.architecture, settings)
        _compare(examined, predict(examined, recipe, settings), examined.plan.context or 1, found)
    except Unconvertible as error:
        found.refuse(error.refusal)
    if examined.checkpoint.tensors:
        try:
            judge_tokenizer(examined.checkpoint, recipe.architecture, Settings(config), found)
        except Unconvertible as error:
            found.refuse(error.refusal)
        warn_of_losses(examined.checkpoint, recipe.architecture, found)
    return found


def _no_recipe(name: str | None, key: str) -> Program:
    if name in known("classes"):
        why = f"llama.cpp's converter takes {name}, but enginecheck has no GGUF spelling of it to verify the result by"
        return Program(why, code="llamacpp.unverified", key=key)
    what = f"does not know {name[:80]}" if name else "goes by the class in architectures, and the config names none"
    return Program(f"llama.cpp's converter {what}", code="llamacpp.unsupported", key=key)


def _require_usual_files(checkpoint: Checkpoint) -> None:
    names = [re.split(r"[/\\]", name)[-1] for name in checkpoint.files] if checkpoint.tensors else []
    odd = [name for name in names if not (name.startswith("model") and name.endswith(".safetensors"))]
    if odd and not checkpoint.folder.exists("model.safetensors.index.json"):
        raise Unconvertible(odd[0], "without an index, it reads only the files named model*.safetensors")


def _compare(examined: Examined, header: Header, context: int, found: Findings) -> None:
    infos = {name: TensorInfo(name, "F32", shape, 0, 0, 0) for name, shape in header.tensors.items()}
    source = examined.checkpoint
    converted = Checkpoint(source.name, "gguf", header.metadata, infos, (), source.folder, types=header.types)
    theirs = examine_checkpoint(converted, Options(context=context))
    plan, gaps = theirs.plan, theirs.unlowered
    faults = [each for each in theirs.traced.findings.refusals if not _is_idle_key(each, header.architecture)]
    faults += metadata_faults(header.metadata, header.types, header.architecture)
    by_key: dict[tuple[str, str | None], Program] = {}
    for fault in (*faults, *gaps):
        refusal = _unloadable(fault, header)
        by_key.setdefault((refusal.code, refusal.key), refusal)
    found.refusals += by_key.values()
    ours = side(examined, context)
    if not (ours and plan and plan.steps) or gaps or any(each.kind != "UnreadTensor" for each in faults):
        return  # the differences would only repeat those faults
    compared = compare_programs(ours, Side(plan, True, (), header.generated.__getitem__))
    for each in compared.differences:
        if not (faults and each.code == "diff.bias"):
            found.refuse(_drift(each, header.settings))
    masks = {node.attrs["mask"] for node in ours.plan.graph.nodes if "mask" in node.attrs}
    if any(not mask.causal and (mask.window or header.architecture in ("llama4", "lfm2")) for mask in masks):
        why = "conversion would change attention that is not causal: llama.cpp's other masks and mixers differ there"
        found.refuse(Program(why, code="llamacpp.drift", key=header.settings.path("is_causal")))
    for each in compared.near:
        found.note("llamacpp.near", f"{_change(each)}; that is within its own rounding", next(iter(each.keys), None))


def _is_idle_key(refusal: Refusal, architecture: str) -> bool:
    """Families read these rope keys wherever a layer has that rope."""
    key = refusal.key or ""
    idle = _ROPE_KEY.fullmatch(key) or not is_read(key.removeprefix(f"{architecture}."), architecture)
    return refusal.code == "program.unknown-key" and bool(idle)


def _unloadable(fault: Refusal, header: Header) -> Program:
    settings, key = header.settings, header.origins.get(fault.key or "")
    if tensor := getattr(fault, "tensor", None):
        keys = next((keys for pattern, keys in _BEHIND_TENSORS.items() if re.search(pattern, tensor)), "").split()
        keys = [each for each in keys if each in settings.values or each in settings.given]
        keys.sort(key=lambda each: not _is_unusual(settings, each))
        key = settings.path(keys[0]) if keys else None
    words = {"MissingTensor": "it would lack {}", "UnreadTensor": "it would hold {}, which llama.cpp has no place for"}
    what = words.get(fault.kind, "{}").format(getattr(fault, "tensor", "") if fault.kind in words else fault.message)
    if fault.code in ("program.unknown-key", "attention.unknown", "ffn.unknown"):
        why = f"what llama.cpp would compute from the GGUF is not known: {what}"
        return Program(why, code="llamacpp.unverified", key=key or fault.key)
    return Program(f"the GGUF would not load: {what}", code="llamacpp.unloadable", key=key or fault.key)


def _is_unusual(settings: Settings, key: str) -> bool:
    return key in settings.given and settings.given[key] != settings.family.defaults.get(key)


def _change(difference: Difference) -> str:
    return f"{difference.what}: {difference.a}, and in llama.cpp {difference.b}"


def _drift(difference: Difference, settings: Settings) -> Program:
    own = [settings.path(key) for key in _BEHIND.get(difference.what, "").split() if _is_unusual(settings, key)]
    keys = list(dict.fromkeys((*own, *_rope_keys(difference, settings), *difference.keys)))
    why = f"conversion would change the {_change(difference)}"
    if layers := difference.layers:
        why += f"; in layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers[:6]))}{', …' * (len(layers) > 6)}"
    if keys and keys[0].removeprefix(settings.prefix).partition(".")[0] not in settings.given:
        why += f"; the config has no {keys[0]}"
    if keys[1:]:
        why += f"; see also {', '.join(keys[1:4])}"
    return Program(why, code="llamacpp.drift", key=next(iter(keys), None))


def _rope_keys(difference: Difference, settings: Settings) -> list[str]:
    """The keys of the rope block that are not at the value that llama.cpp assumes."""
    if difference.code != "diff.rope":
        return []
    if "none" in (difference.a, difference.b):
        return [settings.path(key) for key in _WITHOUT_ROPE if settings.given.get(key)]
    if ("adjacent" in difference.a) != ("adjacent" in difference.b):
        return [settings.path("rope_interleave")] if "rope_interleave" in settings.given else []
    given = settings.given.get(settings.rope_key) or {}
    blocks = {f"{settings.rope_key}.{kind}.": block for kind, block in given.items() if isinstance(block, Mapping)}
    blocks |= {f"{settings.rope_key}.": given, "": {key: settings.given.get(key) for key in _BESIDE_ROPE}}
    return [
        settings.path(start + key)
        for key, usual in _USUAL_ROPE.items()
        for start, block in blocks.items()
        if block.get(key) not in (usual, None)
    ]
