"""Checkpoints of real size whose weights are holes in the files: `python -m tests.oracle.real_size [CONFIG...]`."""

import collections
import json
import re
import sys
import tempfile
from math import prod
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import enginecheck
from enginecheck.families import FAMILIES
from fixtures import reference
from fixtures.shrink import CONFIG_MAPPING

_TYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int64: "I64", torch.int32: "I32", torch.bool: "BOOL"}
_BYTES = {"BF16": 2, "F32": 4, "I64": 8, "I32": 4, "BOOL": 1, "U8": 1, "F8_E4M3": 1}
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_FLOAT_IN_FP8 = re.compile(r"embed|lm_head|\.gate\.|weights_proj|eh_proj|shared_head")
_SHARD = 5000  # tensors

# What a config class needs before transformers can build and run its default.
_UNSCALED = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10000.0}}}
_NEEDS = {
    "cohere_compass": {"text_config": _UNSCALED},
    "cohere_compass_text": _UNSCALED,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "kimi_k25": {"text_config": {"num_nextn_predict_layers": 0}},  # as published
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "mllama": {"architectures": ["MllamaForConditionalGeneration"]},
    "nemotron": {"num_key_value_heads": 8},
    "phi4_multimodal": {"max_position_embeddings": 4096},  # past its original context, generate() loses the cache
}


def default_config(model_type):
    """config.json as `save_pretrained` writes it for the config class's defaults."""
    config = CONFIG_MAPPING[model_type](**_NEEDS.get(model_type, {}))
    return json.loads(config.to_json_string()) | {"model_type": model_type}


def layouts(values):
    """{layout: (config, {name: (dtype, shape)})} for each way in which such a model is stored."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(values))
        config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    with torch.device("meta"):
        model = reference.model_class(config)._from_config(config, dtype=torch.bfloat16)
    state = {name: each for name, each in model.state_dict().items() if name not in model.all_tied_weights_keys}
    state = {name: each for name, each in state.items() if not reference.DERIVED.search(name)}
    saved, floats = _saved(model, state), {key: each for key, each in values.items() if key != "quantization_config"}
    found = {"saved": (floats, saved), "in memory": (floats, _described(state))}
    published = saved | _draft_layers(values, saved)
    block = values.get("quantization_config") or {}
    if quantise := _QUANTISED.get(block.get("quant_method")):
        published = dict(part for entry in published.items() for part in quantise(block, *entry).items())
    found["published"] = values if quantise else floats, published
    return {name: each for name, each in found.items() if name == "saved" or each != found["saved"]}


def _described(state):
    return {name: (_TYPES[each.dtype], tuple(each.shape)) for name, each in state.items()}


def _saved(model, state):
    """Splitting the banks of experts is slow, so that layers which are alike are converted once."""
    layers, alike, saved = collections.defaultdict(dict), collections.defaultdict(list), {}
    for name, tensor in state.items():
        number = _LAYER.search(name) if ".experts." in name else None
        layers[number and number[0]][name] = tensor
    for number, tensors in layers.items():
        alike[tuple((_LAYER.sub("N", name, 1), each.shape) for name, each in tensors.items())].append(number)
    for numbers in alike.values():
        for name, entry in _described(revert_weight_conversion(model, layers[numbers[0]])).items():
            saved |= {_LAYER.sub(number, name, 1) if number else name: entry for number in numbers}
    return saved


def _draft_layers(values, saved):
    """The multi-token prediction head that publishers store and transformers drops."""
    text = values.get("text_config") or values
    depth, hidden = text.get("num_hidden_layers"), text.get("hidden_size")
    last = {
        name.partition(f"layers.{depth - 1}.")[2]: entry
        for name, entry in saved.items()
        if depth and f"layers.{depth - 1}." in name
    }
    mixing, gain = ("BF16", (hidden, 2 * (hidden or 0))), ("BF16", (hidden,))
    if text.get("mtp_num_hidden_layers"):
        own = {"fc": mixing} | dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), gain)
        return {f"mtp.{name}.weight": entry for name, entry in own.items()} | {
            f"mtp.layers.0.{name}": entry for name, entry in last.items()
        }
    if values["model_type"] == "deepseek_v4":
        return {f"mtp.0.{name}": entry for name, entry in last.items()}
    if text.get("num_nextn_predict_layers") and re.match("deepseek|glm|kimi", values["model_type"]):
        own = {"eh_proj": mixing} | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), gain)
        own |= dict.fromkeys(("embed_tokens", "shared_head.head"), saved["model.embed_tokens.weight"])
        last |= {f"{name}.weight": entry for name, entry in own.items()}
        return {f"model.layers.{depth}.{name}": entry for name, entry in last.items()}
    return {}


def _fp8(block, name, entry):
    shape, module = entry[1], name.removesuffix(".weight")
    if "e_score_correction_bias" in name:
        return {name: ("F32", shape)}
    if len(shape) != 2 or _FLOAT_IN_FP8.search(name) or module in block.get("modules_to_not_convert", ()):
        return {name: entry}
    tiles = tuple(-(-size // side) for size, side in zip(shape, block["weight_block_size"], strict=True))
    return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", tiles)}


def _mxfp4(block, name, entry):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: entry}
    count, inputs, outputs = entry[1]
    scales = count, outputs, inputs // 32
    return {f"{name}_blocks": ("U8", (*scales, 16)), f"{name}_scales": ("U8", scales)}


_QUANTISED = {"fp8": _fp8, "mxfp4": _mxfp4}


def write(folder, config, tensors):
    """Write a sharded checkpoint that takes no room on disk."""
    (folder / "config.json").write_text(json.dumps(config))
    names, places = list(tensors), {}
    count = -(-len(names) // _SHARD)
    for shard in range(count):
        file, header, end = f"model-{shard + 1:05}-of-{count:05}.safetensors", {"__metadata__": {"format": "pt"}}, 0
        for name in names[shard * _SHARD : (shard + 1) * _SHARD]:
            dtype, shape = tensors[name]
            offsets = [end, end := end + _BYTES[dtype] * prod(shape)]
            header[name], places[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}, file
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file, "wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def objections(values):
    """What would fail `--strict`, for a config alone and for each layout of its tensors."""
    found = []
    for layout, (config, tensors) in {"config only": (values, {}), **layouts(values)}.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch), config, tensors)
            report = enginecheck.check(scratch, config_only=not tensors)
        found += [f"{layout}: {each.code}: {each.message}" for each in (*report.refusals[:3], *report.warnings)]
    return found


def main():
    """Print the objections to each config or model type given, by default to every family's default config."""
    reference.quiet()
    failed = False
    for name in sys.argv[1:] or FAMILIES:
        try:
            found = objections(default_config(name) if name in FAMILIES else json.loads(Path(name).read_text()))
        except Exception as error:
            found = [f"not built: {type(error).__name__}: {error}"[:200]]
        print(f"{name}: {'fails' if found else 'passes'}", *found, sep="\n  ", flush=True)
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
