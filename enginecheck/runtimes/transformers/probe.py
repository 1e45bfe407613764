"""How transformers is probed."""

from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner

RUNNER = Runner(
    name="transformers",
    script=Path(__file__).with_name("script.py"),
    install="Install it with `pip install torch transformers`, and name that environment's Python with --python.",
    unchecked=("attention other than attn_implementation='eager'",),
)
