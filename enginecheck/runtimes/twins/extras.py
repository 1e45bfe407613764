"""Stored tensors that the program does not read. An engine may need them, or fail on them, so a twin has them too.

These are buffers, waived tensors, the scales of quantised activations, and the draft blocks of a GGUF. Towers, and
the draft layers of safetensors, are left out.
"""

import re
from collections.abc import Mapping
from math import prod

import numpy as np

from enginecheck.families.accounts.tensors import pattern
from enginecheck.loader import TensorInfo, open_checkpoint
from enginecheck.loader.formats.blocks import decode
from enginecheck.loader.formats.types import DECODABLE, FLOATS, GGML_BLOCKS
from enginecheck.refusals import UnreadTensor
from enginecheck.runtimes.twins.design import Design
from enginecheck.runtimes.twins.originals import Original, tile_of
from enginecheck.runtimes.twins.storage import Storage
from enginecheck.writer.tensors import Tensor, encoded, stored_size

_FREQUENCIES = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|.*\.inv_freq")
_PACKED_TOWER = ("v.", "a.", "mm.")
_LONGEST_AXIS = 256  # of a tensor whose shape has no counterpart in the twin, such as a stored causal mask
_LARGEST_ACTIVATION = 16


def extra_tensors(source: Original, design: Design) -> dict[str, TensorInfo]:
    """Their names, formats and shapes in the twin."""
    examined, read = source.examined, source.plan.graph.weights
    waived = {each.tensor for each in examined.findings.refusals if isinstance(each, UnreadTensor)}
    waived = {name for name in waived if examined.waivers.covers(UnreadTensor(name))}
    found = {
        name: info._replace(name=name)
        for name, info in source.tensors.items()
        if name not in read and name not in design.tensors and not name.startswith(_PACKED_TOWER)
        if name in waived or name in examined.traced.inert or (source.gguf and _is_draft(name, source))
    }
    modules = {name[:end] for name in design.tensors for end in range(len(name)) if name[end] == "."}
    found |= {name: info for name, info in _activation_scales(source).items() if name.rpartition(".")[0] in modules}
    cut = {name.rpartition(".")[0] for name in read if name not in design.tensors}  # experts that the twin lacks
    like = {pattern(name): info.shape for name, info in design.tensors.items()}
    axes = _axes(source, design)
    return {
        name: _resized(info, like, axes)
        for name, info in found.items()
        if name.rpartition(".")[0] not in cut and (info.format in DECODABLE or not info.parts)
        if not info.format.startswith("?")
    }


def _is_draft(name: str, source: Original) -> bool:
    drafts = any(key.endswith(".nextn_predict_layers") and value for key, value in source.config.items())
    block = re.match(r"blk\.(\d{1,6})\.", name)
    return drafts and block is not None and int(block[1]) >= (source.examined.traced.layers or 0)


def _activation_scales(source: Original) -> dict[str, TensorInfo]:
    """A check drops these from the tensors, so the headers are read again."""
    checkpoint = source.examined.checkpoint
    parts = {part.name for info in checkpoint.tensors.values() for part in (info.parts or {}).values()}
    if not parts or source.in_floats:
        return {}
    stored = open_checkpoint(checkpoint.source, config=checkpoint.config).tensors
    return {name: info for name, info in stored.items() if name not in parts and name not in checkpoint.tensors}


def _axes(source: Original, design: Design) -> dict[int, int]:
    """What the lengths of the source's axes have become."""
    real = source.plan.graph.weights
    axes = {
        int(before): after
        for name, info in design.tensors.items()
        for before, after in zip(real.get(name, ()), info.shape, strict=False)
    }
    hidden = next(node.inputs[1].size() for node in source.plan.graph if node.op == "embed")
    return axes | {hidden: design.hidden, 2 * hidden: 2 * design.hidden}  # a draft block joins two streams


def _resized(info: TensorInfo, like: Mapping[str, tuple[int, ...]], axes: Mapping[int, int]) -> TensorInfo:
    name = pattern(info.name)
    if name in like:
        return info._replace(shape=like[name])
    if name.endswith(".bias") and (weight := like.get(f"{name[:-5]}.weight")):
        return info._replace(shape=weight[:1])
    if _FREQUENCIES.fullmatch(name):
        return info
    shape = [axes.get(size, min(size, _LONGEST_AXIS)) for size in info.shape]
    if shape:
        shape[-1] += -shape[-1] % tile_of(info)[1]
    return info._replace(shape=tuple(shape))


def copy_frequencies(source: Original, infos: Mapping[str, TensorInfo], storage: Storage) -> None:
    """Rope's stored frequencies and factors are settings rather than weights, so a twin has the source's own."""
    checkpoint, stored = source.examined.checkpoint, source.examined.traced.tensors
    names = [name for name in infos if name in stored and _FREQUENCIES.fullmatch(name)]
    names = [name for name in names if stored[name].format in FLOATS and stored[name].shape == infos[name].shape]
    names = [name for name in names if stored[name].nbytes <= 1 << 16]

    def read(name: str) -> bytes:
        return checkpoint.folder.read_range(checkpoint.files[stored[name].file], *stored[name][4:6])

    for name, data in zip(names, checkpoint.folder.each(read, names), strict=True):
        storage.put(name, decode(stored[name].format, np.frombuffer(data, np.uint8)[None], prod(stored[name].shape)))


def fill_unread(infos: Mapping[str, TensorInfo], storage: Storage) -> None:
    """Give a value to each tensor that has none yet."""
    integers = any(info.format == "PACKED_INT" for info in infos.values())
    for name, info in infos.items():
        if name in storage:
            continue
        if info.parts or info.format in GGML_BLOCKS or (info.format in FLOATS and len(info.shape) in (2, 3)):
            storage.matrix(name, max(info.shape[-1], 1) ** -0.5)
        elif info.format not in FLOATS:
            storage.tensors[name] = _zeros(info)
        elif name.endswith(("bias", "zero_point")):
            storage.put(name, np.zeros(info.shape, np.float32))
        else:
            step = _LARGEST_ACTIVATION / (127 if integers else 448)
            value = step if name.endswith("scale") else _LARGEST_ACTIVATION if name.endswith("_ub") else 1
            storage.put(name, np.full(info.shape, value, np.float32))


def _zeros(info: TensorInfo) -> Tensor:
    size = stored_size(info.shape[-1:], info.format)
    return encoded(info.shape, info.format, lambda rows: np.zeros((len(rows), size), np.uint8))
