"""How long a verdict takes, as ratios to what any tool would have to do: python -m benchmarks.verdict [FILE.gguf]"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf

import enginecheck
from benchmarks import sparse

# The keys of Llama 3.1 that other engines need, so that each target admits it and does all its work.
_AS_PUBLISHED = {
    **{"architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5, "tie_word_embeddings": False},
    **{"max_position_embeddings": 131072, "rope_theta": 500000.0},
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | {"original_max_position_embeddings": 8192},
}


def race(label: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object], rounds: int) -> None:
    """Print the best time of each, taken in turns."""
    best = [float("inf")] * 2
    for _ in range(rounds):
        for side, work in enumerate((ours, theirs)):
            start = time.perf_counter()
            work()
            best[side] = min(best[side], time.perf_counter() - start)
    print(f"| {label} | {best[0] * 1e3:,.0f} ms | {peer} | {best[1] * 1e3:,.0f} ms | {best[0] / best[1]:.3g} |")


def admit(source: Path) -> None:
    if refusals := enginecheck.check(source).refusals:
        raise SystemExit(f"{source} is refused: {refusals[0]}")


def command(*words: object) -> Callable[[], object]:
    return lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True)


def main() -> None:
    print("| Verdict | Time | Peer | Its time | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "llama")
        sparse.write(folder, sparse.LLAMA_70B, sparse.shapes(sparse.LLAMA_70B), shards=30)
        ours, imports = command(Path(sys.executable).with_name("enginecheck"), folder), "import typer, rich.table"
        race("the command, 70B Llama in 30 shards", ours, f"`{imports}`", command(sys.executable, "-c", imports), 15)
        (folder / "config.json").write_text(json.dumps(sparse.LLAMA_70B | _AS_PUBLISHED))
        every = command(Path(sys.executable).with_name("enginecheck"), folder, "-t", "all")
        race("the same with `-t all`", every, "one target", ours, 15)
        for times in (1, 10):
            config = sparse.QWEN3_235B | {"num_hidden_layers": 94 * times}
            folder, tensors = Path(scratch, f"moe{times}"), sparse.shapes(config)
            texts = sparse.write(folder, config, tensors, shards=118 * times)
            label = f"`check`, {len(tensors):,} tensors"
            race(label, partial(admit, folder), "`json.loads`", partial(parse, texts), 7 if times == 1 else 3)
        for scheme, block in sparse.SCHEMES.items():
            folder, (tensors, types) = Path(scratch, scheme), sparse.quantised(sparse.kimi_shapes(), scheme)
            texts = sparse.write(folder, sparse.KIMI_K2 | {"quantization_config": block}, tensors, 61, types)
            label = f"`check`, 1 T parameters in {scheme}, {len(tensors):,} tensors"
            race(label, partial(admit, folder), "`json.loads`", partial(parse, texts), 3)
    for path in map(Path, sys.argv[1:]):
        race(f"`check`, {path.name}", partial(admit, path), "`gguf.GGUFReader`", partial(gguf.GGUFReader, path), 3)


def parse(texts: list[bytes]) -> object:
    return [json.loads(text) for text in texts]


if __name__ == "__main__":
    main()
