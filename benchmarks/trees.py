"""Time and memory of a gated tree of small checkpoints: python -m benchmarks.trees [COUNT...]

The peer is a script that walks the same tree and opens each file with the formats' own readers, and judges nothing.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = Path(__file__).parents[1] / "fixtures" / "models"
FAMILIES = ("llama", "qwen2", "qwen3", "gemma2", "mistral", "mixtral", "phi3", "qwen3_moe")
PEER = """
import json, os, sys, gguf, safetensors
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        path = os.path.join(folder, name)
        if name.endswith(".gguf"):
            gguf.GGUFReader(path)
        elif name.endswith(".safetensors"):
            safetensors.safe_open(path, "numpy").keys()
        elif name == "config.json":
            json.load(open(path))
"""


def fill(root: Path, count: int) -> None:
    """Folders of safetensors, and a GGUF for every fifth, in teams of a hundred."""
    for number in range(count):
        folder = root / f"team-{number // 100}" / f"model-{number}"
        folder.mkdir(parents=True)
        (folder / "README.md").touch()
        for name in ("config.json", "model.safetensors") if number % 5 else ("model.gguf",):
            shutil.copy(MODELS / FAMILIES[number % len(FAMILIES)] / name, folder)


def run(*command: object, expected: int) -> tuple[float, float, float]:
    """Seconds on the clock, CPU seconds and the peak in MiB. Progress goes to standard error, as it does for a user."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expected:
        raise SystemExit(f"{command} gave exit code {process.returncode}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def count_reports(path: Path) -> int:
    """In a process of its own: a child's peak starts at its parent's."""
    script = "import json, sys; print(len(json.load(open(sys.argv[1]))['reports']))"
    return int(subprocess.check_output([sys.executable, "-c", script, path]))


def main() -> None:
    lines = ["| Checkpoints | Run | Time | CPU for each | Peak | Time over the peer's |", "|---|---|---|---|---|---|"]
    for count in map(int, sys.argv[1:] or (1_000, 10_000)):
        with tempfile.TemporaryDirectory() as scratch:
            root, report = Path(scratch, "models"), Path(scratch, "baseline.json")
            fill(root, count)
            check = sys.executable, "-m", "enginecheck", root, "--recursive", "--isolated", "--target", "minimal"
            runs = {
                "the peer": run(sys.executable, "-c", PEER, root, expected=0),
                "`--recursive`, text and JSON": run(*check, "-o", f"json={report}", expected=1),
                "`--recursive --baseline`": run(*check, "--baseline", report, expected=0),
            }
            if count_reports(report) != count:
                raise SystemExit(f"the report does not have {count} checkpoints")
        for label, (seconds, cpu, peak) in runs.items():
            figures = f"{seconds:.1f} s | {cpu / count * 1e3:.1f} ms | {peak:,.0f} MiB"
            lines.append(f"| {count:,} | {label} | {figures} | {seconds / runs['the peer'][0]:.2f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
