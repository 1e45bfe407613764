"""Sweep 3: a fixture with one tensor removed, added, reshaped or retyped must be refused, naming that tensor."""

import random
import re

import numpy as np

import enginecheck
from tests.support import REMOVE, GgufFile, copy_safetensors, fixture, name_pattern, read_tensors

# Parts that the text model does not run.
LEFT_OUT = re.compile(
    r"vision|visual|audio|embed_tokens_extend|patch_merge_mlp|projector|multi_modal|cross_attn|(^|\.)mtp\.|nextn"
)

# Without these a GGUF is another whole model: Gemma 4 says by their absence that its global layers use keys as values.
_OPTIONAL = {"gemma4_text": "blk.1.attn_v.weight"}


def unnamed(name, spelling, folder, every_pattern):
    """The faults that are admitted or blamed on another tensor, in words.

    Each kind of fault is tried on one tensor, or with `every_pattern` on one of each name but for layer numbers.
    """
    source = GgufFile(fixture(name, "gguf")) if spelling == "gguf" else None
    tensors = source.tensors if source else read_tensors(name)
    subjects = {name_pattern(key): key for key in tensors if not LEFT_OUT.search(key)}.values()
    faults, found = _faults(tensors, subjects, spelling), []
    faults["removed"].pop(_OPTIONAL.get(name), None)
    for fault, edits in faults.items():
        for tensor, value in edits.items() if every_pattern else [random.Random(name + fault).choice([*edits.items()])]:
            if source:
                copy = source.write(folder / "model.gguf", tensors={tensor: value})
            else:
                copy = copy_safetensors(name, folder, tensors={tensor: value})
            refusals = enginecheck.check(copy).refusals
            if not any(_names(refusal, tensor, value is REMOVE and bool(source)) for refusal in refusals):
                found.append(f"{tensor} {fault}: {refusals[0] if refusals else 'admitted'}")
    return found


def _faults(tensors, subjects, spelling):
    floats = {key: np.atleast_1d(tensors[key]) for key in subjects if tensors[key].dtype.kind == "f"}
    added = {re.sub(r"(\.weight|\.bias)?$", "_stray.weight", key, count=1): values for key, values in floats.items()}
    removable = list(floats)
    if spelling == "gguf":
        # To llama.cpp the head and many vectors are optional: without them it computes another model. sweep_gguf
        # tries those, and optional tensors added.
        removable = [key for key in floats if floats[key].ndim > 1 and re.search(r"(?<!^output)\.weight$", key)]
    else:
        biases = {key.removesuffix("weight") + "bias": floats[key] for key in floats if key.endswith(".weight")}
        added |= {key: np.ones(len(weight), np.float32) for key, weight in biases.items() if key not in tensors}
    return {
        "removed": dict.fromkeys(removable, REMOVE),
        "added": added,
        "reshaped": {key: np.concatenate([values, values[..., :1]], axis=-1) for key, values in floats.items()},
        "retyped": {key: np.zeros(tensors[key].shape, np.int32) for key in floats},
    }


def _names(refusal, tensor, other_spelling_counts):
    if tensor in str(refusal):
        return True
    # GGUF may store projections fused or apart, and a file with neither may be said to lack either.
    block = re.match(r"blk\.\d+\.", tensor)
    return other_spelling_counts and block and refusal.kind == "MissingTensor" and refusal.tensor.startswith(block[0])
