"""Load, prefill and decode on a GPU, beside transformers: python -m benchmarks.cuda [MODEL]

Without MODEL it writes random BF16 weights in the shape of Llama 3 8B, 16 GB of them, to the temporary folder.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import enginecheck
from benchmarks import sparse
from enginecheck.engine import calls
from enginecheck.engine.backends.cuda.device import Device, Unusable
from enginecheck.engine.backends.cuda.formats import row_bytes
from enginecheck.engine.backends.cuda.products import picks_of

LLAMA_8B = sparse.LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
ROUNDS = 3

Feed = Callable[[list[int]], np.ndarray]  # continues one sequence, and gives the last logits on the host


class Times(NamedTuple):
    """The best of ROUNDS, in seconds, and the logits after the prompt."""

    load: float
    prefill: float
    decode: float
    logits: np.ndarray


def write_random(folder: Path, config: dict) -> None:
    header, _ = sparse.write(folder, config, sparse.shapes(config), shards=1)
    (file,) = folder.glob("*.safetensors")
    values = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * np.float32(0.02)
    pool, size = values.view("<u2")[1::2].tobytes(), file.stat().st_size
    with open(file, "r+b") as out:
        for start in range(out.seek(8 + len(header)), size, len(pool)):
            out.write(pool[: size - start])


def measure(load: Callable[[], Any], start: Callable[[Any], Feed], prompt: list[int], steps: int) -> Times:
    rounds = []
    for _ in range(ROUNDS):
        marks = [time.perf_counter()]
        model = load()
        marks.append(time.perf_counter())
        warm = start(model)  # handles, graphs and memory pools are made once, and are not what is measured
        warm(prompt), warm([0])
        del warm
        feed = start(model)
        marks.append(time.perf_counter())
        logits = first = feed(prompt)
        marks.append(time.perf_counter())
        for _ in range(steps):
            logits = feed([int(logits.argmax())])
        marks.append(time.perf_counter())
        rounds.append(np.diff(marks)[[0, 2, 3]])
        del model, feed
        gc.collect()
    return Times(*np.min(rounds, axis=0), first)


def ours(model: Path, prompt: list[int], steps: int, precision: str = "exact") -> Times:
    load = partial(enginecheck.load, model, "cuda", precision=precision)
    return measure(load, lambda engine: engine.session().feed, prompt, steps)


def theirs(model: Path, prompt: list[int], steps: int, device: str = "cuda") -> Times:
    """transformers in BF16 with its default attention and cache, not compiled."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def load() -> Any:
        torch.cuda.empty_cache()
        folder, gguf = (model.parent, model.name) if model.suffix == ".gguf" else (model, None)
        loaded = AutoModelForCausalLM.from_pretrained(folder, gguf_file=gguf, dtype=torch.bfloat16).to(device)
        next(loaded.parameters()).sum().item()  # waits for the copies
        return loaded

    def start(loaded: Any) -> Feed:
        cache = DynamicCache(config=loaded.config)

        @torch.inference_mode()
        def feed(ids: list[int]) -> np.ndarray:
            result = loaded(torch.tensor([ids], device=device), cache=cache, logits_to_keep=1)
            return result.logits[0, -1].float().cpu().numpy()

        return feed

    return measure(load, start, prompt, steps)


def weight_bytes(engine: Any) -> float:
    """The weights that one token reads. The cache is left out, which makes the share of bandwidth a lower bound."""
    total = 0.0
    for call in engine._model.backend._calls:
        if isinstance(call, calls.MatMul):
            total += sum(each.matrix.rows * row_bytes(each.matrix) for each in call.products)
        elif isinstance(call, calls.BankMatMul):
            total += picks_of(call) * np.mean([each.rows * row_bytes(each) for each in call.bank])
    return total


def peak_bandwidth(device: Device) -> float:
    """Bytes a second: two transfers for each cycle of the memory clock, which is given in kHz."""
    attributes = device.cupy.cuda.Device(device.number).attributes
    return 2e3 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8


def report(model: Path, length: int, steps: int, peer: Callable[..., Times] | None) -> None:
    with enginecheck.load(model, "cuda") as engine:
        if engine.fallbacks:
            raise SystemExit(f"the host multiplies by {', '.join(engine.fallbacks)}, so this would not measure the GPU")
        detail, size = engine.detail, weight_bytes(engine)
        prompt = np.random.default_rng(0).integers(engine.vocabulary, size=length).tolist()
    sides = {"enginecheck": ours(model, prompt, steps), "enginecheck, fast": ours(model, prompt, steps, "fast")}
    sides |= {"transformers": peer(model, prompt, steps)} if peer else {}
    print(f"{detail}; a prompt of {length} tokens, then {steps} more\n")
    print("| Engine | Load, s | Prefill, tokens/s | Decode, tokens/s |\n|---|---|---|---|")
    for name, times in sides.items():
        print(f"| {name} | {times.load:.2f} | {length / times.prefill:,.0f} | {steps / times.decode:.1f} |")
    own, peak = sides["enginecheck"], peak_bandwidth(Device())
    if other := sides.get("transformers"):
        for name, times in (("times as fast", own), ("with fast", sides["enginecheck, fast"])):
            print(f"| {name} |", *(f"{b / a:.2f} |" for a, b in zip(times[:3], other[:3], strict=True)))
        error = np.linalg.norm(own.logits - other.logits) / np.linalg.norm(other.logits)
        print(f"\nThe logits differ by {error:.1e}; transformers rounds its activations to BF16.")
    rate = size * steps / own.decode
    print(f"\nDecode reads {rate / 1e9:,.0f} GB/s of weights: {rate / peak:.0%} of the card's {peak / 1e9:,.0f} GB/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a folder of safetensors, or a GGUF file")
    parser.add_argument("--prompt", type=int, default=512, help="the prompt's length")
    parser.add_argument("--steps", type=int, default=128, help="the tokens to decode")
    parser.add_argument("--alone", action="store_true", help="leave out transformers")
    options = parser.parse_args()
    try:
        Device()
    except Unusable as error:
        raise SystemExit(str(error)) from None
    with tempfile.TemporaryDirectory() as scratch:
        if not options.model:
            write_random(Path(scratch), LLAMA_8B)
        report(options.model or Path(scratch), options.prompt, options.steps, None if options.alone else theirs)


if __name__ == "__main__":
    main()
