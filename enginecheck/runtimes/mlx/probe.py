"""How mlx-lm is probed."""

from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner

RUNNER = Runner(
    name="mlx-lm",
    script=Path(__file__).with_name("script.py"),
    install="Install it with `pip install mlx-lm` (on Linux, `pip install 'mlx[cpu]' mlx-lm`), "
    "and name that environment's Python with --python.",
    tasks=("embed", "classify", "tag", "fill", "answer"),
    environment={"MLX_DISABLE_COMPILE": "1"},  # on a CPU, compiling needs a C++ compiler and takes seconds
)
