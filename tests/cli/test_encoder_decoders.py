"""Encoder-decoders on the command line."""

import soundfile

from fixtures.encoder_decoders import samples
from tests.engine.encoder_decoder.support import FOLDER, read


def test_run_transcribes(cli, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples.sound(samples.SECONDS[1]), samples.RATE, "FLOAT")
    result = cli("run", FOLDER / "whisper", tmp_path / "a.wav", "--language", "fr", "--translate")
    assert (result.code, result.out) == (0, read("whisper")["written"][3].lstrip() + "\n")
    result = cli("run", FOLDER / "whisper", "some words")
    assert result.code == 2 and "cannot be read as sound" in result.err


def test_run_generates_and_classifies(cli):
    result = cli("run", FOLDER / "t5", samples.TEXTS[0], "--max-tokens", 12)
    assert (result.code, result.out) == (0, read("t5")["written"][0] + "\n")
    assert cli("run", FOLDER / "bart-classes", "a cat", "--pair", "a dog").out.count("%") == 3
    assert cli("run", FOLDER / "t5", "a cat", "--language", "fr").code == 2


def test_inspect_shows_both_streams(cli):
    out = cli("inspect", FOLDER / "whisper").out
    assert "cross-attention, 4 heads of 4" in out and "convolution over 3 frames, stride 2" in out
