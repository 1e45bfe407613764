"""The names of a classifier's classes."""

from collections.abc import Sequence

from enginecheck.loader import Checkpoint


def labels(checkpoint: Checkpoint, count: int) -> list[str]:
    """A name for each class; its number where the config has none."""
    config = checkpoint.config or {}
    in_gguf = config.get(f"{config.get('general.architecture')}.classifier.output_labels")
    names = config.get("id2label") or config.get("label_names") or in_gguf
    names = dict(enumerate(names)) if isinstance(names, Sequence) else names if isinstance(names, dict) else {}
    return [str(names.get(str(index), names.get(index, f"class {index}"))) for index in range(count)]
