"""Sweep a fixture's GGUF against live llama.cpp: `python -m tests.oracle.sweep_gguf [NAME...]`."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from fixtures import llamacpp
from tests import support
from tests.oracle import judge
from tests.oracle.judge import Outcome
from tests.support import REMOVE

# Keys that llama.cpp's shared code, or that of many architectures, reads. Each entry is one mutant.
_ADDED = (
    {"attention.causal": False},
    {"attention.sliding_window": 5},
    {"attention.sliding_window": 5, "attention.sliding_window_pattern": 2},
    {"attention.scale": 0.4},
    {"attention.clamp_kqv": 0.5},
    {"attention.max_alibi_bias": 8.0},
    {"attention.temperature_scale": 0.5},
    {"attn_logit_softcapping": 2.0},
    {"final_logit_softcapping": 2.0},
    {"embedding_scale": 2.0},
    {"residual_scale": 0.5},
    {"logit_scale": 0.5},
    {"rope.dimension_count": 4},
    {"rope.freq_base": 70.0},
    {"rope.freq_base_swa": 70.0},
    {"rope.scale_linear": 2.0},
    {"rope.scaling.factor": 2.0},
    {"rope.scaling.attn_factor": 1.25},
    {"rope.scaling.finetuned": True},
    {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    {"rope.scaling.type": "none", "rope.scaling.factor": 2.0},
    {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0},
    {"pooling_type": 3},
    {"attention.rope_pattern": [False, True]},
    {"attention.layer_norm_epsilon": 0.5},
    {"attention.layer_norm_rms_epsilon": 0.5},
    {"rope.dimension_sections": [1, 1, 2, 0]},
    {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16},
)
_ADDED_TO_YARN = (
    {"rope.scaling.yarn_beta_fast": 2.0},
    {"rope.scaling.yarn_beta_slow": 0.25},
    {"rope.scaling.yarn_attn_factor": 1.25},
    {"rope.scaling.yarn_ext_factor": 0.5},
    {"rope.scaling.yarn_log_multiplier": 0.05},
)
_ADDED_TO_EXPERTS = (
    {"expert_weights_scale": 1.5},
    {"expert_weights_norm": True},
    {"expert_gating_func": 2},
    {"expert_group_count": 2, "expert_group_used_count": 1},
)
_ROUNDING = 3e-4
SHOWN = (Outcome.CRASH, Outcome.WRONG, Outcome.LENIENT, Outcome.REFUSED)


def sweep(name, backend="numpy", only=""):
    """A result for each mutant of the fixture's GGUF."""
    want = support.recorded(name)
    return sweep_file(support.fixture(name, "gguf"), want.ids, want.prefix, backend, only)


def sweep_file(file, ids, prefix, backend="numpy", only=""):
    """The same for any GGUF, which is widened to F32 so that llama.cpp is exact."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.gguf"
        stored = support.GgufFile(file)
        source = support.GgufFile(stored.write(path, tensors=stored.tensors))
        results, tolerance = [], support.LLAMA_CPP_TOLERANCE
        for metadata, tensors in [({}, {}), *mutants(source)]:
            label = judge.describe(metadata | tensors) or "unchanged"
            if (metadata or tensors) and only not in label:
                continue
            source.write(path, metadata=metadata, tensors=tensors)
            ours = judge.answer(path, ids, ids[: prefix + 2], prefix, backend)
            try:
                logits = llamacpp.logits(path, ids)
            except llamacpp.Failed as error:
                results.append(judge.without_reference(label, ours, str(error).splitlines()[0].split(": ", 1)[-1]))
                continue
            if not np.isfinite(logits).all():
                results.append(judge.without_reference(label, ours, "llama.cpp's logits are not finite"))
                continue
            results.append(judge.compare(label, ours, logits, logits[prefix - 1 : prefix + 2], tolerance))
            if label == "unchanged":
                if results[0].outcome is not Outcome.MATCH:
                    break  # the mutants would only repeat it
                # A dropped term can be smaller than the usual tolerance, which allows for float16 tables.
                tolerance = min(tolerance, max(_ROUNDING, 10 * support.relative_error(ours.logits, logits)))
        return results


def mutants(source):
    """(metadata, tensors) edits, as `GgufFile.write` takes them."""
    prefix = source.metadata["general.architecture"] + "."
    own = {key: value for key, value in source.metadata.items() if key.startswith(prefix)}
    for key, value in own.items():
        yield from (({key: other}, {}) for other in [REMOVE, *_other_values(key, value)] if other != value)
    added = [*_ADDED, *(_ADDED_TO_YARN if own.get(prefix + "rope.scaling.type") == "yarn" else ())]
    for edit in [*added, *(_ADDED_TO_EXPERTS if own.get(prefix + "expert_count") else ())]:
        edit = {prefix + key: value for key, value in edit.items()}
        if len(edit) > 1 or not edit.keys() <= own.keys():
            yield edit, {}
    yield from (({}, edit) for edit in _tensor_edits(source.tensors, own, prefix))


def _other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2 or 2, max(value // 2, 1), 0]
    if isinstance(value, float):
        return [value * 4 if "epsilon" in key else value / 2 or 0.5, 0.0]
    if isinstance(value, str):
        return ["none", "linear", "yarn", "longrope"] if key.endswith("scaling.type") else ["other"]
    return [value[::-1], [value[0]] * len(value), [value[-1]] * len(value), value[0]]


def _tensor_edits(tensors, metadata, prefix):
    """Each kind of tensor removed, and the optional tensors that llama.cpp applies if it finds them."""
    random = np.random.RandomState(0)

    def values(low, high, *shape):
        return random.uniform(low, high, shape).astype(np.float32)

    for key in {support.name_pattern(key): key for key in tensors}.values():
        yield {key: REMOVE}
        stem, shape = key.removesuffix(".weight"), tensors[key].shape
        optional = {f"{stem}.bias": values(-0.4, 0.4, *(shape[:-1] or shape))}
        if len(shape) > 1:
            optional[f"{stem}.scale"] = values(1.5, 2.0, shape[0] if len(shape) == 3 else 1)
        if re.search(r"attn_(q|qkv)\.weight", key):
            optional[f"{stem}.input_scale"] = values(1.5, 2.0, 1)
        yield from ({name: each} for name, each in optional.items() if stem != key and name not in tensors)
    for side in "kv":
        yield {
            f"blk.{layer}.attn_{side}.{side}_scale": values(1.5, 2.0, 1) for layer in range(_depth(metadata, prefix))
        }
    if "output.weight" not in tensors:
        yield {"output.weight": values(-0.4, 0.4, *tensors["token_embd.weight"].shape)}
    rotated = metadata.get(prefix + "rope.dimension_count") or metadata.get(prefix + "attention.key_length")
    if rotated and not any(key.startswith("rope_f") for key in tensors):
        yield {"rope_freqs.weight": values(1.0, 4.0, rotated // 2)}


def _depth(metadata, prefix):
    """The layers that have a cache of their own."""
    return metadata[prefix + "block_count"] - metadata.get(prefix + "attention.shared_kv_layers", 0)


def main():
    """The command line. It exits 1 on a false admit or a crash."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="fixtures (default: every one with a GGUF)")
    parser.add_argument("--only", default="", metavar="TEXT", help="try only the mutants whose label holds this")
    parser.add_argument("--backend", default="numpy", choices=support.BACKENDS)
    options = parser.parse_args()
    failed = []
    for name in options.names or support.fixture_names("gguf"):
        results = sweep(name, options.backend, options.only)
        print(judge.table(name, results, SHOWN), flush=True)
        failed += judge.defects(results)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
