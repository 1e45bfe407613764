"""One measurement, in a process of its own. `measure` starts it, and gets its figures back as JSON."""

import ctypes
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sides

Figures = dict[str, float]

# On a busy machine, the CPU time of one thread is the only figure that means anything.
clock = time.process_time if os.environ.get("BENCHMARK_CLOCK") == "cpu" else time.perf_counter


def measure(work: Callable[..., Figures], threads: int, **options: object) -> Figures:
    """What `work` gives in a new process, and as "process" the seconds from that process's start to its answer."""
    request = json.dumps([work.__name__, {"threads": threads, **options}])
    environment = os.environ | {"OPENBLAS_NUM_THREADS": str(threads if work is ceilings else 1)}
    start = time.time()
    done = subprocess.run([sys.executable, "-m", __name__, request], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{request} failed:\n{done.stderr[-2000:]}")
    figures = json.loads(done.stdout)
    return figures | {"process": figures.pop("ended") - start}


def seconds(work: Callable[[], object]) -> float:
    start = clock()
    work()
    return clock() - start


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def peak() -> int:
    """The most bytes that this process has had resident, mapped weights included."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def some_ids(count: int) -> list[int]:
    return np.random.default_rng(count).integers(100, 2000, count).tolist()


def ceilings(threads: int) -> Figures:
    """Bytes read a second, and float32 operations a second in NumPy's matrix product."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read.c"), Path(folder, "read.so")
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
        read = ctypes.CDLL(str(library)).read_all
    read.argtypes = ctypes.c_void_p, ctypes.c_size_t
    parts = np.ones((threads, (1 << 30) // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        rounds = [seconds(lambda: [*pool.map(lambda x: read(x.ctypes.data, len(x)), parts)]) for _ in range(10)]
    square = np.ones((2048, 2048), np.float32)
    product = min(seconds(lambda: square @ square) for _ in range(8))
    return {"read": parts.size / min(rounds), "multiply": 2 * len(square) ** 3 / product}


def speed(threads: int, side: str, path: str, prompt: int, steps: int = 24, sessions: int = 1) -> Figures:
    """Tokens a second for a prompt, and then in the median step that gives each session one token."""
    model, everyone = sides.make(side), range(sessions)
    model.load(path, threads, prompt + steps + 2, sessions)
    for token in some_ids(2):  # the first step maps the weights and starts the threads
        model.feed([token], everyone)
    prefill = seconds(partial(model.feed, some_ids(prompt), everyone))
    step = statistics.median(seconds(partial(model.feed, [token], everyone)) for token in some_ids(steps))
    return {"prefill": sessions * prompt / prefill, "decode": sessions / step, "peak": peak()}


def batch(threads: int, side: str, path: str, sessions: int, prompt: int, tokens: int) -> Figures:
    """Tokens a second for so many replies at once, prompts included, with no sampling and no text."""
    model, everyone = sides.make(side), range(sessions)
    model.load(path, threads, prompt + tokens + 2, sessions)
    model.feed([100], everyone)
    feeds = some_ids(prompt), *([token] for token in some_ids(tokens - 1))
    return {"speed": sessions * tokens / seconds(lambda: [model.feed(ids, everyone) for ids in feeds])}


def clients(threads: int, path: str, sessions: int, prompt: int, tokens: int, call: str, settings: dict) -> Figures:
    """As `batch`, for threads that each ask for one reply to a prompt of their own."""
    model = sides.Enginecheck()
    model.load(path, threads, 2048)
    model.engine.complete("Hello", max_tokens=2)

    def client(ids: list[int]) -> int:
        reply = getattr(model.engine, call)(ids, max_tokens=tokens, ignore_eos=True, **settings)
        return (list(reply)[-1] if call == "stream" else reply).usage.completion_tokens

    prompts, counts = np.reshape(some_ids(sessions * prompt), (sessions, prompt)).tolist(), []
    with ThreadPoolExecutor(sessions) as pool:
        taken = seconds(lambda: counts.extend(pool.map(client, prompts)))
    return {"speed": sum(counts) / taken}


def served(threads: int, path: str, sessions: int, prompt: int, tokens: int) -> Figures:
    """As `clients`, streaming from `enginecheck serve` on loopback. The clock is always the wall's."""
    from http.client import HTTPConnection  # here, so that it adds nothing to the other measurements' start

    def client(ids: list[int], most: int = tokens) -> int:
        body = {"model": "m", "prompt": ids, "max_tokens": most, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        events = [json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data: {")]
        return events[-1]["usage"]["completion_tokens"]

    options = ["--name", "m", "--port", "0", "--backend", "native", "--threads", str(threads), "--context", "2048"]
    prompts = np.reshape(some_ids(sessions * prompt), (sessions, prompt)).tolist()
    command = [sys.executable, "-m", "enginecheck", "serve", path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(sessions) as pool:
        try:
            port = int(server.stdout.readline().rpartition(":")[2].partition("/")[0])
            client([100], 2)
            began = time.perf_counter()
            return {"speed": sum(pool.map(client, prompts)) / (time.perf_counter() - began)}
        finally:
            server.terminate()


def turns(threads: int, path: str, text: str, tokens: int) -> Figures:
    """Seconds to the first token of a chat that begins with so many tokens of a text, and to that of its next turn."""
    model, figures = sides.Enginecheck(), {}
    model.load(path, threads, tokens + 512)
    engine, codec = model.engine, model.engine.tokenizer
    engine.complete("Hello", max_tokens=2, cache=False)
    messages = [{"role": "user", "content": f"{codec.decode(codec.encode(text)[:tokens])}\n\nSum that up."}]
    for turn in ("first", "second"):
        began, stream = clock(), engine.stream(messages, max_tokens=32)
        next(stream)
        waited, reply = clock() - began, stream.result()
        figures |= {turn: waited, f"{turn} prompt": reply.usage.prompt_tokens, "cached": reply.usage.cached_tokens}
        messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Now say it shorter."}]
    return figures


def start(threads: int, side: str, path: str, context: int) -> Figures:
    """Seconds from the call that loads a model to the text of the token that follows a short prompt."""
    model = sides.make(side)
    return {"load": seconds(lambda: (model.load(path, threads, context), model.next_text("The capital of France is")))}


def on_set(threads: int, name: str, **options: Any) -> Figures:
    """As `speed`, on one of the native instruction sets."""
    from enginecheck.engine.backends.native import library

    library.load().instruction_sets = [name]
    return speed(threads, sides.OURS, **options)


def filled(threads: int, path: str, context: int) -> Figures:
    """The peak memory of an engine that has parsed its tokenizer and filled its context, and what it had estimated."""
    model = sides.Enginecheck()
    model.load(path, threads, context)
    estimate = model.engine.report.memory
    model.feed(some_ids(context))
    return {"peak": peak(), "estimate": estimate.total, "cache": estimate.cache}


def deep(threads: int, path: str) -> Figures:
    """The peak memory of a deep check, with whatever it has mapped of the file at that moment."""
    import enginecheck

    taken = seconds(partial(enginecheck.check, path, deep=True))
    return {"peak": peak(), "seconds": taken}


def logits(threads: int, side: str, path: str, ids: list[int], to: str) -> Figures:
    """Saves the logits at each position."""
    model = sides.make(side)
    model.load(path, threads, len(ids))
    np.save(to, model.logits(ids))
    return {}


def reference(threads: int, model: str, text: str, count: int, to: str) -> Figures:
    """Saves the first ids of a text, and transformers' logits for them in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    ids = AutoTokenizer.from_pretrained(model)(text)["input_ids"][:count]
    with torch.inference_mode():
        out = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([ids]))
    np.savez(to, ids=ids, logits=out.logits[0].numpy())
    return {}


if __name__ == "__main__":
    name, arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](**arguments) | {"ended": time.time()}))
