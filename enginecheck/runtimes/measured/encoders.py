"""What decides a text encoder's output beside the keys of its config: its task, its labels and its modules."""

from collections.abc import Iterator, Mapping
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families.registry import ENCODERS
from enginecheck.loader.pipeline import MODULES, Pipeline
from enginecheck.program.task import CLASSIFY, TAG

LABELS, POOLING = "labels", "pooling"
PACKAGE = "sentence_transformers."
_WIDTHS = ("embedding_dimension", "word_embedding_dimension")


def table_name(family: str, task: str) -> str:
    """An engine may have another class for each task, so each has its own table."""
    return f"{family}:{task}"


def is_encoder(examined: Examined) -> bool:
    """Whether it is a text encoder in safetensors."""
    return examined.checkpoint.container != "gguf" and examined.traced.family in ENCODERS


def encoder_settings(examined: Examined, config: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The place, the key and the value of each."""
    traced, pipeline = examined.traced, examined.checkpoint.pipeline
    if traced.task in (CLASSIFY, TAG) and traced.graph:
        keys = " and ".join(key for key in ("id2label", "num_labels") if key in config) or "default"
        yield "id2label", LABELS, f"{'one' if traced.graph.output.size() == 1 else 'several'} by {keys}"
    types = [module.type.removeprefix(PACKAGE)[:80] for module in pipeline.modules[:8]] if pipeline else ["absent"]
    yield MODULES, MODULES, ", ".join(types)
    if pipeline and pipeline.embeds:
        yield MODULES, POOLING, _pooling(pipeline)


def _pooling(pipeline: Pipeline) -> str:
    """In the file's own spelling, since an engine may know only one."""
    given = pipeline.of("Pooling")
    said = [
        key if value is True else f"{key} {value}"
        for key, value in given.items()
        if value and key not in (*_WIDTHS, "include_prompt")
    ]
    said += ["without the prompt"] * (not given.get("include_prompt", True))
    said += ["truncate_dim"] * bool(pipeline.settings.get("truncate_dim"))
    return ", ".join(sorted(said))[:160] or "unstated"
