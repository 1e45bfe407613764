"""What `deep` finds in the weights' values, and the memory estimate."""

import gguf
import numpy as np
import pytest

from enginecheck import Limit, Refused, Values, check, load
from enginecheck.refusals.sizes import parse_size
from tests import support
from tests.support import copy_gguf, copy_safetensors, fixture, read_config, read_tensors

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("spelling", support.SPELLINGS)
def test_sound_weights_give_nothing(spelling):
    for name in support.fixture_names(spelling):
        report = check(fixture(name, spelling), deep=True)
        unchecked = [what for what in report.unchecked if not what.startswith(("the vision", "the audio"))]
        # This family adds one to its gains, and the generator draws them around one.
        expected = ["values.shifted-norms"] if name == "nemotron" else []
        assert (name, report.refusals, [each.code for each in report.warnings], tuple(unchecked)) == (
            name,
            (),
            expected,
            (),
        )


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_nan_and_inf_are_counted(tmp_path, dtype):
    up = read_tensors("llama")[UP].astype(dtype)
    up[0, :3], up[-1, -1] = np.nan, -np.inf
    mask = {"model.causal_mask": np.full((2, 2), -np.inf, "f4")}
    folder = copy_safetensors("llama", tmp_path, tensors={UP: up, **mask})
    assert check(folder).admitted
    seen = []
    report = check(folder, deep=True, progress=lambda *now: seen.append(now))
    assert report.refusals == (Values(UP, "3 NaN and 1 Inf"),)
    assert seen[0][1] < seen[-1][1] == seen[-1][2]
    with pytest.raises(Refused, match="3 NaN"):
        load(folder, deep=True)


def test_a_spoiled_block_scale(tmp_path):
    blocks = gguf.quantize(read_tensors("llama", "gguf")["blk.0.ffn_up.weight"], gguf.GGMLQuantizationType.Q8_0)
    blocks[2, :2] = np.array([np.nan], "f2").view("u1")
    path = copy_gguf("llama", tmp_path, tensors={"blk.0.ffn_up.weight": (blocks, gguf.GGMLQuantizationType.Q8_0)})
    assert check(path, deep=True).refusals == (Values("blk.0.ffn_up.weight", "32 NaN"),)


def warned(name, tmp_path, change):
    tensors = {key: changed for key, value in read_tensors(name).items() if (changed := change(key, value)) is not None}
    report = check(copy_safetensors(name, tmp_path, tensors=tensors), deep=True)
    assert report.admitted
    return [(each.code, each.key) for each in report.warnings]


def test_an_all_zero_matrix(tmp_path):
    assert warned("llama", tmp_path, lambda key, value: value * 0 if key == UP else None) == [("values.all-zero", UP)]


def test_an_untrained_stop_token(tmp_path):
    stop = np.ravel(read_config("llama-chat")["eos_token_id"])[0]

    def untrained(key, value):
        return np.where(np.arange(len(value))[:, None] == stop, np.float32(1e-20), value) if "embed" in key else None

    assert warned("llama-chat", tmp_path, untrained) == [("values.untrained-stop-token", "model.embed_tokens.weight")]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("shift", [-1, 1])
def test_shifted_norm_gains(tmp_path, name, shift):
    found = warned(name, tmp_path, lambda key, value: value + shift if "norm" in key else None)
    assert [code for code, _ in found] == ["values.shifted-norms"]


@pytest.mark.parametrize(
    ("text", "count"), [("24GiB", 24 << 30), ("1.5 GB", 1_500_000_000), ("512m", 512 << 20), ("7", 7), (9, 9)]
)
def test_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "0", "-1GB", "GiB", "3 parsecs", "nan", True])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="no size"):
        parse_size(text)


def test_the_longest_context_that_fits_does_fit(tmp_path):
    source = copy_safetensors("llama", tmp_path, config={"max_position_embeddings": 9000})
    limit = check(source, context=5000).memory.total
    report = check(source, context=9000, memory=limit)
    assert report.refusals == (Limit("memory", limit, report.memory.total),)
    assert report.memory.longest_context == 5000
    assert "5,000" in report.refusals[0].message
    assert [check(source, context=tokens, memory=limit).admitted for tokens in (5000, 5001)] == [True, False]
    assert "no context fits" in check(source, memory="1KiB").refusals[0].message


def test_a_target_limits_memory(tmp_path):
    target = tmp_path / "small.toml"
    target.write_text('extends = "builtin"\n[limits]\nmemory = "1 MiB"\n')
    assert check(fixture("llama"), target, memory="1TiB").refusals[0].has == 1 << 20


@pytest.mark.parametrize(
    "name", ["llama", "gemma4_text", "deepseek_v3", "qwen3_5_text", "mamba2", "lfm2", "llama-q8_0"]
)
def test_the_estimated_cache_is_what_the_native_backend_allocates(name):
    source = fixture(name, "gguf")
    with load(source, "native", context=512) as engine:
        layout = engine.session()._memory.layout
        allocated = 2 * layout.page_bytes + 4 * layout.state_floats
        assert engine.report.memory.cache == pytest.approx(allocated, rel=0.05)


@pytest.mark.parametrize(
    ("name", "router"),
    [("qwen3_moe", "mlp.gate.weight"), ("mixtral", "gate.weight"), ("llama4_text", "router.weight")],
)
@pytest.mark.parametrize(
    "tie",
    [
        np.zeros_like,
        np.ones_like,
        lambda rows: rows[[0, 1, 2, 0]],
        lambda rows: rows * np.float32([[0], [1], [1], [0]]),
    ],
)
def test_a_router_with_ties(tmp_path, name, router, tie):
    found = warned(name, tmp_path, lambda key, value: tie(value) if key.endswith(router) else None)
    assert [key.endswith(router) for code, key in found if code == "values.tied-router"] == [True]


@pytest.mark.parametrize(
    ("name", "ends", "tied"),
    [
        ("gpt_oss", ("router.weight",), False),
        ("gpt_oss", ("router.weight", "router.bias"), True),
        ("deepseek_v3", ("mlp.gate.weight",), False),
        ("deepseek_v3", ("mlp.gate.weight", "correction_bias"), True),
        ("gemma4", ("router.scale",), True),
    ],
)
def test_biases_break_a_tie_and_a_gain_of_zero_makes_one(tmp_path, name, ends, tied):
    found = warned(name, tmp_path, lambda key, value: value * 0 if key.endswith(ends) else None)
    assert found
    assert ("values.tied-router" in dict(found)) == tied


def test_nan_in_a_part_that_is_left_out(tmp_path):
    name = next(key for key in read_tensors("gemma3") if "vision_tower.head" in key)
    found = warned("gemma3", tmp_path, lambda key, value: value * np.nan if key == name else None)
    assert found == [("values.nan-left-out", name)]
