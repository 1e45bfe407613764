"""Distilled quantisation beside llama.cpp's plain one, both judged in llama.cpp. It needs llama-cpp-python.

python -m benchmarks.distill MODEL-BF16.gguf [--text OTHER.txt ...]
"""

import argparse
import ctypes
import inspect
import os
import platform
import resource
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np

import enginecheck

TRAINING_BYTES = 200_000
TOKENS = 2048


def documentation() -> tuple[str, str]:
    """Python's documentation as a text to train on, and one that shares no paragraph with it. Topics overlap a lot."""
    unique = {}
    for topic in topics.values():
        for paragraph in topic.split("\n\n"):
            unique.setdefault(" ".join(paragraph.split()), paragraph)
    text = "\n\n".join(unique.values())
    cut = text.index("\n\n", TRAINING_BYTES)
    return text[:cut], text[cut:].lstrip()


def plain(source: Path, output: Path, format: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp cannot quantise {source}")


def log_probabilities(path: Path, texts: dict[str, str]) -> dict[str, np.ndarray]:
    """llama.cpp's, after each of a text's first tokens."""
    threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
    model, found = llama_cpp.Llama(str(path), n_ctx=TOKENS, logits_all=True, verbose=False, **threads), {}
    for name, text in texts.items():
        ids = model.tokenize(text[: TOKENS * 20].encode())[:TOKENS]
        model.reset()
        model.eval(ids)
        logits = model.scores[: len(ids)]
        found[name] = logs = logits - logits.max(-1, keepdims=True)
        logs -= np.log(np.exp(logs).sum(-1, keepdims=True))
    model.close()
    return found


def compare(source: Path, theirs: Path, ours: Path, texts: dict[str, str]) -> None:
    want, rows = log_probabilities(source, texts), {name: [] for name in texts}
    for path in (theirs, ours):
        for name, got in log_probabilities(path, texts).items():
            kl = np.vecdot(np.exp(want[name]), want[name] - got).mean()
            rows[name].append((kl, (want[name].argmax(-1) == got.argmax(-1)).mean()))
    print(
        "| Text | Tokens | KL, plain | KL, distilled | Ratio | Top-1, plain | Top-1, distilled |\n" + "|---" * 7 + "|"
    )
    for name, ((kl, top), (our_kl, our_top)) in rows.items():
        cells = f"{kl:.3f} | {our_kl:.3f} | {our_kl / kl:.2f} | {top:.1%} | {our_top:.1%}"
        print(f"| {name} | {len(want[name]):,} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--quantize", default="Q4_0")
    parser.add_argument("--text", type=Path, action="append", default=[], help="a further text to judge on")
    parser.add_argument("--output", type=Path, help="keep the distilled file here; one that exists is only judged")
    options = parser.parse_args()
    training, unseen = documentation()
    texts = {"Python's documentation": unseen, "Python source": inspect.getsource(argparse)}
    texts |= {path.name: path.read_text() for path in options.text}
    with tempfile.TemporaryDirectory() as scratch:
        text, theirs, ours = (Path(scratch, name) for name in ("text.txt", "plain.gguf", "distilled.gguf"))
        ours = options.output or ours
        if not ours.exists():
            text.write_text(training)
            start = time.perf_counter()
            enginecheck.fix(
                options.source,
                ours,
                quantize=options.quantize,
                distill=text,
                curve=lambda step, kl: print(f"{time.perf_counter() - start:.0f} s, step {step}: {kl:.4f}", flush=True),
            )
            seconds, memory = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"{seconds:.0f} s and {memory:.1f} GiB on {os.cpu_count()} cores ({platform.machine()})", flush=True)
        plain(options.source, theirs, options.quantize)
        print(f"{ours.stat().st_size:,} bytes distilled, {theirs.stat().st_size:,} bytes plain")
        compare(options.source, theirs, ours, texts)


if __name__ == "__main__":
    main()
