"""Towers against live transformers: padded batches, processors over many sizes, and the real SmolVLM."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import enginecheck
from fixtures.towers.cases import CASES, picture
from tests.engine.vision.support import TOWERS, copied, recorded
from tests.support import relative_error

pytestmark = pytest.mark.oracle


def asking(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def make():
    from fixtures import reference
    from fixtures.towers import make

    reference.quiet()
    return make


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", CASES)
def test_a_padded_batch(make, name, side):
    import torch

    processor = make.processor_for(CASES[name])
    processor.tokenizer.padding_side = side
    batch = [asking("a cat", picture(30, 13), picture(21, 22, 1), "the end"), asking(picture(14, 33, 2), "on the mat")]
    inputs = make.inputs_for(processor, batch)
    with torch.inference_mode(), enginecheck.load(TOWERS / name, threads=1) as engine:
        want = make.load(TOWERS / name)[0](**inputs).logits.numpy()
        got, real = engine.forward(**inputs), inputs["attention_mask"].numpy() == 1
    assert not real.all() and relative_error(got[real], want[real]) < 1e-4


SETTINGS = [
    *(
        (name, {})
        for name in ("idefics3", "llava", "llava-siglip", "gemma3", "gemma4-clipped", "mistral3", "qwen2_vl", "llama4")
    ),
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"do_resize": False, "resample": 3}),
    ("gemma3", {"do_pan_and_scan": True, "do_normalize": False, "resample": 3}),
    ("qwen2_vl", {"min_pixels": 400, "max_pixels": 2000, "image_mean": [0.1, 0.2, 0.3], "rescale_factor": 0.01}),
    ("mistral3", {"size": {"height": 20, "width": 36}}),
    ("llama4", {"resize_to_max_canvas": True}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_processors_over_many_sizes(make, name, settings, tmp_path):
    processor, random = make.processor_for(CASES[name], **settings), np.random.default_rng(0)
    images = [
        picture(*size, seed) for seed, size in enumerate([(8, 8), (12, 12), (4, 90), *random.integers(4, 36, (25, 2))])
    ]
    images += [images[5].convert(mode) for mode in ("L", "P", "1", "CMYK")]
    images.append(Image.merge("RGBA", [*images[5].split(), images[5].convert("L")]))
    with enginecheck.load(copied(name, tmp_path, preprocessor_config=settings), context=4096) as engine:
        vision = engine._model.vision
        for image in images:
            inputs = make.inputs_for(processor, [asking(image, "\n")])
            template = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "\n"}]}]
            ids, tiles = vision.prompt(engine.tokenizer, template, [image], None, 4096)
            assert ids == inputs.pop("input_ids")[0].tolist(), image.size
            for ours, theirs in zip(tiles, vision.tiles(inputs), strict=True):
                np.testing.assert_allclose(ours.pixels(), theirs.pixels(), atol=0.016 if name == "llama4" else 1e-5)


@pytest.mark.parametrize(("name", "model_type"), [("idefics3", "smolvlm"), ("qwen3_5", "qwen3_5_moe")])
def test_families_that_share_a_tower(make, name, model_type, tmp_path):
    import torch

    make.save(CASES[name]._replace(model_type=model_type), tmp_path)
    inputs, _ = recorded(name)
    with torch.inference_mode(), enginecheck.load(tmp_path) as engine:
        want = make.load(tmp_path)[0](**{key: torch.tensor(value) for key, value in inputs.items()}).logits.numpy()
        assert relative_error(engine.forward(**inputs), want) < 1e-4


def test_a_bare_class_gives_hidden_states(make, tmp_path):
    import torch

    folder = copied("gemma3", tmp_path, config={"architectures": ["Gemma3Model"]})
    inputs = make.inputs_for(make.processor_for(CASES["gemma3"]), [asking("a cat", picture(9, 9), "a hat")])
    with torch.inference_mode(), enginecheck.load(folder) as engine:
        assert relative_error(engine.forward(**inputs), make.load(folder)[0](**inputs)[0].numpy()) < 1e-4


def test_the_real_smolvlm_reads_a_sign(make, tmp_path):
    """With one tile in place of five, to save time."""
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    from enginecheck.engine.decoder.prompts import prompt_feed

    source = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"])
    for path in Path(source).iterdir():
        if path.name == "preprocessor_config.json":
            (tmp_path / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
        else:
            (tmp_path / path.name).symlink_to(path)
    sign = Image.new("RGB", (640, 400), "white")
    ImageDraw.Draw(sign).text((50, 150), "OPEN 24 HOURS", "black", ImageFont.load_default(72))
    messages = asking(sign, "What does the text say?")
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(tmp_path)
    processor = transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(tmp_path), 64)
    processor.chat_template = json.loads((tmp_path / "chat_template.json").read_text())["chat_template"]
    inputs = make.inputs_for(processor, [messages])
    with torch.inference_mode(), enginecheck.load(tmp_path) as engine:
        want = make.load(tmp_path)[0].generate(
            **inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
        )
        ids, feed = prompt_feed(engine._model, messages)
        assert ids == inputs["input_ids"][0].tolist() and not engine.report.warnings
        assert relative_error(engine.feed_many([(engine.session(), feed())])[0], want.logits[0][0].numpy()) < 1e-4
        reply = "".join(engine.generate(messages, 12))
    assert reply == processor.decode(want.sequences[0, len(ids) :], skip_special_tokens=True) and "24" in reply
