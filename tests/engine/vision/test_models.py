"""Every family with pictures, against what transformers and its processors gave."""

import numpy as np
import pytest

import enginecheck
from enginecheck.engine.decoder.prompts import prompt_feed
from fixtures.towers.cases import CASES, conversation
from tests.engine.vision.support import TOWERS, assert_matches, recorded
from tests.support import relative_error


@pytest.mark.parametrize("backend", ["auto", "numpy"])
@pytest.mark.parametrize("name", CASES)
def test_logits_with_pictures(name, backend):
    with enginecheck.load(TOWERS / name, backend, threads=1) as engine:
        assert not engine.report.warnings and not engine.report.unchecked_parts
        assert recorded(name)[0]["input_ids"].size > 256
        assert_matches(engine, name)


@pytest.mark.parametrize("name", CASES)
def test_messages_become_the_processors_ids_and_pixels(name):
    inputs, want = recorded(name)
    with enginecheck.load(TOWERS / name, threads=1) as engine:
        vision = engine._model.vision
        ids, feed = prompt_feed(engine._model, conversation())
        assert ids == inputs.pop("input_ids")[0].tolist()
        pictures = [part["image"] for part in conversation()[0]["content"] if part["type"] == "image"]
        _, tiles = vision.prompt(engine.tokenizer, CASES[name].placeholder * 2, pictures, False, 1024)
        for ours, theirs in zip(tiles, vision.tiles(inputs), strict=True):
            # Llama 4's processor resizes with torch, which rounds a few values to the next of the 256 levels.
            np.testing.assert_allclose(ours.pixels(), theirs.pixels(), atol=0.016 if name == "llama4" else 1e-6)
        if name != "llama4":
            assert relative_error(engine.feed_many([(engine.session(), feed())])[0], want["decoded"][0]) < 1e-4
