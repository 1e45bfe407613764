"""Vision transformers against live transformers: real models, and each config key changed."""

import json

import numpy as np
import pytest

import enginecheck
from tests.engine.encoder.test_vision import FOLDER
from tests.support import REMOVE, edited, relative_error

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize(
    ("name", "model_class", "processor"),
    [
        ("google/vit-base-patch16-224", "ViTForImageClassification", "ViT"),
        ("facebook/dinov2-small", "Dinov2Model", "Bit"),
    ],
)
def test_a_real_model(name, model_class, processor):
    import torch
    import transformers
    from PIL import Image

    photo = Image.effect_mandelbrot((333, 251), (-2, -1, 1, 1), 50).convert("RGB")
    seen = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(name)(photo, return_tensors="np")
    batch = np.concatenate([seen["pixel_values"], np.random.default_rng(0).normal(size=(1, 3, 224, 224))], dtype="f4")
    model = getattr(transformers, model_class).from_pretrained(name)
    with enginecheck.load(name, "native", deep=True) as engine, torch.no_grad():
        assert engine.report.warnings == ()
        np.testing.assert_allclose(engine.preprocess(photo), batch[:1], atol=1e-5)
        assert relative_error(engine.encode(batch), model.base_model(torch.from_numpy(batch)).last_hidden_state) < 1e-4
        if engine.labels:
            assert relative_error(engine.classify(batch), model(torch.from_numpy(batch)).logits) < 1e-4


def test_torch_takes_a_pointer_without_a_copy():
    import torch
    from safetensors.torch import load_file

    with enginecheck.load(FOLDER / "timm") as engine:
        pointer = engine.blocks[1].qkv_w
    want = load_file(FOLDER / "timm" / "model.safetensors")["blocks.1.attn.qkv.weight"]
    for tensor in (torch.from_dlpack(pointer), torch.from_dlpack(pointer.__dlpack__())):
        assert (tensor.data_ptr(), tensor.dtype) == (pointer.address, torch.bfloat16)
        assert torch.equal(tensor, want)


def mutants(config, prefix=""):
    for key, value in {"head_dim": 4, "is_causal": False, **config}.items():
        if key == "vision_config":
            yield from mutants(value, "vision_config.")
        elif isinstance(value, bool | int | float) or key == "hidden_act":
            other = not value if isinstance(value, bool) else "relu" if key == "hidden_act" else value * 2
            yield from ({prefix + key: each} for each in (value, other, REMOVE))


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip-classifier", "siglip-classifier"])
def test_each_key_changed_is_refused_or_matches(name, tmp_path):
    from fixtures import reference
    from fixtures.vision import make

    reference.quiet()
    config, batch, matched = json.loads((FOLDER / name / "config.json").read_text()), make.pixels(12, 12), 0
    (tmp_path / "model.safetensors").symlink_to(FOLDER / name / "model.safetensors")
    for changes in mutants(config):
        (tmp_path / "config.json").write_text(json.dumps(edited(config, changes)))
        if enginecheck.check(tmp_path).admitted:
            with enginecheck.load(tmp_path) as engine:
                assert relative_error(engine.classify(batch), make.outputs(name, tmp_path, batch)["logits"]) < 1e-4, (
                    changes
                )
            matched += 1
    assert matched > 20
