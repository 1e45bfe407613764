"""The encoder-decoders, against what transformers gave for their fixtures."""

import json
import shutil

import numpy as np
import pytest

import enginecheck
from enginecheck import ContextFull
from enginecheck.text.errors import TextError
from fixtures.encoder_decoders import samples
from tests.engine.encoder_decoder.support import FOLDER, NAMES, assert_matches, copied, read
from tests.support import BACKENDS, TOLERANCE, relative_error

GENERATORS = [name for name in NAMES if name != "whisper" and "written" in read(name)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_forward(name, backend):
    with enginecheck.load(FOLDER / name, backend, 1) as engine:
        assert_matches(engine, name)


@pytest.mark.parametrize("name", GENERATORS)
def test_generation_follows_the_generation_config(name):
    with enginecheck.load(FOLDER / name, threads=1) as engine:
        assert engine.task == "generate"
        assert [engine.tokenizer.encode(text) for text in samples.TEXTS] == read(name)["ids"]
        assert ["".join(engine.generate(text, 12)) for text in samples.TEXTS] == read(name)["written"]


def test_generations_may_be_interleaved():
    with enginecheck.load(FOLDER / "bart", threads=1) as engine:
        pieces = zip(*(engine.generate(text, 12) for text in samples.TEXTS), strict=False)
        texts = list(map("".join, zip(*pieces, strict=True)))
    assert all(
        len(text) > 5 and want.startswith(text) for text, want in zip(texts, read("bart")["written"], strict=True)
    )


def test_a_classifier_takes_pairs():
    with enginecheck.load(FOLDER / "bart-classes", threads=1) as engine:
        got = engine.classify(list(zip(samples.TEXTS[::2], samples.TEXTS[::-2], strict=True)))
        assert (engine.task, len(engine.labels)) == ("classify", 3)
    assert relative_error(got, np.load(FOLDER / "bart-classes" / "outputs.npz")["pairs"]) < TOLERANCE


@pytest.mark.parametrize("name", ["t5", "t5-encoder"])
def test_sentence_transformers_modules_make_t5_an_embedder(name, tmp_path):
    folder, text = copied(name, tmp_path), samples.TEXTS[0]
    shutil.copytree(FOLDER.parent / "encoders" / "bert" / "1_Pooling", folder / "1_Pooling")
    modules = json.loads((FOLDER.parent / "encoders" / "bert" / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    with enginecheck.load(folder, threads=1) as engine:
        assert engine.task == "embed"
        got = engine.embed(text)
    bare = copied(name, tmp_path / "bare", config={"architectures": ["T5EncoderModel"]})
    with enginecheck.load(bare, threads=1) as engine:
        assert relative_error(got, engine.forward(input_ids=read(name)["ids"][:1]).mean(1)) < TOLERANCE


def test_t5_takes_a_longer_context_when_asked():
    assert enginecheck.check(FOLDER / "t5").model.context == 4096
    with enginecheck.load(FOLDER / "t5", threads=1, context=5000) as engine:
        assert not engine.report.warnings
        assert engine.forward(input_ids=[[5] * 4200], decoder_input_ids=[[0]]).shape == (1, 1, 72)


IDS = [[3, 4]]


@pytest.mark.parametrize(
    ("name", "call", "error", "words"),
    [
        ("bart", lambda e: e.generate("a " * 400), TextError, "802 tokens, and the context takes 1 to 296"),
        ("bart", lambda e: e.forward(input_ids=IDS, decoder_input_ids=[[3] * 297]), ContextFull, "decoder's input"),
        ("bart", lambda e: e.forward(input_ids=IDS, decoder_input_ids=[[72]]), ValueError, "72 is out of range"),
        ("bart", lambda e: e.forward(input_ids=IDS, decoder_input_ids=IDS * 2), ValueError, "has 1 rows"),
        ("bart", lambda e: e.forward(input_ids=IDS, labels=IDS), TypeError, "not labels"),
        ("bart-classes", lambda e: e.forward(input_ids=IDS), ValueError, "no EOS"),
        ("bart-classes", lambda e: e.generate("a"), TypeError, "use `classify`"),
        ("t5", lambda e: e.forward(input_ids=IDS), TypeError, "needs decoder_input_ids"),
        ("t5", lambda e: e.generate([{"role": "user", "content": "a"}]), TextError, "no chat template"),
        ("t5", lambda e: e.session(), TypeError, "encoder-decoder"),
        ("t5", lambda e: e.transcribe("a.wav"), TypeError, "use `generate`"),
        ("whisper", lambda e: e.generate("a"), TypeError, "use `transcribe`"),
        ("whisper", lambda e: e.forward(input_features=np.zeros((1, 8, 599))), ValueError, r"\[batch, 8, 600\]"),
    ],
)
def test_bad_input(name, call, error, words):
    with enginecheck.load(FOLDER / name, threads=1) as engine, pytest.raises(error, match=words):
        call(engine)


def test_a_closed_engine_says_so():
    with enginecheck.load(FOLDER / "t5", threads=1) as engine:
        pieces = engine.generate("the cat")
    with pytest.raises(RuntimeError, match="closed"):
        next(pieces)


def test_unusable_generation_settings_warn_and_raise(tmp_path):
    with enginecheck.load(copied("t5", tmp_path, generation_config={"decoder_start_token_id": 99})) as engine:
        assert [each.code for each in engine.report.warnings] == ["generation.unusable"]
        assert_matches(engine, "t5")
        with pytest.raises(ValueError, match="decoder_start_token_id is 99"):
            engine.generate("the cat")
