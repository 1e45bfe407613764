"""The descent along the residual stream, from a program's output to its input.

Like a parser, it recovers from what it cannot match: it records a refusal and goes on at the next residual add.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from enginecheck.lowering.units.attention import Borrowed, LatentAttention, SelfAttention, SharedPicks
from enginecheck.lowering.units.base import Mismatch, TowerUnit, operands, peel, peel_attr
from enginecheck.lowering.units.compressed import CompressedAttention
from enginecheck.lowering.units.encoder import Dense, NeighbourConv, UnitLength, is_convolved, match_encoder_unit
from enginecheck.lowering.units.encoder_decoder import FrameConv, match_attention
from enginecheck.lowering.units.ffn import Experts, FeedForward, PerLayerInput
from enginecheck.lowering.units.hyper import Collapse, GatedBlock, GatedMean, HyperBlock, Spread, entrance
from enginecheck.lowering.units.kimi_delta import match_delta_rule
from enginecheck.lowering.units.parts import NORMS, Normalization, is_biased_rms
from enginecheck.lowering.units.recurrent import ShortConv
from enginecheck.lowering.units.scans import match_scan
from enginecheck.lowering.units.stream import (
    Block,
    Branch,
    Core,
    Embedding,
    Head,
    Mixer,
    StreamNorm,
    StreamScale,
    is_learned_positions,
    is_token_types,
)
from enginecheck.lowering.units.vision import PatchEmbedding, Pool, ViTBlock
from enginecheck.program import ACTIVATIONS, Graph, ShapeError
from enginecheck.program import TracedTensor as Node
from enginecheck.program.graph import walk
from enginecheck.refusals import Refusal
from enginecheck.refusals.features import in_layer

EncoderUnit = Dense | UnitLength | NeighbourConv | FrameConv
StreamUnit = (
    Embedding
    | Block
    | StreamNorm
    | StreamScale
    | Head
    | PatchEmbedding
    | ViTBlock
    | Pool
    | EncoderUnit
    | Spread
    | Collapse
    | GatedMean
)
AnyUnit = StreamUnit | TowerUnit
_Match = Callable[[Node], tuple[Core, Node]]

# A block's main op decides its unit, and the code of a mismatch inside it. The first op that a block holds wins.
_MAIN_OPS: dict[str, tuple[_Match, str]] = {
    "attend": (match_attention, "attention.unknown"),
    "sparse_attend": (SelfAttention.match, "attention.unknown"),
    "latent_attend": (LatentAttention.match, "mixer.unknown"),
    "compressed_attend": (CompressedAttention.match, "mixer.unknown"),
    "delta_rule": (match_delta_rule, "mixer.unknown"),
    "scan": (match_scan, "mixer.unknown"),
    "causal_conv": (ShortConv.match, "mixer.unknown"),
    "experts": (Experts.match, "ffn.unknown"),
    "add": (PerLayerInput.match, "ffn.unknown"),
    "linear": (FeedForward.match, "ffn.unknown"),
}
_MOST_BRANCHES = 4


@dataclass(frozen=True)
class Step:
    """A unit on the stream, and the nodes that it takes and gives. `layer` is None before and after the layers."""

    layer: int | None
    unit: AnyUnit
    input: Node
    output: Node
    whole: bool = False  # the engine is given the whole input at once, so that a token may see later ones


class _Gap(NamedTuple):
    mismatch: Mismatch
    output: Node


def descend(graph: Graph, reshaped: bool = False, whole: bool = False) -> tuple[list[Step], list[Refusal]]:
    """The units of a canonical graph, first to last, and a refusal for each stretch that is none.

    If it may be `reshaped`, the rows of its input and output can be grouped in another way than the stream's.
    An encoder takes its `whole` input at once, and has units of its own.
    """
    found: list[tuple[StreamUnit, Node, Node] | _Gap] = []
    node = output = _ungrouped(graph.output) if reshaped else graph.output
    final = True
    # A language model of the same blocks is no vision model: without its causal mask it cannot be decoded.
    vision = not whole and not any(each.op == "embed" for each in graph)
    while (_ungrouped(node) if reshaped else node).op != "input":
        try:
            special = (vision and _vit_block(node)) or (whole and _encoder_unit(node, node is output))
            unit, source = special or _match(node, final, node is output)
            _verify(unit, source, node)
            found.append((unit, source, node))
            final = final and not isinstance(unit, Block | ViTBlock)
        except Mismatch as mismatch:
            found.append(_Gap(mismatch, node))
            if node.constant:
                break
            source = _stream_into(node)
        node = source
    steps, refusals = _number(found[::-1], graph)
    return [replace(step, whole=True) for step in steps] if whole else steps, refusals + _foreign_inputs(steps)


def _ungrouped(node: Node) -> Node:
    """What is behind a reshape that keeps the rows as they are."""
    source, reshape = peel(node, "reshape")
    return source if reshape and source.shape[-1:] == node.shape[-1:] else node


def _stream_into(node: Node) -> Node:
    """Of an add, the operand that the other one was computed from."""
    varying: list[Node] = [each for each in node.inputs if each and not each.constant]
    return (min if node.op == "add" else max)(varying, key=lambda each: each.depth)


def _beside(add: Node, stream: Node) -> Node:
    other: Node = add.inputs[add.inputs[0] is stream]
    return other


def _vit_block(node: Node) -> tuple[ViTBlock, Node] | None:
    """None unless it is a whole ViT block. The general blocks then match it, or say what is wrong with it."""
    try:
        unit, source = ViTBlock.match(node)
        return (unit, source) if unit.expand(source) is node else None
    except (Mismatch, ShapeError):
        return None


def _encoder_unit(node: Node, last: bool) -> tuple[StreamUnit, Node] | None:
    if is_convolved(node) or (node.op == "add" and is_convolved(node.inputs[0]) and node.inputs[1].constant):
        return FrameConv.match(node)
    return Head.match(node) if last and node.op == "linear" else match_encoder_unit(node)


def _match(node: Node, final: bool, last: bool) -> tuple[StreamUnit, Node]:
    if node.constant:
        raise Mismatch(node, "program.unlowered")
    if node.op in ("patch_embed", "pool"):
        return PatchEmbedding.match(node) if node.op == "patch_embed" else (Pool(node.attrs["parts"]), node.inputs[0])
    if node.op in ("spread", "collapse"):
        return Collapse.match(node) if node.op == "collapse" else (Spread(node.size(-2)), node.inputs[0])
    if node.op == "gated_mean":
        return GatedMean.match(node)
    if node.op in ("mix_streams", "add_to_streams"):
        block = _block(node.inputs[1], entrance(node), residual=True)
        return HyperBlock.around(block, node) if node.op == "mix_streams" else GatedBlock.around(block, node)
    added = node.op == "add" and any(is_learned_positions(each) or is_token_types(each) for each in node.inputs)
    if added or peel(node, "scale")[0].op == "embed":
        return Embedding.match(node)
    if node.op == "add" and not any(each.constant for each in node.inputs):
        stream = _stream_into(node)
        return _block(_beside(node, stream), stream, residual=True), stream
    if node.op in NORMS or is_biased_rms(node):
        norm, source = Normalization.peel(node)
        if norm:
            return StreamNorm(norm, final), source
    if last and peel(peel(node, "softcap")[0], "scale")[0].op == "linear":
        head, source = Head.match(node)
        if source.op in (*NORMS, "add", "scale", "embed", "pool", "input", "gated_mean"):
            return head, source
    if final and node.op in ACTIVATIONS and peel(node.inputs[0], "linear")[0].op in NORMS:  # a head's first layer
        return Dense.match(node)
    if node.op == "scale":
        return StreamScale(node.attrs["factor"]), node.inputs[0]
    if node.op == "mul" and any(each.constant and each.shape == (1,) for each in node.inputs):
        factor, source = operands(node, "mul", lambda each: each.constant)
        return StreamScale(factor), source
    if node.op in ("linear", "experts"):
        stream = _stream_into(node)
        while stream.op not in ("input", "add", "embed"):
            stream = _stream_into(stream)
        return _block(node, stream, residual=False), stream
    raise Mismatch(node, "program.unlowered")


def _block(node: Node, stream: Node, residual: bool) -> Block:
    inner, scale = peel_attr(node, "scale", "factor")
    norm, inner = Normalization.peel(inner)
    if inner.op != "add":
        return Block((_branch(node, stream),), residual=residual)
    terms: list[Node] = []
    while inner.op == "add" and inner.depth > stream.depth and len(terms) < _MOST_BRANCHES:
        inner, term = sorted(inner.inputs, key=lambda each: each.op != "add")
        terms.append(term)
    return Block(tuple(_branch(term, stream) for term in (inner, *terms[::-1])), norm, scale, residual)


def _branch(top: Node, stream: Node) -> Branch:
    node, scale = peel_attr(top, "scale", "factor")
    after, node = Normalization.peel(node) if node is not stream else (None, node)
    match, code = _main_op(node, stream)
    try:
        if match is None:
            raise Mismatch(node)
        core, x = match(node)
        x, input_scale = peel_attr(x, "scale", "factor") if x is not stream else (x, None)
        before, x = Normalization.peel(x) if x is not stream else (None, x)
        if x is not stream:
            raise Mismatch(x)
    except Mismatch as mismatch:
        raise Mismatch(mismatch.node, "norm.unknown" if mismatch.node.op in NORMS else code) from None
    except ShapeError:
        raise Mismatch(node, code) from None
    return Branch(before, input_scale, core, after, scale)


def _main_op(node: Node, stream: Node) -> tuple[_Match | None, str]:
    """The entry for the ops between two nodes. An add from beside the stream counts too: it marks a per-layer input."""
    ops: set[str] = set()
    pending, seen = [node], {node, stream, None}
    for each in pending:
        if each is not stream and not each.constant:
            ops.add(each.op)
            if each.depth > stream.depth or each.op == "scale":
                pending += [inner for inner in each.inputs if inner not in seen]
                seen.update(each.inputs)
    return next((entry for op, entry in _MAIN_OPS.items() if op in ops), (None, "program.unlowered"))


def _verify(unit: StreamUnit, source: Node, traced: Node) -> None:
    """Nodes are interned, so that one comparison covers every op, input and attribute below."""
    try:
        expanded = unit.expand(source)
    except ShapeError:
        expanded = source
    if expanded is not traced:
        known = set(walk(expanded))
        first = next((each for each in walk(traced) if each not in known and not each.constant), traced)
        raise Mismatch(first, _main_op(_beside(traced, source), source)[1] if traced.op == "add" else "")


def _number(found: list[tuple[StreamUnit, Node, Node] | _Gap], graph: Graph) -> tuple[list[Step], list[Refusal]]:
    """Give each unit its layer: the traced one, or else a count in which each mixer, or FFN after an FFN, is new."""
    traced = graph.output.tracer.layers
    steps: list[Step] = []
    refusals: list[Refusal] = []
    count, after_mixer = -1, False
    for entry in found:
        output = entry.output if isinstance(entry, _Gap) else entry[2]
        if isinstance(entry, _Gap):
            in_block, mixes = output.op == "add", entry.mismatch.code in ("attention.unknown", "mixer.unknown")
        else:
            in_block = isinstance(entry[0], Block | ViTBlock)
            mixes = in_block and not traced and any(isinstance(part, Mixer | ViTBlock) for part in entry[0].parts())
        if in_block:
            count, after_mixer = count + (mixes or not after_mixer), mixes
        layer = traced.get(output) if traced else count if in_block else None
        if isinstance(entry, _Gap):
            what = f"the op {entry.mismatch.node.op} where no unit has it"
            refusals.append(in_layer(entry.mismatch.code or "program.unlowered", layer, what))
        else:
            steps.append(Step(layer, *entry))
    return steps, refusals


def _foreign_inputs(steps: list[Step]) -> list[Refusal]:
    """What a unit takes from beside the stream is not covered by its expansion, so an earlier unit must make it."""
    refusals = []
    made: set[Any] = set()
    for step in steps:
        if isinstance(step.unit, Embedding):
            made.add((step.input, step.output))
        if isinstance(step.unit, NeighbourConv) and all(step.unit.source is not each.output for each in steps):
            refusals.append(in_layer("mixer.unknown", step.layer, "a convolution of what is not on the stream"))
        if not isinstance(step.unit, Block):
            continue
        source = step.unit.source(step.input)
        for branch in step.unit.branches:
            core = branch.core
            if isinstance(core, PerLayerInput) and (core.ids, core.embedded) not in made:
                refusals.append(in_layer("ffn.unknown", step.layer, "a per-layer input that is not the embedding's"))
            elif isinstance(core, SelfAttention):
                x = branch.enter(source)
                pair = (core.k.expand(x), core.v.expand(x))
                if isinstance(core.k, Borrowed) and pair not in made:
                    refusals.append(in_layer("attention.unknown", step.layer, "keys and values that no layer caches"))
                made.add(pair)
            elif isinstance(core, LatentAttention) and core.indexer:
                picks = core.picks(branch.enter(source))
                if isinstance(core.indexer, SharedPicks) and picks not in made:
                    refusals.append(in_layer("mixer.unknown", step.layer, "keys that no layer's indexer picks"))
                made.add(picks)
    return refusals
