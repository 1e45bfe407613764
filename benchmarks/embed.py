"""Embed 256 sentences beside sentence-transformers and onnxruntime: python -m benchmarks.embed [--threads N]

Every side computes in float32 on the same threads, from text to normalised vectors. Each peer sorts the sentences by
length, and runs at the better of two batch sizes.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import enginecheck
from enginecheck.compare.sample import TEXT

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCHES = (8, 32)

Embed = Callable[[list[str]], Any]


def sentences() -> list[str]:
    """From 3 to 150 words, most of them short."""
    words, random = TEXT.split() * 2, np.random.default_rng(0)
    lengths = random.lognormal(3, 0.8, 256).astype(int).clip(3, 150)
    starts = random.integers(len(words) // 2, size=len(lengths))
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def with_sentence_transformers(threads: int) -> dict[str, Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return {f"sentence-transformers, batches of {size}": partial(model.encode, batch_size=size) for size in BATCHES}


def with_onnxruntime(threads: int) -> dict[str, Embed]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def embed(texts: list[str], size: int) -> Any:
        encoded = [each.ids for each in tokenizer.encode_batch(texts)]
        order, out = np.argsort([len(each) for each in encoded]), np.empty((len(texts), 384), np.float32)
        for batch in np.split(order, range(size, len(order), size)):
            ids = np.array([encoded[at] + [0] * (len(encoded[batch[-1]]) - len(encoded[at])) for at in batch])
            mask = (ids != 0).astype(np.int64)
            hidden = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            out[batch] = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return out / np.linalg.norm(out, axis=1, keepdims=True)

    return {f"onnxruntime, batches of {size}": partial(embed, size=size) for size in BATCHES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)  # those of `tokenizers`
    clock, texts = time.process_time if options.cpu_time else time.perf_counter, sentences()
    with enginecheck.load(MODEL, "native", options.threads) as engine:
        sides = {
            "enginecheck": engine.embed,
            **with_sentence_transformers(options.threads),
            **with_onnxruntime(options.threads),
        }
        best, results = dict.fromkeys(sides, 0.0), {}
        for _ in range(options.rounds):
            for name, embed in sides.items():
                time.sleep(0.1)  # the other side's threads spin for a while
                start = clock()
                results[name] = embed(texts)
                best[name] = max(best[name], len(texts) / (clock() - start))
        print(f"{sum(len(engine.tokenizer.encode(text)) for text in texts):,} tokens; {engine.detail}\n")
    print("| Side | Sentences/s | Ours over it | Relative error |\n|---|---|---|---|")
    for name, speed in best.items():
        error = np.linalg.norm(results[name] - results["enginecheck"]) / np.linalg.norm(results[name])
        print(f"| {name} | {speed:.0f} | {best['enginecheck'] / speed:.2f} | {error:.0e} |")


if __name__ == "__main__":
    main()
