"""How an engine with a runner command of its own is probed."""

from pathlib import Path

from enginecheck.runtimes.probing.runner import Runner


def command_runner(name: str) -> Runner:
    """The runner of an engine that enginecheck does not know. The command itself is among the script's options."""
    return Runner(
        name=name,
        script=Path(__file__).with_name("script.py"),
        install="A runner is called as `COMMAND CHECKPOINT INPUT.json OUTPUT`, and writes `ids` and `logits` to "
        "OUTPUT: see examples/runner.py.",
        containers=("safetensors", "gguf"),
    )
