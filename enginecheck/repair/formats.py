"""Changes of format: widening, which loses nothing, and quantising, which does."""

import re
from collections import Counter
from collections.abc import Collection
from functools import partial

import numpy as np

from enginecheck.loader.formats.schemes import CONFIG_KEYS
from enginecheck.loader.formats.types import DECODABLE
from enginecheck.lowering import Target
from enginecheck.lowering.admission import readable_formats, roles
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import counted
from enginecheck.repair.distill import quantize
from enginecheck.writer import tensors
from enginecheck.writer.drafts import REMOVE, Draft
from enginecheck.writer.records import FixError
from enginecheck.writer.tensors import Bytes, Floats, Rows, Tensor

_IN_Q8_0 = ("Q4_0", "Q5_0", "IQ4_NL")  # small whole numbers times one F16 scale, in blocks of 32
_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "BF16": 32}
_KEPT_WHOLE = re.compile(r"ffn_gate_inp|position_embd|per_layer_model_proj")  # as by llama.cpp


def readable(draft: Draft, target: Target) -> dict[str, frozenset[str]]:
    """The formats that the target reads each of the program's tensors in."""
    found: dict[str, frozenset[str]] = {}
    plan = draft.examined.plan
    for role, names, flipped in roles(plan.graph) if plan else ():
        allowed = readable_formats(target, role, flipped)
        for name in names:
            found[name] = found.get(name, allowed) & allowed
    return found


def wider(tensor: Tensor, allowed: Collection[str]) -> str | None:
    """The smallest allowed format that holds a tensor's values, whatever they are."""
    return "Q8_0" if tensor.format in _IN_Q8_0 and "Q8_0" in allowed else "F32" if "F32" in allowed else None


def widened(draft: Draft, target: Target, schemes: Collection[str], asked: Collection[str] = ()) -> Draft:
    """With the tensors that the target does not read in a format that holds the same values, but for those `asked` for.

    `schemes` names the source's tensors in a safetensors scheme. Its config covers them all, so they stay or go as one.
    """
    changes: dict[str, Tensor] = {}
    for name, allowed in readable(draft, target).items():
        tensor = draft.tensors.get(name)
        if tensor and tensor.format not in allowed and tensor.format in DECODABLE and name not in asked:
            if wider(tensor, allowed) == "Q8_0":
                changes[name] = tensors.encoded(tensor.shape, "Q8_0", partial(_as_q8_0, tensor))
            elif wider(tensor, allowed):
                changes[name] = tensors.computed(tensor.shape, "F32", tensor.values)
    left = {name: each for name, each in draft.tensors.items() if not each.raw and name not in changes}
    declared = any(place.get(key) for place in (draft.config, draft.settings) for key in CONFIG_KEYS)
    if schemes and not (declared and left.keys() == set(schemes)):
        changes |= {name: tensors.computed(each.shape, "F32", each.values) for name, each in left.items()}
        draft = draft.with_keys(dict.fromkeys(CONFIG_KEYS, REMOVE)).edited(dict.fromkeys(CONFIG_KEYS, REMOVE))
    found = draft.with_tensors(changes) if changes else draft
    groups: dict[tuple[str, str], list[str]] = {}
    for name, tensor in changes.items():
        groups.setdefault((draft.tensors[name].format, tensor.format), []).append(name)
    for (old, new), names in groups.items():
        more = in_bytes(abs(sum(changes[name].nbytes - draft.tensors[name].nbytes for name in names)))
        cost = f"{more} {'less' if old == 'F64' else 'more'}"
        found = found.noting("fix.widen", f"store {counted(len(names))} of {old} as {new}, which takes {cost}")
    return labelled(found) if changes and not asked else found


def _as_q8_0(tensor: Tensor, rows: Rows) -> Bytes:
    values = tensor.values(rows).reshape(-1, 32)
    scales = tensor.raw(rows).reshape(len(values), -1)[:, :2] if tensor.raw else np.empty(0, np.uint8)
    steps = _over(values, np.ascontiguousarray(scales).view("<f2").astype(np.float32))
    return np.hstack((scales, np.rint(steps).astype(np.int8).view(np.uint8))).reshape(len(rows), -1)


def labelled(draft: Draft, format: str | None = None) -> Draft:
    """With GGUF's summary of the formats brought up to date."""
    sizes: Counter[str] = Counter()
    for tensor in draft.tensors.values():
        sizes[tensor.format] += int(np.prod(tensor.shape))
    format = format or sizes.most_common(1)[0][0]
    if not draft.gguf or format not in _FILE_TYPES:
        return draft
    return draft.with_keys({"general.file_type": _FILE_TYPES[format], "general.quantization_version": 2})


def quantized_formats(draft: Draft, format: str, target: Target) -> dict[str, str]:
    """The format of each matrix that changes, as llama.cpp would choose it: the head gets more bits."""
    head = "output.weight" if "output.weight" in draft.tensors else "token_embd.weight"
    allowed, plan = readable(draft, target), draft.examined.plan
    uses = roles(plan.graph) if plan else ()
    barred = {name for role, names, flipped in uses if flipped or role == "vector" for name in names}
    found = {}
    for name, tensor in draft.tensors.items():
        if name in allowed and name not in barred and not tensor.columns % 32 and not _KEPT_WHOLE.search(name):
            wider = ("Q6_K", "Q8_0")[tensor.columns % 256 > 0 :] if name == head and format != "Q8_0" else ()
            found[name] = next((each for each in wider if each in allowed[name]), format)
    return {name: each for name, each in found.items() if each != draft.tensors[name].format}


def quantized(draft: Draft, format: str, formats: dict[str, str]) -> Draft:
    """With those matrices rounded as they are written."""
    if not formats:
        return draft
    changes = {
        name: tensors.encoded(draft.tensors[name].shape, each, partial(_rounded, name, draft.tensors[name], each))
        for name, each in formats.items()
    }
    shares = " and ".join(f"{counted(count)} to {each}" for each, count in Counter(formats.values()).most_common())
    return labelled(draft.with_tensors(changes), format).noting("fix.quantize", f"round {shares}", exact=False)


def _rounded(name: str, tensor: Tensor, format: str, rows: Rows) -> Bytes:
    values = tensor.values(rows)
    if not np.isfinite(values).all():
        raise FixError(f"{name} holds NaN or Inf, and cannot be quantised")
    return q6_k(values) if format == "Q6_K" else quantize(values, format)


def _over(values: Floats, divisors: Floats) -> Floats:
    found: Floats = np.divide(values, divisors, out=np.zeros_like(values), where=divisors != 0)
    return found


def _extreme(values: Floats) -> Floats:
    return np.take_along_axis(values, np.abs(values).argmax(-1, keepdims=True), -1)


def q6_k(values: Floats) -> Bytes:
    """Rows in Q6_K, which the gguf package only reads: 6 bits a value, 8 for the scale of each 16, and F16 for 256."""
    groups = values.reshape(-1, 16, 16)
    wanted = (_extreme(groups) / -32).astype(np.float32)[..., 0]
    unit = (_extreme(wanted) / -128).astype("<f2")
    scales = np.rint(_over(wanted, unit.astype(np.float32))).clip(-128, 127)
    steps = np.rint(_over(groups, (scales * unit).astype(np.float32)[..., None])).clip(-32, 31) + 32
    q = steps.astype(np.uint8).reshape(-1, 2, 4, 32)
    low = q[:, :, :2] & 15 | (q[:, :, 2:] & 15) << 4
    high = np.bitwise_or.reduce(q >> 4 << np.arange(0, 8, 2, dtype=np.uint8)[:, None], axis=2)
    parts = (low, high, scales.astype(np.int8).view(np.uint8), unit.view(np.uint8))
    return np.hstack([part.reshape(len(groups), -1) for part in parts]).reshape(len(values), -1)
