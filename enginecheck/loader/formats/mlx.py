"""MLX's quantisation, and the experts as mlx-lm stacks them."""

import re
from collections.abc import Mapping

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats.layout import Layout, Layouts, Parts, Scheme
from enginecheck.loader.formats.quant_config import QuantConfig

NAME = "MLX"

FAMILIES = frozenset(
    """
    cohere cohere2 ernie4_5 gemma2 gemma3 gemma3_text glm4 glm4_moe granite helium llama ministral3 mistral
    mistral3 mixtral olmo2 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm
    """.split()  # noqa: SIM905
)
"""mlx-lm saves a model as it holds it, and in some families that changes values under the same names. In these it
does not, as fixtures/formats/sweep.py shows."""

_MODES = {"mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}  # group_size and bits
_EXPERT = re.compile(r"\.experts\.\d+\.")
_BANK = re.compile(r"(.*)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.weight")
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_NAMED = {number: name for name, number in _NUMBERED.items()}
_MOST_EXPERTS = 4096
_MOST_TENSORS = 2_000_000


def mlx(block: QuantConfig) -> Scheme:
    """One setting for every matrix and embedding, and others under the names that MLX gives the modules."""
    usual = _layouts(block)
    own = {}
    for name, value in block.values.items():
        if isinstance(value, Mapping):
            own[name] = _layouts(inner := block.inner(name))
            inner.close()
        elif isinstance(value, bool) and ("." in name or name == "lm_head"):
            own[name] = usual if block.get(name) else ()
    block.close()

    def layouts(module: str) -> Layouts:
        start, dot, matrix = _EXPERT.sub(".switch_mlp.", module).rpartition(".")
        return own.get(module, own.get(start + dot + _NAMED.get(matrix, matrix), usual))

    return Scheme(NAME, block.key, layouts, embeddings=True)


def _layouts(block: QuantConfig) -> Layouts:
    mode = block.word("mode", "affine")
    group, bits = _MODES.get(mode, (64, 4))
    group, bits = block.group("group_size", group), block.typed("bits", bits)
    affine = mode == "affine"
    if not (group in (32, 64, 128) and bits in (2, 3, 4, 5, 6, 8) if affine else _MODES.get(mode) == (group, bits)):
        block.cannot_decode(f"MLX {mode} of {bits} bits in groups of {group}")
    # An affine group has a scale and a bias of 16 bits each.
    return (Layout(NAME, (1, group), bits, "scales", floats=not affine, scale_bytes=4 if affine else 1),)


def split_experts(checkpoint: Checkpoint) -> None:
    """Name each matrix of the folded banks as the model's publisher did."""
    tensors = checkpoint.tensors
    for name, info in list(tensors.items()):
        if not (isinstance(info.parts, Parts) and len(info.shape) == 3 and (bank := _BANK.fullmatch(name))):
            continue
        count = info.shape[0]
        matrix = _NUMBERED[bank[2]] if bank[1].endswith("block_sparse_moe") else bank[2]
        names = [f"{bank[1]}.experts.{expert}.{matrix}.weight" for expert in range(min(count, _MOST_EXPERTS))]
        if len(names) < count or len(tensors) > _MOST_TENSORS or not tensors.keys().isdisjoint(names):
            continue  # it stays, and is refused as unread
        del tensors[name]
        for expert, own in enumerate(names):
            parts = Parts(info.parts, info.parts.layout, expert)
            tensors[own] = info._replace(name=own, shape=info.shape[1:], nbytes=info.nbytes // count, parts=parts)
