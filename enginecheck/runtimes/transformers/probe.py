"""How transformers is probed."""

from dataclasses import replace
from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner

RUNNER = Runner(
    name="transformers",
    script=Path(__file__).with_name("script.py"),
    install="Install it with `pip install torch transformers`, and name that environment's Python with --python.",
    tasks=("embed", "classify", "tag", "fill", "answer"),
    unchecked=("kernels for attention and experts other than 'eager'",),
)

REFERENCE = replace(
    RUNNER,
    name="transformers, as the reference,",
    script=RUNNER.script.with_name("twin_script.py"),
    install=RUNNER.install.replace("--python", "--reference-python"),
)
