"""The ways to give a picture, sessions that hold one, and bad input."""

import base64
import io

import numpy as np
import pytest

import enginecheck
from fixtures.towers.cases import conversation, picture
from tests.engine.vision.support import TOWERS, copied, recorded
from tests.support import fixture, relative_error


@pytest.fixture(scope="module")
def engine():
    with enginecheck.load(TOWERS / "qwen2_5_vl", threads=1) as loaded:
        yield loaded


def asked(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "a cat"}]}]


def test_generate_gives_transformers_reply():
    _, want = recorded("qwen3_vl_moe")
    assert want["decoded"].argmax(1).tolist() == want["reply"].tolist()
    with enginecheck.load(TOWERS / "qwen3_vl_moe") as engine:
        assert "".join(engine.generate(conversation(), max_tokens=8)) == engine.tokenizer.decode(want["reply"])


def test_every_spelling_of_a_picture(engine, tmp_path):
    (image := picture(20, 30)).save(path := tmp_path / "a.png")
    encoded = base64.b64encode(path.read_bytes()).decode()
    parts = [{"image": each} for each in (image, path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()))]
    parts += [{"image": np.asarray(image)}, {"path": str(path)}, {"url": str(path)}, {"base64": encoded}]
    parts += [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}]
    replies = {"".join(engine.generate(asked({"type": "image"} | part), 12)) for part in parts}
    assert replies == {"".join(engine.generate("a cat", 12, images=[path]))}
    assert replies != {"".join(engine.generate("a cat", 12, images=[picture(20, 30, 5)]))}


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "image"}, "has no picture"),
        ({"type": "image", "path": "absent.png"}, "No such file.*absent.png"),
        ({"type": "image", "image": b"not a picture"}, "cannot be read"),
        ({"type": "image", "image": 7}, "not int"),
        ({"type": "image", "url": "https://example.invalid/a.png"}, "not fetched"),
        ({"type": "image", "url": "data:image/png;base64,a"}, "not base64"),
        ({"type": "image", "image": picture(1, 300)}, "over 200 times"),
        ({"type": "video", "video": "a.mp4"}, "only text and pictures"),
    ],
)
def test_a_bad_picture(engine, part, words):
    with pytest.raises(ValueError, match=words):
        engine.generate(asked(part))


def test_a_prompt_that_does_not_fit_its_pictures(engine):
    with pytest.raises(ValueError, match=r"<\|image_pad\|> in 0 places"):
        engine.generate("a cat", images=[picture(8, 8)], chat=False)
    with pytest.raises(ValueError, match="the context has room for 1,024"):
        engine.generate("a cat", images=[picture(40, 40)] * 30)


def test_a_model_without_a_tower_takes_no_picture():
    with enginecheck.load(fixture("llama-chat")) as text, pytest.raises(ValueError, match="no vision tower"):
        text.generate(asked({"type": "image", "image": picture(8, 8)}))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: x | {"image_grid_thw": None}, ValueError, "needs image_grid_thw"),
        (lambda x: x | {"pixel_values": x["pixel_values"][:-4]}, ValueError, "patches, and pixel_values"),
        (lambda x: x | {"pixel_values": x["pixel_values"].astype(int)}, ValueError, "must be floats of"),
        (lambda x: x | {"input_ids": np.where(x["input_ids"] == 3, 9, x["input_ids"])}, ValueError, "0 image tokens"),
        (lambda x: x | {"pixel_values_videos": x["pixel_values"]}, TypeError, "pixel_values_videos"),
    ],
)
def test_bad_arrays(engine, change, error, words):
    with pytest.raises(error, match=words):
        engine.forward(**change(recorded("qwen2_5_vl")[0]))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_a_picture_in_a_later_turn_and_beside_another_session(name):
    inputs, want = recorded(name)
    ids, pixels = (
        inputs["input_ids"][0],
        {key: value for key, value in inputs.items() if "pixel" in key or "grid" in key},
    )
    with enginecheck.load(TOWERS / name, threads=1) as loaded:
        session, other = loaded.session(), loaded.session()
        session.feed(ids[:50])
        session.feed(ids[50:-9], **pixels)
        both = loaded.feed_many([(other, ids[:20]), (session, ids[-9:])])
        assert relative_error(both[1], want["decoded"][0]) < 1e-4
        assert relative_error(both[0], loaded.logits(ids[:20])[-1]) < 1e-5


def test_a_template_that_takes_only_parts(tmp_path):
    template = "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    folder = copied("llava", tmp_path, tokenizer_config={"chat_template": template + "{% endfor %}{% endfor %}"})
    with enginecheck.load(folder) as loaded:
        assert loaded.tokenizer.render([{"role": "user", "content": "a cat"}]) == "a cat"


def test_pictures_go_through_the_processors_own_template(tmp_path):
    own = {"chat_template": enginecheck.load(TOWERS / "llava").tokenizer.chat_template}
    folder = copied(
        "llava", tmp_path, tokenizer_config={"chat_template": "{{ messages[0].content }}"}, chat_template=own
    )
    with enginecheck.load(folder) as loaded, enginecheck.load(TOWERS / "llava") as plain:
        assert list(loaded.generate(conversation(), 6)) == list(plain.generate(conversation(), 6))
