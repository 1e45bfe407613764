"""What llama.cpp requires of weights that are stored under a Hadamard rotation."""

import re
from typing import Any

from enginecheck.loader import Checkpoint

ROTATION = "prism.hadamard."
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
_ROTATABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))"
    r"\.weight"
)
_TYPES = {
    **dict.fromkeys(("version", "block_size"), "u32"),
    **dict.fromkeys(("tied_output", "gdn_v_grouped"), "bool"),
    **dict.fromkeys(("transform", "axis", "sign_mode"), "str"),
    **dict.fromkeys(("weight_names", "inverse_weight_names"), "array[str]"),
    **dict.fromkeys(("sign_widths", "sign_values"), "array[i32]"),
}
_TABLE = "token_embd.weight"


def rotation_fault(checkpoint: Checkpoint, architecture: str) -> tuple[str, str] | None:
    """The first key that llama.cpp rejects, and why."""
    metadata, tensors = checkpoint.config or {}, checkpoint.tensors
    for name, kind in _TYPES.items():
        if (stored := checkpoint.types.get(ROTATION + name, kind)) != kind:
            return ROTATION + name, f"{ROTATION}{name} is stored as {stored}, and must be {kind}"
    given: dict[str, Any] = {name: metadata.get(ROTATION + name) for name in _TYPES}
    tied, block = bool(given["tied_output"]), given["block_size"] or 0
    if given["version"] is None and not tied:
        return None  # the other keys are then not read
    names, tables, widths, signs = (
        list(given[name] or ()) for name in ("weight_names", "inverse_weight_names", "sign_widths", "sign_values")
    )
    inputs = {tensors[name].shape[-1] if name in tensors else 0 for name in (*names, *tables)}
    explicit, power_of_2 = given["sign_mode"] == "explicit", bool(block) and not block & (block - 1)
    rules = {
        "version": (given["version"] == 1 + tied, "1, or 2 with tied_output"),
        "transform": (given["transform"] == "normalized-sylvester-walsh-hadamard", "the normalised Sylvester one"),
        "axis": (given["axis"] == "input-last-dimension", "input-last-dimension"),
        "sign_mode": (explicit or given["sign_mode"] == "identity", "identity or explicit"),
        "weight_names": (
            0 < len(names) == len(set(names)) and all(map(_ROTATABLE.fullmatch, names)) and 0 not in inputs,
            "distinct stored matrices of the kinds that it can rotate",
        ),
        "inverse_weight_names": (tables in ([], [_TABLE]), f"at most {_TABLE}"),
        "tied_output": (
            tied == (bool(tables) and "output.weight" not in tensors),
            "true if and only if the head is tied to a rotated embedding",
        ),
        "block_size": (power_of_2 and not any(size % block for size in inputs), "a power of 2 that divides each input"),
        "sign_widths": (
            not explicit
            or (
                power_of_2
                and inputs <= set(widths)
                and all(w > 0 and w % block == 0 and widths.count(w) == 1 for w in widths)
            ),
            "distinct multiples of the block, with each input's width among them",
        ),
        "sign_values": (not explicit or (len(signs) == sum(widths) and set(signs) <= {1, -1}), "±1 for each width"),
    }
    if architecture not in _ARCHITECTURES:
        return f"{ROTATION}version", f"llama.cpp has no Hadamard rotation for the architecture {architecture}"
    faults = (
        (ROTATION + name, f"{ROTATION}{name} must be {what}") for name, (holds, what) in rules.items() if not holds
    )
    return next(faults, None)
