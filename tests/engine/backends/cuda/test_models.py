"""Whole models against their recorded logits, and models in every format against their float twins."""

import numpy as np
import pytest

import enginecheck
from enginecheck.engine.backends.cuda.formats import DEVICE_FORMATS
from enginecheck.engine.decoder.prompts import prompt_feed
from enginecheck.loader.formats.types import FLOATS, GGML_BLOCKS
from fixtures.encoder_decoders.samples import SECONDS, batch, sound
from fixtures.towers.cases import CASES, picture
from tests import encoders
from tests.engine.encoder import test_vision
from tests.engine.encoder_decoder import support as encoder_decoders
from tests.engine.vision.support import TOWERS, assert_matches, copied
from tests.loader.formats.twins import SCHEMES, gguf_twins, safetensors_twins
from tests.support import TOLERANCE, decode, fixture, load_for, recorded, relative_error
from tests.test_fixtures import FILES, references

# Between them, these make every kind of call.
SOME = {
    *((name, "safetensors") for name in ("llama", "gpt2", "gemma4_text", "gpt_oss", "deepseek_v3", "mamba2")),
    ("phi3-longrope", "safetensors"),
    *((name, "gguf") for name in ("llama-q4_0", "qwen3_next")),
}


def places(cases, some):
    """Each case on a device, and in the emulator. There, all but `some` take the time that the oracle tests have."""
    for case in cases:
        yield pytest.param("emulated", *case, marks=() if case in some else pytest.mark.oracle)
        yield pytest.param("device", *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("anywhere", "name", "spelling"), list(places(FILES, SOME)), indirect=["anywhere"])
def test_logits(anywhere, name, spelling):
    want = recorded(name)
    with load_for(fixture(name, spelling), len(want.ids), backend="cuda") as engine:
        assert (engine.backend, engine.fallbacks) == ("cuda", ())
        logits, decoded = engine.logits(want.ids), decode(engine, want.ids, want.prefix)
    for reference, one_pass, cached, tolerance in references(name, spelling, "numpy"):  # no input is rounded
        assert relative_error(logits, one_pass) <= tolerance, f"one pass against {reference}"
        assert relative_error(decoded, cached) <= tolerance, f"token by token against {reference}"


# The columns of this GPTQ are reordered, and this FP8 has tiles of 48 columns.
ON_HOST = {"gptq", "compressed-fp8", *set(GGML_BLOCKS) - DEVICE_FORMATS.keys()}
EVERY_FORMAT = [(each,) for each in (*FLOATS, *GGML_BLOCKS, *SCHEMES)]


@pytest.mark.parametrize(
    ("anywhere", "format"),
    list(places(EVERY_FORMAT, {("F64",), ("IQ2_XS",), ("awq",), ("fp8-block",)})),
    indirect=["anywhere"],
)
def test_format(anywhere, format, tmp_path):
    quantised, twin = (safetensors_twins if format in SCHEMES else gguf_twins)(format, tmp_path)
    ids = list(range(3, 22))
    with enginecheck.load(quantised, backend="cuda") as engine, enginecheck.load(twin, backend="numpy") as other:
        assert bool(engine.fallbacks) == (format in ON_HOST)
        assert relative_error(decode(engine, ids, 17), other.logits(ids)[16:]) < TOLERANCE


def test_sessions_decode_together(anywhere):
    want = recorded("qwen3_next")
    with enginecheck.load(fixture("qwen3_next"), backend="cuda") as engine:
        sessions, lengths = [engine.session() for _ in range(3)], np.array([2, 9, 5])
        engine.feed_many([(session, want.ids[:length]) for session, length in zip(sessions, lengths, strict=True)])
        for order in ([0, 1, 2], [2, 0, 1], [1, 2]):
            got = engine.feed_many([(sessions[i], [want.ids[lengths[i]]]) for i in order])
            assert relative_error(got, want.logits[lengths[order]]) < 3e-4
            lengths[order] += 1


VISION = [(name,) for name in test_vision.NAMES]


@pytest.mark.parametrize(("anywhere", "name"), list(places(VISION, {("vit",)})), indirect=["anywhere"])
def test_vision_outputs(anywhere, name):
    test_vision.test_outputs(name, "cuda")


def test_a_blocks_weights_lie_on_the_device_and_outlive_the_engine(gpu):
    folder = test_vision.FOLDER / "vit"
    with enginecheck.load(folder, "cuda") as engine, enginecheck.load(folder, "numpy") as other:
        ours, theirs = vars(engine.blocks[-1]), vars(other.blocks[-1])
    for name, pointer in ours.items():
        want = np.asarray(theirs[name])
        assert (pointer.device, pointer.shape, pointer.format) == ("cuda:0", want.shape, theirs[name].format)
        assert gpu.device.view(pointer.address, want.nbytes).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("anywhere", "name"), list(places([(name,) for name in encoders.NAMES], {("mpnet",)})), indirect=["anywhere"]
)
def test_text_encoders(anywhere, name):
    with enginecheck.load(encoders.ENCODERS / name, "cuda") as engine:
        assert engine.backend == "cuda" and encoders.matches_transformers(engine, name)


@pytest.mark.parametrize(
    "name", [name if name == "qwen2_5_vl" else pytest.param(name, marks=pytest.mark.oracle) for name in CASES]
)
def test_a_small_picture(anywhere, name, tmp_path):
    results, fewest = [], {"max_soft_tokens": 70} if name.startswith("gemma4") else {}
    folder = copied(name, tmp_path, preprocessor_config=fewest)
    for backend in ("cuda", "numpy"):
        with enginecheck.load(folder, backend) as engine:
            session, feed = engine.session(), prompt_feed(engine._model, "a cat", images=[picture(10, 14)])[1]
            results.append(np.array([*engine.feed_many([(session, feed())]), session.feed([5])]))
    assert relative_error(*results) < 1e-4


@pytest.mark.oracle
def test_pictures_in_a_long_prompt(anywhere):
    with enginecheck.load(TOWERS / "gemma3", "cuda") as engine:
        assert_matches(engine, "gemma3")


@pytest.mark.parametrize(
    ("anywhere", "name"),
    list(places([(name,) for name in ("t5", "bart-classes", "marian")], {("t5",)})),
    indirect=["anywhere"],
)
def test_encoder_decoders(anywhere, name):
    inputs = batch(encoder_decoders.read(name, "config.json")["architectures"][0], (35, 4), (3, 7))
    with enginecheck.load(encoder_decoders.FOLDER / name, "cuda") as ours:
        got = ours.forward(**inputs)
        assert ours.backend == "cuda"
    with enginecheck.load(encoder_decoders.FOLDER / name, "numpy") as theirs:
        assert relative_error(got, theirs.forward(**inputs)) < 1e-4


@pytest.mark.oracle
def test_a_transcription(anywhere):
    with enginecheck.load(encoder_decoders.FOLDER / "whisper", "cuda") as engine:
        assert "".join(engine.transcribe(sound(SECONDS[1]))) == encoder_decoders.read("whisper")["written"][2]
