"""Vision transformers, against what was recorded from transformers and timm."""

import gc
import json
import shutil

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from enginecheck import DevicePtr, Refused, ViTBlock, check, diff, interpret, load, lower, trace
from enginecheck.examine.headers import examine
from enginecheck.families.registry import VISION
from tests import support
from tests.support import relative_error

FOLDER = support.FIXTURES / "vision"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/model.safetensors"))
TWELVE = [f"{part}_{kind}" for part in ("norm1", "qkv", "proj", "norm2", "fc1", "fc2") for kind in "wb"]


def recorded(name):
    return dict(np.load(FOLDER / name / "recorded.npz"))


def tensors(name):
    stored = safetensors.deserialize((FOLDER / name / "model.safetensors").read_bytes())
    return {
        key: (np.frombuffer(raw["data"], "<u2").astype("<u4") << 16).view("<f4").reshape(raw["shape"])
        for key, raw in stored
    }


def edited(name, folder, weights=None, **config):
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    save_file(weights or tensors(name), folder / "model.safetensors")
    return folder


def test_every_family_has_a_fixture():
    assert {check(FOLDER / name).model.family for name in NAMES} == set(VISION)


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_outputs(name, backend):
    want = recorded(name)
    with load(FOLDER / name, backend, deep=True) as engine:
        assert engine.report.warnings == ()
        for size in ("", "larger_", "smaller_"):
            if f"{size}pixels" in want:
                assert relative_error(engine.encode(want[f"{size}pixels"]), want[f"{size}hidden"]) < 1e-4
        if "logits" in want:
            assert relative_error(engine.classify(want["pixels"]), want["logits"]) < 1e-4
        else:
            with pytest.raises(TypeError, match="no classifier"):
                engine.classify(want["pixels"])
        if "photo" in want:
            np.testing.assert_allclose(engine.preprocess(FOLDER / "photo.png"), want["photo"], atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_the_interpreter_and_the_targets(name):
    want = recorded(name)
    got = interpret(examine(FOLDER / name).traced.graph, tensors(name) | {"pixels": want["pixels"][0]})
    assert relative_error(got, want["logits"][:1] if "logits" in want else want["hidden"][0]) < 1e-4
    assert {"vit-block.unit", "norm.layer"} <= {each.code for each in check(FOLDER / name, "minimal").refusals}
    assert diff(FOLDER / name, FOLDER / name, deep=True).same


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip-classifier", "siglip-classifier", "timm"])
def test_a_faulty_tensor_is_named(name, tmp_path):
    sound = tensors(name)
    for key in [key for key in sound if ".1." not in key and "mask_token" not in key and "post_layernorm" not in key]:
        if ".head." in key:
            continue
        faults = [{key: sound[key][..., 1:].copy()}, {key: sound[key].astype("i4")}, {f"{key}_extra": sound[key]}]
        for weights in (
            {other: value for other, value in sound.items() if other != key},
            *(sound | each for each in faults),
        ):
            (refusal,) = check(edited(name, tmp_path, weights)).refusals
            assert refusal.tensor.startswith(key)


@pytest.mark.parametrize(
    ("name", "config", "key"),
    [
        ("vit", {"hidden_act": "mish"}, "hidden_act"),
        ("vit", {"is_causal": True}, "is_causal"),
        ("vit", {"patch_size": [4, "4"]}, "patch_size"),
        ("timm", {"architecture": "vit_base_patch16_clip_224"}, "architecture"),
        ("timm", {"model_args": {"act_layer": "quick_gelu"}}, "model_args.act_layer"),
    ],
)
def test_a_key_that_is_not_computed(name, config, key, tmp_path):
    assert {each.key for each in check(edited(name, tmp_path, **config)).refusals} == {key}


@pytest.mark.parametrize("backend", support.BACKENDS)
def test_a_block_exposes_its_weights(backend, tmp_path):
    stored = {key.removeprefix("vision_model.encoder.layers.1."): value for key, value in tensors("clip").items()}
    with load(edited("clip", tmp_path), backend) as engine:
        assert len(engine.blocks) == 2
        pointers = {name: getattr(engine.blocks[1], name) for name in TWELVE}
    del engine
    gc.collect()
    modules = {"norm1": ["layer_norm1"], "norm2": ["layer_norm2"], "fc1": ["mlp.fc1"], "fc2": ["mlp.fc2"]}
    modules |= {"qkv": [f"self_attn.{part}_proj" for part in "qkv"], "proj": ["self_attn.out_proj"]}
    for name, pointer in pointers.items():
        want = np.concatenate(
            [stored[f"{each}.{'weight' if name[-1] == 'w' else 'bias'}"] for each in modules[name[:-2]]]
        )
        assert (type(pointer), pointer.shape, pointer.format, pointer.device) == (DevicePtr, want.shape, "F32", "cpu")
        for array in (np.asarray(pointer), np.from_dlpack(pointer)):
            assert (array.ctypes.data, array.flags.writeable) == (pointer.address, False)
            np.testing.assert_array_equal(array, want)
        assert not hasattr(pointer, "__cuda_array_interface__")


def test_fusing_does_not_widen():
    with load(FOLDER / "vit") as engine:
        pointer = engine.blocks[0].qkv_w
    assert (pointer.format, pointer.shape, np.asarray(pointer).dtype) == ("BF16", (48, 16), np.uint16)


def test_bad_input_is_a_clear_error(tmp_path):
    with load(FOLDER / "vit") as engine:
        for shape, words in (
            ((3, 12, 12), "batch, 3"),
            ((1, 1, 12, 12), "batch, 3"),
            ((1, 3, 16, 12), "4 × 3 patches"),
        ):
            with pytest.raises(ValueError, match=words):
                engine.encode(np.zeros(shape, "f4"))
        for path in (tmp_path / "absent.jpg", FOLDER / "vit" / "config.json"):
            with pytest.raises(ValueError, match="cannot be read"):
                engine.preprocess(path)
        with pytest.raises(TypeError, match="vision model"):
            engine.logits([1])
        assert engine.labels[2] == "cat"
    with pytest.raises(RuntimeError, match="closed"):
        engine.classify(recorded("vit")["pixels"])
    with load(FOLDER / "dinov2-swiglu", context=10) as engine:
        with pytest.raises(ValueError, match="context of at least"):
            engine.encode(recorded("dinov2")["larger_pixels"])
        with pytest.raises(ValueError, match=r"no preprocessor_config\.json"):
            engine.preprocess(FOLDER / "photo.png")
    with load(support.fixture("llama")) as engine, pytest.raises(TypeError, match="language model"):
        engine.encode(recorded("vit")["pixels"])


def by_columns(qkv, lead):
    swap = (*range(len(lead) - 1), -2, -3, -1)
    return [qkv.narrow(-1, 8 * part, 8).reshape(*lead, 2, 4).transpose(swap) for part in range(3)]


def as_timm_does(qkv, lead):
    split = qkv.reshape(*lead, 3, 2, 4).permute(-3, *range(len(lead) - 1), -2, -4, -1)
    return [split.narrow(0, part, 1).squeeze(0) for part in range(3)]


def hand_traced(lead, split, activation="gelu", axis=-1):
    def program(t):
        def linear(x, name, width):
            return x.matmul(t.weight(f"{name}_w", (width, x.shape[-1])).t()) + t.weight(f"{name}_b", (width,))

        def norm(x, name):
            return x.layer_norm(t.weight(f"{name}_w", (8,)), t.weight(f"{name}_b", (8,)), 1e-6)

        x = t.input("x", (*lead, 8))
        q, k, v = split(linear(norm(x, "norm1"), "qkv", 24), lead)
        mixed = ((q @ k.t()) * 0.5).softmax(axis) @ v
        x = x + linear(mixed.transpose((*range(len(lead) - 1), -2, -3, -1)).reshape(x.shape), "proj", 8)
        return linear(getattr(linear(norm(x, "norm2"), "fc1", 16), activation)(), "fc2", 8) + x

    return trace(program)


@pytest.mark.parametrize("split", [by_columns, as_timm_does])
@pytest.mark.parametrize("lead", [(5,), (1, 5), (3, 5), ("batch", "tokens")])
def test_a_block_of_elementary_ops_is_the_same_unit(lead, split):
    (unit,) = lower(hand_traced(lead, split)).units
    assert type(unit) is type(examine(FOLDER / "vit").plan.units[1]) is ViTBlock
    assert (unit.attention.q.count, unit.attention.scale, unit.mlp.activation) == (2, 0.5, "gelu")
    for graph, target in ((hand_traced(lead, split), "minimal"), (hand_traced(lead, split, axis=-2), "builtin")):
        with pytest.raises(Refused):
            lower(graph, target)


def test_a_language_model_without_its_mask_is_no_vision_model(tmp_path):
    folder = support.copy_safetensors("gpt2", tmp_path, config={"is_causal": False})
    assert {each.code for each in check(folder).refusals} == {"attention.bidirectional"}
