"""DeepSeek-V4 as it is released: with its own names and keys, in FP8 with FP4 experts, and in NVIDIA's NVFP4."""

import json
import re

import numpy as np
import pytest

import enginecheck
from tests import support
from tests.support import REMOVE, TOLERANCE, copy_safetensors, fixture, read_tensors, recorded, relative_error

NAME, TABLE = "deepseek_v4", "model.layers.0.ffn.gate.tid2eid"

RELEASED_KEYS = {
    **dict.fromkeys(("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"), REMOVE),
    **{"compress_ratios": [0, 4, 128, 0], "compress_rate_csa": 3, "compress_rate_hca": 10, "num_hash_layers": 1},
    **{"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}},
    **{"partial_rotary_factor": REMOVE, "qk_rope_head_dim": 8},
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"}
FP8 |= {"weight_block_size": [4, 4]}
NVFP4 = FP8 | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
NVFP4 |= {"ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"], "producer": {"name": "modelopt"}}
NVFP4 |= {"quantized_layers": {f"layers.{n}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for n in range(3)}}


def released(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def test_the_names_and_keys_of_a_release(tmp_path):
    draft, want = {"mtp.0.e_proj.weight": np.ones((32, 32), np.float32)}, recorded(NAME)
    with enginecheck.load(
        copy_safetensors(NAME, tmp_path, config=RELEASED_KEYS, tensors=draft, rename=released)
    ) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < TOLERANCE
        assert not engine.report.warnings


@pytest.mark.parametrize(("saved", "name"), [("embed_tokens.weight", "embed.weight"), ("hc_head.hc_fn", "hc_head_fn")])
def test_a_released_name_is_not_loaded_under_a_prefix(saved, name, tmp_path):
    folder = copy_safetensors(NAME, tmp_path, rename={f"model.{saved}": f"model.{name}"})
    assert {each.kind for each in enginecheck.check(folder).refusals} == {"MissingTensor", "UnreadTensor"}


@pytest.mark.parametrize("backend", support.BACKENDS)
def test_sessions_together_in_different_places_of_their_runs(backend):
    want, lengths = recorded(NAME), np.array([1, 19, 8])
    with enginecheck.load(fixture(NAME), backend=backend) as engine:
        sessions = [engine.session() for _ in lengths]
        engine.feed_many([(session, want.ids[:length]) for session, length in zip(sessions, lengths, strict=True)])
        for count in (1, 5, 1):
            got = engine.feed_many([(each, want.ids[each.length : each.length + count]) for each in sessions])
            lengths += count
            assert relative_error(got, want.logits[lengths - 1]) < TOLERANCE


def test_the_indexer_is_needed_from_the_entry_that_it_leaves_out(tmp_path):
    (target := tmp_path / "dense.toml").write_text('extends = "builtin"\n[units]\nattention = []\n')
    (refusal,) = enginecheck.check(fixture(NAME), target, context=12).refusals
    assert (refusal.code, refusal.layer) == ("attention.sparse-indexer", 1) and "--context 11" in refusal.remedy
    with enginecheck.load(fixture(NAME), target=target, context=11) as engine:
        assert relative_error(engine.logits(recorded(NAME).ids[:11]), recorded(NAME).logits[:11]) < TOLERANCE


def test_the_cache_counts_each_entry_once_for_its_run():
    short, long = (enginecheck.check(fixture(NAME), context=n, memory="1GiB").memory.cache for n in (30, 60))
    windows, entries, index_keys = 3 * 16, 16 / 3 + 16 / 10, 10 / 3
    assert (long - short) / 30 / 4 == pytest.approx(windows + entries + index_keys, abs=2)


def test_the_table_of_experts_holds_whole_numbers_that_name_experts(tmp_path):
    table = read_tensors(NAME)[TABLE]
    assert enginecheck.check(copy_safetensors(NAME, tmp_path, tensors={TABLE: table.astype(np.int32)})).admitted
    (refusal,) = enginecheck.check(copy_safetensors(NAME, tmp_path, tensors={TABLE: table.astype("i1")})).refusals
    assert (refusal.kind, refusal.tensor) == ("Format", TABLE)
    for shift in (-1, 1):
        with pytest.raises(enginecheck.CheckpointError, match=r"tid2eid.* names experts outside 0 to 3"):
            enginecheck.load(copy_safetensors(NAME, tmp_path, tensors={TABLE: table + shift}))


@pytest.mark.parametrize("block", [FP8, NVFP4])
def test_a_quantised_config_alone(block, tmp_path):
    config = support.edited(support.read_config(NAME), {"quantization_config": block, "expert_dtype": "fp4"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert enginecheck.check(tmp_path, config_only=True).admitted


def quantised(tensors, nvfp4):
    """Random codes in the place of the matrices that a release quantises. Both forms have the same values."""
    import torch

    torch.manual_seed(0)
    for name, tensor in tensors.items():
        module, (rows, columns) = name.removesuffix(".weight"), (*tensor.shape, 0)[:2]
        if ".experts." in name:
            codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
            scales = 2.0 ** torch.randint(-5, -3, (rows, columns // 32))
            if nvfp4:
                parts = {"weight": codes, "weight_scale": (scales * 8).repeat_interleave(2, 1).to(torch.float8_e4m3fn)}
                parts |= {"weight_scale_2": torch.tensor(1 / 8), "input_scale": torch.tensor(0.1)}
            else:
                parts = {"weight": codes.view(torch.int8), "scale": scales.to(torch.float8_e8m0fnu)}
        elif re.search(r"\.(attn\.(wkv|w[qo]_[ab]|indexer\.wq_b)|w[123])$", module):
            scales = 2.0 ** torch.randint(-9, -7, (rows // 4, columns // 4))
            parts = {"weight": (tensor * 300).clamp(-448, 448).to(torch.float8_e4m3fn)}
            parts["scale"] = scales.to(torch.float8_e8m0fnu)
        else:
            yield name, tensor
            continue
        yield from ((f"{module}.{piece}", part) for piece, part in parts.items())


@pytest.mark.oracle
def test_quantised_releases_against_transformers(tmp_path):
    from safetensors.torch import load_file, save_file

    from fixtures import reference
    from fixtures.recipe import read_recipe
    from fixtures.shrink import tiny_config

    reference.quiet()
    sizes = {"moe_intermediate_size": 32, "index_head_dim": 12}
    reference.build(tiny_config(NAME, read_recipe(NAME).config | sizes)).save_pretrained(tmp_path / "floats")
    tensors = {released(name): each for name, each in load_file(tmp_path / "floats/model.safetensors").items()}
    config = support.edited(support.read_config(NAME), RELEASED_KEYS | sizes | {"expert_dtype": "fp4"})
    for name, block in {"fp4": FP8 | {"dequantize": True}, "nvfp4": NVFP4}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"quantization_config": block}))
        save_file(dict(quantised(tensors, name == "nvfp4")), tmp_path / name / "model.safetensors")
    model, loading = reference.load(tmp_path / "fp4")
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    ids = reference.token_ids(support.read_config(NAME)["vocab_size"], 60)
    want = reference.single_pass(model.float(), ids)
    for name in ("fp4", "nvfp4"):
        for backend in support.BACKENDS:
            with enginecheck.load(tmp_path / name, backend=backend) as engine:
                assert relative_error(support.decode(engine, ids, 30), want[29:]) < TOLERANCE, (name, backend)
