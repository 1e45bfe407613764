"""The memory that the builtin engine takes for a model, worked out from its headers."""

from collections import Counter
from collections.abc import Mapping

from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.loader.formats.types import FLOATS, GGML_BY_NAME
from enginecheck.lowering import Plan
from enginecheck.lowering.admission import roles
from enginecheck.program import TracedTensor
from enginecheck.program.shapes import volume
from enginecheck.program.task import GENERATE, Task
from enginecheck.refusals import Limit, Memory

_LIVE = 3  # buffers of one width that a step holds at once
# As measured by `python -m benchmarks.engine FOLDER memory`.
_RUNTIME = 30 << 20  # NumPy and the engine's own code
_TOKENIZER = 4 << 20  # its libraries
_TOKEN_BYTES = 550  # one entry of a parsed vocabulary


def for_checkpoint(
    checkpoint: Checkpoint,
    plan: Plan,
    tensors: Mapping[str, TensorInfo],
    tokenizer: bool,
    limit: int | None,
    task: Task = GENERATE,
) -> Memory | None:
    """As `estimate`. A config alone is sized by its scheme, and gives None if that is one whose size is not known."""
    config = checkpoint.config or {}
    places = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    dtype = next((each[key] for each in places for key in ("dtype", "torch_dtype") if each.get(key)), None)
    float_bytes = 4 if dtype == "float32" else 2
    if not checkpoint.tensors and checkpoint.container == "safetensors":
        from enginecheck.loader.formats.sizes import declared_sizes

        uses = [(role, name) for role, names, _ in roles(plan.graph) if role != "vector" for name in names]
        matrices = {name: tuple(map(int, plan.graph.weights[name])) for _, name in uses}
        sized = declared_sizes(checkpoint, matrices, [name for role, name in uses if role == "embedding"], float_bytes)
        if sized is None:
            return None
        tensors = sized
    return estimate(plan, tensors, float_bytes, tokenizer, limit, task)


def estimate(
    plan: Plan,
    tensors: Mapping[str, TensorInfo],
    float_bytes: int,
    tokenizer: bool,
    limit: int | None,
    task: Task = GENERATE,
) -> Memory:
    """What one session takes once it has filled the plan's context. A value that is not stored takes `float_bytes`."""
    from enginecheck.examine import footprint
    from enginecheck.lowering.caches import caches, state_size

    graph, context = plan.graph, plan.context or 0
    weights = sum(
        [
            tensors[name].nbytes if name in tensors else float_bytes * volume(shape)[0]
            for name, shape in graph.weights.items()
        ]
    )
    # The logits are as wide as the vocabulary, and are made for the last token alone.
    end = plan.steps[-1].input.depth if plan.steps else 0
    nodes = [node for node in graph if 0 < node.depth <= end and node.op != "reshape"]
    widths = Counter([width for node in nodes for width in _widths(node)])
    live = [width for width, count in widths.items() for _ in range(min(count, _LIVE))]
    matrices = {info.format for role, names, _ in roles(graph) if role == "matrix" and (info := tensors.get(names[0]))}
    half = any(format in GGML_BY_NAME for format in matrices.difference(FLOATS))
    row = footprint.row_bytes(live, half)
    step = footprint.native_step_tokens(graph) if task == GENERATE else context  # an encoder takes one step
    shapes = caches(nodes, lambda name: name not in tensors or tensors[name].format in FLOATS)
    position, states = footprint.position_bytes(shapes, half), 4 * sum(map(state_size, nodes))
    # A long step keeps a copy of the states, in case it is interrupted.
    fixed = _RUNTIME + states + (_TOKENIZER + _TOKEN_BYTES * graph.output.size() if tokenizer else 0)
    longest = None if limit is None else _longest(limit - weights - fixed - states, position, row, step, context)
    return Memory(weights, position * context + states, fixed + row * min(context, step), context, limit, longest)


def _longest(room: int, position: int, row: int, step: int, context: int) -> int:
    """The context that fits, if each token takes `position` bytes and each of the first `step` takes a `row` too."""
    if room < step * (position + row):
        return max(room, 0) // max(position + row, 1)
    return (room - step * row) // position if position else context


def _width(node: TracedTensor) -> int:
    return volume(node.shape)[0]


def _widths(node: TracedTensor) -> list[int]:
    if node.op == "experts":
        picks, up = node.inputs[1].attrs["routing"].top, node.inputs[3]
        return [*[picks * up.size(1)] * _LIVE, picks * up.size(2), up.size(2)]
    if node.op == "latent_attend":
        return [*[node.size(-2) * node.inputs[2].size()] * _LIVE, _width(node)]
    return [_width(node)]


def refusal(memory: Memory) -> Limit | None:
    """The refusal of a model that needs more than its limit."""
    if memory.limit is None or memory.total <= memory.limit:
        return None
    fits = memory.longest_context
    detail = f"the longest context that fits is {fits:,}" if fits else "no context fits"
    shorter = f"Check and serve with `--context {fits}`. " if fits else ""
    advice = f"{shorter}A smaller quantisation or a smaller model takes less memory."
    return Limit("memory", memory.limit, memory.total, code="limit.memory", detail=detail, advice=advice)
