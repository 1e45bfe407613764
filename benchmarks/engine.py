"""The CPU engine beside llama.cpp, as Markdown: python -m benchmarks.engine FOLDER [TABLE...] [--threads N]

FOLDER holds MODEL-{BF16,Q8_0,Q4_0,Q4_K_M}.gguf; docs/dev/benchmarks.md says how to make them.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np

from benchmarks import measure as work
from benchmarks import random_models, random_schemes
from benchmarks.measure import Figures, measure, processor, spread
from benchmarks.sides import FAST, OURS, PEERS

FORMATS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M")
Runs = list[Figures]
Rows = Iterator[tuple[object, ...]]  # the first is the heading
SPEEDS = ("Prefill, tokens/s", "llama.cpp", "Ratio", "Decode, tokens/s", "llama.cpp", "Ratio")

TOKENS = 384
LARGE_CONTEXTS = {"llama-Q4_K": 256, "qwen3moe-Q4_K": 512, "qwen35-Q4_K": 256}


@dataclass
class Bench:
    folder: Path
    model: str
    source: str
    threads: int
    rounds: int
    scratch: Path

    @property
    def files(self) -> dict[str, Path]:
        return {format: self.folder / f"{self.model}-{format}.gguf" for format in FORMATS}

    @property
    def cases(self) -> dict[str, tuple[str, Path]]:
        """Our side and the file, for each row."""
        return {"BF16, fast": (FAST, self.files["BF16"])} | {name: (OURS, path) for name, path in self.files.items()}

    @cached_property
    def ceilings(self) -> Figures:
        return measure(work.ceilings, self.threads)

    def race(
        self,
        task: Callable[..., Figures],
        path: Path,
        side: str = OURS,
        best: Callable[..., float] = max,
        **options: object,
    ) -> tuple[Runs, Runs]:
        """Our figures in each round, and llama.cpp's better ones, with flash attention or without."""
        ours, theirs = [], []
        for _ in range(self.rounds):
            first, own, second = (self.run(task, each, path, **options) for each in (PEERS[0], side, PEERS[1]))
            ours.append(own)
            theirs.append({key: best(first[key], second[key]) for key in first})
        return ours, theirs

    def run(self, task: Callable[..., Figures], side: str, path: Path, **options: object) -> Figures:
        return measure(task, self.threads, side=side, path=str(path), **options)

    def share(self, runs: Runs, path: Path) -> str:
        """Of the memory ceiling, in decoding."""
        return f"{middle(runs, 'decode') * path.stat().st_size / self.ceilings['read']:.0%}"


def middle(runs: Runs, key: str) -> float:
    return median(run[key] for run in runs)


def beside(ours: Runs, theirs: Runs, *keys: str, digits: int = 1) -> list[str]:
    """For each key: our median, llama.cpp's, and the rounds' ratios."""
    cells = []
    for key in keys:
        cells += [f"{middle(each, key):.{digits}f}" for each in (ours, theirs)]
        cells.append(spread([own[key] / other[key] for own, other in zip(ours, theirs, strict=True)], 2))
    return cells


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def ceilings(bench: Bench) -> Rows:
    yield "Threads", "Reading memory, GB/s", "Float32 matrix product, GFLOP/s"
    yield bench.threads, f"{bench.ceilings['read'] / 1e9:.1f}", f"{bench.ceilings['multiply'] / 1e9:.0f}"


def speed(bench: Bench) -> Rows:
    yield "File", *SPEEDS, "Of the memory ceiling"
    for name, (side, path) in bench.cases.items():
        ours, theirs = bench.race(work.speed, path, side, prompt=512)
        yield name, *beside(ours, theirs, "prefill", "decode"), bench.share(ours, path)


def context(bench: Bench) -> Rows:
    yield "File", *SPEEDS
    yield "Q4_0", *beside(*bench.race(work.speed, bench.files["Q4_0"], prompt=4096), "prefill", "decode")


def large(bench: Bench) -> Rows:
    yield "Model", *SPEEDS, "Of the memory ceiling"
    for name in random_models.MODELS:
        path = random_models.write(bench.scratch, name)
        ours, theirs = bench.race(work.speed, path, prompt=64 if "IQ" in name else 192)
        yield name, *beside(ours, theirs, "prefill", "decode"), "" if "moe" in name else bench.share(ours, path)


def schemes(bench: Bench) -> Rows:
    yield "Scheme", *(f"{heading}{mode}" for mode in ("", ", fast") for heading in ("Prefill", "Decode", "Ceiling"))
    for scheme in random_schemes.SCHEMES:
        path, runs, cells = random_schemes.write(bench.scratch / "scheme", scheme), {OURS: [], FAST: []}, []
        for side in [*runs] * bench.rounds:
            runs[side].append(bench.run(work.speed, side, path, prompt=64))
        for each in runs.values():
            decode = spread([run["decode"] for run in each], 1)
            cells += [f"{middle(each, 'prefill'):.1f}", decode, bench.share(each, path)]
        yield scheme, *cells


def sets(bench: Bench) -> Rows:
    from enginecheck.engine.backends.native import library

    yield "File", "Instructions", "Prefill, tokens/s", "Decode, tokens/s"
    for format, name in product(("BF16", "Q4_0"), library.load().instruction_sets):
        got = measure(work.on_set, bench.threads, name=name, path=str(bench.files[format]), prompt=128)
        yield format, name, f"{got['prefill']:.1f}", f"{got['decode']:.1f}"


def sessions(bench: Bench) -> Rows:
    yield "File", "One session, tokens/s", "Eight sessions", "Gain", "llama.cpp's eight", "Ratio"
    for format in ("BF16", "Q4_0"):
        path, options = bench.files[format], {"prompt": 8, "steps": 12}
        one = bench.run(work.speed, OURS, path, **options)["decode"]
        ours, theirs = bench.race(work.speed, path, sessions=8, **options)
        eight, *rest = beside(ours, theirs, "decode")
        yield format, f"{one:.1f}", eight, f"{middle(ours, 'decode') / one:.2f}", *rest


def threads(bench: Bench) -> Rows:
    yield "Threads", "Prefill, tokens/s", "Decode, tokens/s"
    for count in (1, bench.threads, 2 * bench.threads, 8 * bench.threads):
        got = measure(work.speed, count, side=OURS, path=str(bench.files["Q4_0"]), prompt=128)
        yield count, f"{got['prefill']:.1f}", f"{got['decode']:.1f}"


def load(bench: Bench) -> Rows:
    yield "File", "`load` to text, s", "llama.cpp", "Ratio", "Process start to text, s", "llama.cpp", "Ratio"
    for format, path in bench.files.items():
        ours, theirs = bench.race(work.start, path, best=min, context=2048)
        yield format, *beside(ours, theirs, "load", "process", digits=3)


def memory(bench: Bench) -> Rows:
    yield "File", "Context", "Peak, MB", "Beyond the file and the cache", "Peak above Python's own", "Estimate", "Ratio"
    code = "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    bare = int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) << 10
    cases = [*zip(bench.files.values(), (256, 512, 2048, 64), strict=True)]
    cases += [(random_models.write(bench.scratch, name), length) for name, length in LARGE_CONTEXTS.items()]
    for path, length in cases:
        got = measure(work.filled, bench.threads, path=str(path), context=length)
        sizes = got["peak"], got["peak"] - path.stat().st_size - got["cache"], got["peak"] - bare, got["estimate"]
        yield path.stem, length, *map(megabytes, sizes), f"{sizes[3] / sizes[2]:.2f}"


def deep(bench: Bench) -> Rows:
    yield "File", "Size, MB", "Peak, MB", "Seconds"
    for path in (bench.files["BF16"], bench.files["Q4_K_M"], random_models.write(bench.scratch, "qwen3moe-Q4_K")):
        got = measure(work.deep, bench.threads, path=str(path))
        yield path.stem, megabytes(path.stat().st_size), megabytes(got["peak"]), f"{got['seconds']:.2f}"


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def accuracy(bench: Bench) -> Rows:
    yield "File", "Relative error of the logits", "llama.cpp", "KL divergence", "llama.cpp", "Ratio"
    saved, out = bench.scratch / "reference.npz", bench.scratch / "logits.npy"
    text = " ".join(topics["objects"].split())  # a page of prose that comes with Python
    measure(work.reference, bench.threads, model=bench.source, text=text, count=TOKENS, to=str(saved))
    with np.load(saved) as reference:
        ids, want = reference["ids"].tolist(), reference["logits"]
    logs = log_softmax(want)
    chances = np.exp(logs)

    def errors(side: str, path: Path) -> tuple[float, float]:
        measure(work.logits, bench.threads, side=side, path=str(path), ids=ids, to=str(out))
        got = np.load(out)
        return np.linalg.norm(got - want) / np.linalg.norm(want), np.vdot(chances, logs - log_softmax(got)) / len(ids)

    for format, (side, path) in bench.cases.items():
        (error, divergence), theirs = errors(side, path), errors(PEERS[0], path)
        yield format, *(f"{x:.2e}" for x in (error, theirs[0], divergence, theirs[1])), f"{divergence / theirs[1]:.2f}"


_SPEED_TABLES = ceilings, speed, context, large, schemes, sets, sessions, threads
TABLES = {each.__name__: each for each in (*_SPEED_TABLES, load, memory, deep, accuracy)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"of {', '.join(TABLES)}; all by default")
    parser.add_argument("--model", default="SmolLM2-360M", help="how the files' names begin")
    parser.add_argument("--source", help="what they were converted from; HuggingFaceTB/MODEL-Instruct by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        source = given.source or f"HuggingFaceTB/{given.model}-Instruct"
        bench = Bench(given.folder, given.model, source, given.threads, given.rounds, Path(scratch))
        if missing := [path for path in bench.files.values() if not path.exists()]:
            parser.error(f"{missing[0]} is missing")
        print(f"{processor()}, {given.threads} threads: the median (and range) of {given.rounds} rounds")
        for name in given.tables or TABLES:
            print(f"\n<!-- table: {name} -->")
            for number, row in enumerate(TABLES[name](bench)):
                print("|", " | ".join(map(str, row)), "|", flush=True)
                if not number:
                    print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
