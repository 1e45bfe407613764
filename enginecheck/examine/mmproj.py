"""Holds a GGUF's `mmproj` against its model, by the rules of llama.cpp's mtmd. The engine does not compute one."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

from enginecheck.examine.options import Options
from enginecheck.examine.towers import VISION, DeclaredTower, ExaminedTower, lists_towers
from enginecheck.loader import Checkpoint, open_checkpoint
from enginecheck.loader.projectors import projectors_of
from enginecheck.loader.sources.folders import Folder, Place
from enginecheck.loader.sources.locating import Located
from enginecheck.lowering import Target
from enginecheck.refusals import CheckpointError, Findings, Program, Refusal
from enginecheck.refusals.words import and_more, shown

UNKNOWN = "mmproj.unknown"


class _Kind(NamedTuple):
    output: str  # the last projection
    needs: tuple[str, ...]
    architectures: tuple[str, ...] = ()  # how the names of those that it serves start; any, if it is empty
    axis: int = 0  # of the output's width


_POSITIONS, _LAST_NORM = "v.position_embd.weight", "v.post_ln.weight"
_MLP = ("mm.0.weight", "mm.0.bias", "mm.2.bias")
_QWEN = (*_MLP, _LAST_NORM, "v.patch_embd.weight.1")
_KINDS = {
    "gemma3": _Kind("mm.input_projection.weight", ("mm.soft_emb_norm.weight", _POSITIONS, _LAST_NORM), ("gemma3",), -1),
    "gemma4v": _Kind("mm.input_projection.weight", (_POSITIONS,), ("gemma4",)),
    "idefics3": _Kind("mm.model.fc.weight", (_POSITIONS, _LAST_NORM)),
    "llama4": _Kind(
        "mm.model.fc.weight",
        ("mm.model.mlp.1.weight", "mm.model.mlp.2.weight", "v.class_embd", _POSITIONS, _LAST_NORM),
        ("llama4",),
    ),
    "mlp": _Kind("mm.2.weight", (*_MLP, _POSITIONS)),
    "pixtral": _Kind("mm.2.weight", ("mm.1.weight", "v.token_embd.img_break", "v.pre_ln.weight"), ("llama", "mistral")),
    "qwen2vl_merger": _Kind("mm.2.weight", _QWEN, ("qwen",)),
    "qwen2.5vl_merger": _Kind("mm.2.weight", _QWEN, ("qwen",)),
    "qwen3vl_merger": _Kind("mm.2.weight", (*_QWEN, _POSITIONS), ("qwen3",)),
}
_IN_EVERY_BLOCK = ("attn_out.weight", "ffn_up.weight", "ffn_down.weight", "ln1.weight")
_APART = ("attn_q.weight", "attn_k.weight", "attn_v.weight")
_STREAM_AXIS = {"ln1": 0, "ln2": 0, "attn_out": 0, "attn_q": -1, "attn_k": -1, "attn_v": -1, "attn_qkv": -1}
_MOST_BLOCKS = 2048


def mmproj_refusals(model: Checkpoint, projector: Checkpoint, name: str) -> list[Refusal]:
    """What keeps the file `name` from being this model's whole tower. A kind that is not known is one such refusal."""
    keys = projector.config or {}
    if model.container != "gguf" or projector.container != "gguf" or keys.get("general.architecture") != "clip":
        why = f"{name} is no mmproj" if model.container == "gguf" else "an mmproj goes only with a GGUF model"
        return [Program(why, code="mmproj.mismatch", key=name)]
    stated = keys.get("clip.projector_type") or keys.get("clip.vision.projector_type")
    stated = stated or ("mlp" if keys.get("clip.has_llava_projector") else None)
    kind = _KINDS.get(stated) if isinstance(stated, str) and "mm.3.weight" not in projector.tensors else None
    if not kind:
        return [Program(f"{name} has the projector type {stated!r:.60}, which is not known", code=UNKNOWN, key=name)]
    sizes = [keys.get(f"clip.vision.{key}") for key in ("embedding_length", "block_count")]
    width, depth = (each if type(each) is int else 0 for each in sizes)
    if width < 1 or not 0 < depth <= _MOST_BLOCKS:
        return [Program(f"{name} does not state its width and its number of blocks", code="mmproj.damaged", key=name)]
    faults = list(_faults(projector, kind, width, depth))
    refusals: list[Refusal] = []
    if faults:
        why = and_more(f"{name} {faults[0]}", len(faults) - 1, "faults")
        refusals.append(Program(why, code="mmproj.damaged", key=name))
    if mismatch := _mismatch(model, projector, kind, str(stated)):
        refusals.append(Program(f"{name} is of another model: {mismatch}", code="mmproj.mismatch", key=name))
    return refusals


def _mismatch(model: Checkpoint, projector: Checkpoint, kind: _Kind, stated: str) -> str:
    keys = model.config or {}
    architecture, output = str(keys.get("general.architecture")), projector.tensors.get(kind.output)
    width, stacked = keys.get(f"{architecture}.embedding_length"), keys.get(f"{architecture}.n_deepstack_layers", 0)
    if output and len(output.shape) == 2 and output.shape[kind.axis] != width:
        return f"its rows have {output.shape[kind.axis]:,} values, and {architecture}.embedding_length is {width}"
    if kind.architectures and not architecture.startswith(kind.architectures):
        return f"its projector type is {stated}, and the model's architecture {architecture[:60]}"
    layers = sum(bool(re.fullmatch(r"v\.deepstack\.\d+\.fc1\.weight", name)) for name in projector.tensors)
    return f"it has {layers} DeepStack layers, and the model takes {stacked}" if layers != stacked else ""


def _faults(projector: Checkpoint, kind: _Kind, width: int, depth: int) -> Iterator[str]:
    """A tower's blocks are all alike, so that what any has, each must have."""
    tensors, shapes = projector.tensors, dict[str, tuple[int, ...]]()
    for name, info in tensors.items():
        if found := re.fullmatch(r"v\.blk\.\d+\.(.*)", name):
            shapes.setdefault(found[1], info.shape)
    roles = dict.fromkeys((*_IN_EVERY_BLOCK, *(() if "attn_qkv.weight" in shapes else _APART), *shapes))
    blocks = {f"v.blk.{layer}.{role}": role for layer in range(depth) for role in roles}
    for name in ("v.patch_embd.weight", kind.output, *kind.needs, *blocks):
        if name not in tensors:
            yield f"lacks {name}"
            continue
        shape, role = tensors[name].shape, blocks.get(name, "")
        wanted = list(shapes.get(role, shape)) or [width]
        module, _, leaf = role.partition(".")
        axis = {"v.patch_embd.weight": 0, _POSITIONS: -1, _LAST_NORM: 0}.get(name)
        if (axis := _STREAM_AXIS.get(module) if leaf == "weight" else axis) is not None:
            wanted[axis] = width
        if role == "ffn_down.weight":
            wanted = list(shapes.get("ffn_up.weight", shape[::-1]))[::-1]
        if shape != tuple(wanted):
            yield f"has {name} as {list(shape)}, where {wanted} is needed"


def gguf_towers(checkpoint: Checkpoint, options: Options) -> list[DeclaredTower]:
    """The mmproj that was named or lies beside the model, or else the towers that Ollama packs into its file."""
    if options.mmproj is not None:
        named = open_checkpoint(options.mmproj, progress=options.progress)
        return [
            DeclaredTower(VISION, (), options, partial(_held, checkpoint, [named], Findings(), True), lambda _: True)
        ]
    if files := projectors_of(checkpoint):
        return [DeclaredTower(VISION, (), options, partial(_beside, checkpoint, files), _loads_mmproj)]
    stored, packed = (
        (checkpoint.stored or checkpoint).tensors,
        partial(ExaminedTower, unchecked="it is not computed from GGUF"),
    )
    starts = {name[:2] for name in stored.keys() - checkpoint.tensors.keys()}
    return [
        DeclaredTower(name, (), options, packed)
        for start, name in (("v.", VISION), ("a.", "audio tower"))
        if start in starts
    ]


def _loads_mmproj(target: Target) -> bool:
    return lists_towers(target) or target.runtime == "llama.cpp"


def _beside(model: Checkpoint, files: list[str]) -> ExaminedTower:
    folder, opened, findings = cast(Folder, model.folder), [], Findings()
    for file in files:
        try:
            opened.append(open_checkpoint(Located(folder.where(file), Place(folder, file))))
        except CheckpointError as error:
            findings.refuse(Program(str(error), code="mmproj.damaged", key=file))
    return _held(model, opened, findings, False)


def _held(model: Checkpoint, projectors: list[Checkpoint], findings: Findings, named: bool) -> ExaminedTower:
    """One of an unknown kind refuses only if it was `named`, since then its check was asked for."""
    found, remarks = ExaminedTower(findings), []
    for projector in projectors:
        name = "its mmproj" if model.modelfile and not named else shown(projector.files[0])
        refusals = mmproj_refusals(model, projector, name)
        if not refusals:
            found.projectors.append(projector)
            remarks.append(f"{name} fits the model, and is not computed")
        elif refusals[0].code == UNKNOWN and not named:
            remarks.append(refusals[0].message)
        else:
            findings.refusals += refusals
    found.unchecked = "" if findings.refusals else "; ".join(remarks)
    return found
