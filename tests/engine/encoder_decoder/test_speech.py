"""Whisper's features, its windows and its input."""

import numpy as np
import pytest
import soundfile

import enginecheck
from enginecheck.engine.encoder_decoder.audio import log_mel
from enginecheck.engine.encoder_decoder.audio import samples as read_samples
from enginecheck.engine.encoder_decoder.transcription import Transcription
from enginecheck.program.generation import Framing
from fixtures.encoder_decoders.samples import BINS, FRAMES, RATE, SECONDS, sound
from tests.engine.encoder_decoder.support import FOLDER, copied, read

FRAMING = Framing(RATE, 160, 400, 0.0)
CALLS = [(seconds, *options) for seconds in SECONDS for options in ((None, False), ("French", True))]


@pytest.fixture(scope="module")
def engine():
    with enginecheck.load(FOLDER / "whisper", threads=1) as engine:
        yield engine


def test_features():
    want = np.load(FOLDER / "whisper" / "outputs.npz")["features"]
    assert np.abs(log_mel(sound(2.5), FRAMING, FRAMES, BINS).T[:, ::7] - want).max() < 1e-5


@pytest.mark.parametrize("number", range(len(CALLS)))
def test_transcription_is_that_of_transformers(engine, number):
    (seconds, language, translate), want = CALLS[number], read("whisper")
    features = log_mel(sound(seconds), FRAMING, FRAMES, BINS)
    windows = Transcription(engine._model, features, FRAMES, language, translate).windows()
    assert [token for ids in windows for token in ids] == want["ids"][number]
    assert "".join(engine.transcribe(sound(seconds), language=language, translate=translate)) == want["written"][number]


def test_a_file_is_mixed_down_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    path = tmp_path / "tone.flac"
    soundfile.write(path, np.stack([0.8 * tone(44100), 0.2 * tone(44100)], 1), 44100)
    for given in (path, str(path), path.read_bytes()):
        assert np.abs(read_samples(given, RATE, None) - 0.5 * tone(RATE))[200:-200].max() < 1e-3


@pytest.mark.parametrize(
    ("audio", "options", "words"),
    [
        (FOLDER / "absent.wav", {}, "absent.wav cannot be read as sound: No such file"),
        (FOLDER / "whisper" / "config.json", {}, "config.json cannot be read as sound"),
        (b"", {}, "cannot be read as sound"),
        (np.zeros(0), {}, "no samples"),
        (np.full(9, np.nan), {}, "not finite"),
        (np.zeros(9, np.int16), {}, "floats from -1 to 1"),
        (np.zeros((2, 900)), {}, "transpose it"),
        (np.zeros(9), {"sampling_rate": 0}, "sampling rate"),
        (np.zeros(9), {"language": "German"}, "no language 'de'; it has en, fr"),
    ],
)
def test_bad_sound(engine, audio, options, words):
    with pytest.raises(ValueError, match=words):
        engine.transcribe(audio, **options)


def test_an_extractor_of_another_model_warns_and_raises(tmp_path):
    with enginecheck.load(copied("whisper", tmp_path, preprocessor_config={"feature_size": 128})) as engine:
        assert [each.code for each in engine.report.warnings] == ["generation.unusable"]
        with pytest.raises(ValueError, match="feature_size is 128"):
            engine.transcribe(sound(1))
