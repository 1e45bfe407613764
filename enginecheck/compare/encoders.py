"""One input through a model that does not generate, on the engine or in the reference interpreter."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.compare.dumps import Dump
from enginecheck.compare.runs import Run
from enginecheck.engine.calls import Floats
from enginecheck.engine.encoder.encoder import Encoder
from enginecheck.engine.encoder.text import TextEncoder
from enginecheck.engine.inputs import Row
from enginecheck.examine.examined import Examined
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.units.stream import Embedding
from enginecheck.lowering.units.vision import PatchEmbedding
from enginecheck.program.task import CLASSIFY, TYPES, Task
from enginecheck.text.codec import Codec

Inputs = dict[str, NDArray[Any]]


def text_inputs(examined: Examined, plan: Plan, ids: Sequence[int], dump: Dump | None, typed: bool) -> Inputs:
    """The ids, with a file's token types. Without a file, the second half is of the second type if that is `typed`."""
    first, pad = plan.steps[0].unit, (examined.checkpoint.config or {}).get("pad_token_id")
    kinds = first.types.size(0) if isinstance(first, Embedding) and first.types else 0
    given = np.array(ids)
    if dump:
        types = np.asarray(dump.inputs.get("token_type_ids", 0 * given)) * bool(kinds and typed)
        if (
            types.shape != given.shape
            or types.dtype.kind not in "iu"
            or not 0 <= types.min() <= types.max() < max(kinds, 1)
        ):
            raise ValueError(f"token_type_ids must have a whole number from 0 to {max(kinds - 1, 0)} for each id")
    else:
        types = (np.arange(len(given)) > len(given) // 2) * int(typed and kinds > 1)
    if examined.traced.task == CLASSIFY and any(node.attrs.get("parts") == ("last",) for node in plan.graph):
        end = max(np.flatnonzero(given != pad), default=0) + 1  # a decoder passes over the pad tokens at the end
        given, types = given[:end], types[:end]
    return {"ids": given, TYPES: types}


def image_inputs(plan: Plan, dump: Dump | None) -> Inputs:
    """A file's pixels, or else seeded noise of the size that the model was trained on."""
    first = plan.steps[0].unit
    assert isinstance(first, PatchEmbedding)
    if dump:
        if "pixel_values" not in dump.inputs:
            raise ValueError("for a vision model, the file must hold `pixel_values` and `logits`")
        return {"pixels": dump.inputs["pixel_values"]}
    shape = first.weight.size(1), first.grid[0] * first.weight.size(2), first.grid[1] * first.weight.size(3)
    return {"pixels": np.random.default_rng(0).standard_normal(shape, np.float32)}


def on_encoder(examined: Examined, task: Task, plan: Plan, inputs: Inputs, backend: str, threads: int | None) -> Run:
    """The engine's output. Its `stream` has only the last hidden state, and that only if more units follow."""
    checkpoint = examined.checkpoint
    with closing(Weights(checkpoint)) as weights:
        if task.input == "images":
            with closing(Encoder(task, plan, weights, checkpoint, backend, threads)) as vision:
                hidden, logits = vision.encode(inputs["pixels"][None])[0], vision.classify(inputs["pixels"][None])
                name = f"the {vision.backend.name} engine"
            return Run(name, hidden, ()) if logits is None else Run(name, logits, [hidden])
        model = TextEncoder(task, plan, weights, checkpoint, lambda: Codec(checkpoint), 0, backend, threads)
    with closing(model):
        rows = [Row(inputs["ids"], inputs[TYPES])]
        output: Floats = (
            model.pooled(rows) if any(node.op == "pool" for node in plan.graph) else model.by_token(rows)[0]
        )
        return Run(f"the {model.backend.name} engine", output, model.hidden(rows))
