"""How Ollama is probed."""

from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner

RUNNER = Runner(
    name="Ollama",
    script=Path(__file__).with_name("script.py"),
    install="Install Ollama 0.12.11 or later from https://ollama.com/download, and put `ollama` on the PATH.",
    containers=("gguf", "safetensors"),
    tokenizer=("gguf",),
    top_k=True,
    unchecked=("logits below Ollama's top 20",),
)
