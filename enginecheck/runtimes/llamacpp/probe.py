"""How llama.cpp is probed."""

from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner

RUNNER = Runner(
    name="llama-cpp-python",
    script=Path(__file__).with_name("script.py"),
    install="Install it with `pip install llama-cpp-python`, and name that environment's Python with --python. "
    "For --converter, that environment also needs torch, transformers and sentencepiece.",
    containers=("gguf", "safetensors"),
    tokenizer=("gguf",),
    converts=("safetensors",),
    environment={"GGML_NO_BACKTRACE": "1"},  # or an abort starts a debugger
    tolerances={"float32": 1e-2},  # GELU is looked up in a float16 table
    unchecked=("llama.cpp's GPU kernels",),
)
