"""Time and memory of probing Llama 3.1 70B: python -m benchmarks.probe mlx=PYTHON transformers=PYTHON

The checkpoint has real headers and no weights. Memory is the peak of the resident sets of the command and of the engine
together, read from /proc.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import sparse

MOST_SECONDS, MOST_BYTES = 30, 1.5e9

_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_ROPE = {"rope_type": "llama3", **_SCALING}
_MODEL = {key: value for key, value in sparse.LLAMA_70B.items() if key != "rope_theta"}
_MODEL |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
CONFIGS = {
    "as published": _MODEL | {"rope_theta": 500000.0, "rope_scaling": _ROPE},
    "saved by transformers 5": _MODEL | {"rope_parameters": {"rope_theta": 500000.0, **_ROPE}},
}


def resident(pid: int) -> int:
    """The bytes of a process and of its descendants."""
    with suppress(OSError, IndexError):  # it has just ended
        own = int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) << 10
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
        return own + sum(resident(int(child)) for child in children)
    return 0


def measure(folder: Path, engine: str, python: str) -> tuple[dict, float, int]:
    """The report, the seconds and the peak."""
    output = folder.with_suffix(".json")
    command = [sys.executable, "-m", "enginecheck", "probe", folder, "--engine", engine, "--python", python]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([*command, "-o", f"json={output}"], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident(process.pid))
            time.sleep(0.02)
    report = json.loads(output.read_bytes())
    if report["error"]:
        raise SystemExit(report["error"])
    return report, time.perf_counter() - start, peak


def main() -> bool:
    print("| Engine | Config | Verdict | Time | Memory |\n|---|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for at, (label, config) in enumerate(CONFIGS.items()):
            folder = Path(scratch, f"llama{at}")
            sparse.write(folder, config, sparse.shapes(config), shards=30)
            for engine, python in (each.split("=", 1) for each in sys.argv[1:]):
                report, seconds, peak = measure(folder, engine, python)
                name = "{engine} {version}".format(**report["evidence"])
                print(f"| {name} | {label} | {report['verdict']} | {seconds:.1f} s | {peak / 1e9:.2f} GB |", flush=True)
                missed |= seconds > MOST_SECONDS or peak > MOST_BYTES
    return missed


if __name__ == "__main__":
    sys.exit(main())
