"""Encoder-decoders against transformers itself: tiny ones of each class, and real ones from text and sound."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import enginecheck
from enginecheck.engine.encoder_decoder.audio import samples
from enginecheck.loader import open_config
from enginecheck.text.codec import Codec
from tests.engine.encoder.test_text_live import TEXTS, download
from tests.support import TOLERANCE, relative_error

pytestmark = pytest.mark.oracle

SPEECH = Path(__file__).with_name("speech.ogg")  # espeak-ng


@pytest.mark.parametrize("model_type", ["t5", "mt5", "umt5", "bart", "marian", "whisper"])
def test_every_class(model_type, tmp_path):
    from fixtures.reference import quiet
    from tests.oracle.judge import Outcome
    from tests.oracle.sweep_encoder_decoders import sweep_classes, sweep_tables

    quiet()
    results = [*sweep_classes(model_type, tmp_path), *sweep_tables(model_type, tmp_path)]
    assert [each for each in results if each.outcome is not Outcome.MATCH] == []


def test_t5_small():
    import transformers

    folder = download("google-t5/t5-small", "model.safetensors")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = ["translate English to German: The house is wonderful.", f"summarize: {TEXTS[-1][:1400]}"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=20)
    with enginecheck.load(folder, threads=1) as engine:
        assert ["".join(engine.generate(each, 20)) for each in prompts] == tokenizer.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        want = model(**inputs, decoder_input_ids=ids).logits.detach().numpy()
        assert relative_error(engine.forward(**inputs, decoder_input_ids=ids), want) < TOLERANCE


@pytest.mark.parametrize("without", [None, "tokenizer.json"])
def test_the_tokenizer_of_t5(without, tmp_path):
    import transformers

    ignored = shutil.ignore_patterns("*.safetensors", str(without))
    folder = shutil.copytree(download("google-t5/t5-small"), tmp_path / "t5", ignore=ignored)
    texts, codec = [*TEXTS, "The <extra_id_0> walks in <extra_id_99>park"], Codec(open_config(folder))
    assert [codec.encode(text) for text in texts] == transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids


@pytest.mark.parametrize("seconds", [6, 36])
def test_whisper_tiny(seconds):
    import transformers

    from benchmarks.whisper import RATE, in_transformers

    folder = download("openai/whisper-tiny", "model.safetensors")
    sound = np.resize(samples(SPEECH, RATE, None), seconds * RATE)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    want = in_transformers(model, transformers.WhisperProcessor.from_pretrained(folder), sound)
    with enginecheck.load(folder, threads=1) as engine:
        assert "".join(engine.transcribe(sound)) == want and "park" in want
