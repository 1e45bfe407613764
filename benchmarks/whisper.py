"""Whisper beside transformers, in float32 on the same threads: python -m benchmarks.whisper [MODEL] [--threads N]

It needs espeak-ng, which speaks the sounds. Each side starts from the samples, and ends with the text.
"""

import argparse
import subprocess
import time
from functools import partial

import torch
import transformers

import enginecheck
from enginecheck.compare.sample import TEXT
from enginecheck.engine.encoder_decoder.audio import samples

RATE = 16000


def spoken(text, seconds):
    wave = subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text], capture_output=True, check=True)
    return samples(wave.stdout, RATE, None)[: seconds * RATE]


def in_transformers(model, processor, sound, **options):
    long = len(sound) > 30 * RATE
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if long else {}
    inputs = processor(sound, sampling_rate=RATE, return_tensors="pt", **whole)
    ids = model.generate(**inputs, **options, **{"return_timestamps": True} if long else {})
    return processor.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai/whisper-tiny")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    clock = time.process_time if options.cpu_time else time.perf_counter
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
    theirs = partial(in_transformers, model, transformers.WhisperProcessor.from_pretrained(options.model))
    print("| Sound | Language | enginecheck, s | transformers, s | Ratio | Same text |\n|---|---|---|---|---|---|")
    with enginecheck.load(options.model, "native", options.threads) as engine:
        sides = (lambda sound, **language: "".join(engine.transcribe(sound, **language)), theirs)
        engine.tokenizer.decode([0])
        for seconds, language in ((8, "en"), (28, "en"), (28, None), (70, "en")):
            sound, best, texts = spoken(TEXT[:1500], seconds), [float("inf")] * 2, set()
            for _ in range(options.repeats):
                for side, transcribe in enumerate(sides):
                    time.sleep(0.1)  # the other side's threads spin for a while
                    start = clock()
                    texts.add(transcribe(sound, language=language))
                    best[side] = min(best[side], clock() - start)
            figures = f"{best[0]:.2f} | {best[1]:.2f} | {best[1] / best[0]:.2f}"
            print(f"| {seconds} s | {language or 'detected'} | {figures} | {len(texts) == 1} |", flush=True)


if __name__ == "__main__":
    main()
