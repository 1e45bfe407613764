"""Hold the probe's verdict to what an engine does with each variant itself.

    python -m tests.oracle.sweep_engines [--every N] [--only TEXT] mlx=PYTHON transformers=PYTHON

A variant is a fixture with an edited config. The truth is the engine's logits for it, against those of the
transformers in this environment; enginecheck's own reference and twins have no part in that.
"""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from enginecheck.checks.probing import probe_examined
from enginecheck.examine.headers import examine
from enginecheck.runtimes.probing.process import EngineProcess, scratch_folder
from enginecheck.runtimes.probing.runner import runner_for
from tests import support
from tests.support import REMOVE

LIMIT, TOKENS, SHORT = 1024, 288, 24
SILENT = 5e-3  # the exact GELU for its tanh form stays below this
NAMED = ("probe.ignored-key", "probe.stray-key", "probe.other-model")

FAMILIES = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "mixtral", "qwen3_moe"),
    *("deepseek_v3", "gpt_oss", "olmo2", "granite", "cohere2", "starcoder2", "gpt_neox", "glm4"),
]
ORIGINAL = {"original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 2.0, 3.0, 4.5]}
WINDOW = {"use_sliding_window": True, "sliding_window": 200, "layer_types": REMOVE}

OWN = {
    "llama": {
        "llama3": {"rope_scaling": LLAMA3},
        "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 256},
        "yarn-attention-factor": {"rope_scaling": YARN | {"attention_factor": 1.5}},
        "yarn-betas": {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0}},
        "rope-traditional": {"rope_traditional": True},
    },
    "mistral": {"no-window": {"sliding_window": None}, "window-at-limit": {"sliding_window": LIMIT}},
    "qwen2": {"window": WINDOW, "unused-window": WINDOW | {"use_sliding_window": False}},
    "qwen3": {"window": WINDOW},
    "gemma2": {
        "no-window": {"sliding_window": LIMIT},
        "caps": {"sliding_window": LIMIT, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        "scalar": {"sliding_window": LIMIT, "query_pre_attn_scalar": 64},
    },
    "gemma3_text": {
        "no-cap": {"final_logit_softcapping": None},
        "layers": {"final_logit_softcapping": None, "layer_types": ["sliding_attention", "full_attention"] * 3},
    },
    "phi3": {"longrope": {"rope_scaling": LONGROPE, **ORIGINAL}, "window": {"sliding_window": 200}},
    "mixtral": {"window": {"sliding_window": 200}, "top-3": {"num_experts_per_tok": 3}},
    "qwen3_moe": {"raw-weights": {"norm_topk_prob": False}},
    "deepseek_v3": {"halves": {"rope_interleave": False}, "raw-weights": {"norm_topk_prob": False}},
    "gpt_oss": {"untruncated": {"rope_scaling": YARN | {"truncate": False}}, "limit": {"swiglu_limit": 1.5}},
    "granite": {"multipliers": {"residual_multiplier": 0.22, "attention_multiplier": 0.0625}},
    "cohere2": {"layers": {"layer_types": ["sliding_attention", "full_attention"] * 2}},
    "starcoder2": {"window": {"sliding_window": 200}},
    "gpt_neox": {"sequential": {"use_parallel_residual": False}},
}


def as_version_4(name):
    """The edits that give a fixture the older spelling, with plain rope and lengths that a twin must shrink."""
    config = support.read_config(name)
    block = config["rope_parameters"]
    edits = {"rope_parameters": REMOVE, "max_position_embeddings": LIMIT, "rope_theta": block.get("rope_theta", 1e6)}
    if share := block.get("partial_rotary_factor"):
        edits["partial_rotary_factor"] = share
    if name == "gpt_neox":
        edits |= {"rotary_pct": share, "rotary_emb_base": block["rope_theta"]}
    if name == "gpt_oss":
        edits["rope_scaling"] = YARN
    if name == "gemma3_text":
        edits["rope_local_base_freq"] = 1e4
    if name == "mixtral":
        edits["head_dim"] = 8  # transformers' YaRN fails on a null
    if name == "qwen3_moe":
        edits |= {"num_experts": config["num_local_experts"], "num_local_experts": REMOVE, "head_dim": 8}
    return edits | ({"sliding_window": 200} if config.get("sliding_window") else {})


def variants():
    """The name, fixture and edits of each."""
    for name in FAMILIES:
        config, base = support.read_config(name), as_version_4(name)
        epsilon = next(key for key in config if key.endswith(("_eps", "_epsilon")))
        activation = "hidden_activation" if "hidden_activation" in config else "hidden_act"
        theta = "rotary_emb_base" if name == "gpt_neox" else "rope_theta"
        per_layer = "full_attention." * (name == "gemma3_text")
        yield f"{name}/version-5", name, {f"rope_parameters.{per_layer}rope_theta": 300.0}
        common = {
            "version-4": {},
            "theta": {"rope_theta": 300.0, theta: 300.0},
            "no-theta": {"rope_theta": REMOVE, theta: REMOVE},
            "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
            "yarn": {"rope_scaling": YARN | {"factor": 2.0}, "max_position_embeddings": 512},
            "epsilon": {epsilon: 0.1},
            "relu": {activation: "relu"},
        }
        for label, edits in (common | OWN.get(name, {})).items():
            if not (name == "phi3" and label in ("linear", "yarn")):  # transformers has only LongRoPE for Phi-3
                yield f"{name}/{label}", name, base | edits


def run(engine, folder):
    """Logits for a long input, its cached decoding and a short input; None if the engine fails."""
    limit = examine(folder).traced.limit
    ids = np.random.default_rng(7).integers(3, 72, min(limit, TOKENS)).tolist()
    long, short = (engine.run(folder, each, len(each) - 4) for each in (ids, ids[:SHORT]))
    return None if long.error or short.error else np.concatenate([long.logits, long.decoded, short.logits])


def truth(want, got):
    if got is None:
        return "loud"
    return "agrees" if (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max() < SILENT else "silent"


def verdict(report):
    codes = {each.code for each in report.refusals}
    if codes - {"probe.unloadable", "probe.unexplained", "probe.decoding", *NAMED}:
        return "other"
    return "agrees" if not codes else "loud" if "probe.unloadable" in codes else "silent"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", metavar="ENGINE=PYTHON")
    parser.add_argument("--every", type=int, default=1, help="take every Nth variant")
    parser.add_argument("--only", nargs="+", default=[""], help="take the variants with one of these in their name")
    arguments = parser.parse_args()
    chosen = [each for each in variants() if any(text in each[0] for text in arguments.only)][:: arguments.every]
    counts = Counter()
    with scratch_folder() as scratch, ExitStack() as stack:
        reference = stack.enter_context(EngineProcess(runner_for("transformers"), scratch))
        named = (each.split("=", 1) for each in arguments.engines)
        engines = {name: stack.enter_context(EngineProcess(runner_for(name), scratch, path)) for name, path in named}
        for label, fixture, edits in chosen:
            with tempfile.TemporaryDirectory(dir=scratch) as place:
                folder = support.copy_safetensors(fixture, Path(place, "variant"), config=edits)
                want = run(reference, folder)
                if want is None:
                    print(f"WRONG transformers does not run {label}", flush=True)
                    counts["broken"] += 1
                    continue
                for name, engine in engines.items():
                    real = truth(want, run(engine, folder))
                    report = probe_examined(examine(folder), name, engine, Path(place))
                    said = verdict(report)
                    counts[name, real] += 1
                    counts[name, "wrong"] += said != real
                    counts[name, "false admits"] += report.admitted and real != "agrees"
                    counts[name, "named"] += real == "silent" and any(each.code in NAMED for each in report.refusals)
                    reasons = "; ".join(each.message for each in report.refusals)[:300]
                    print(f"{'ok' if said == real else 'WRONG':6}{name:13}{label:30}{real:7}{reasons}", flush=True)
    print(f"{len(chosen)} variants of {len({each[1] for each in chosen})} families")
    for name in engines:
        words = ("agrees", "loud", "silent", "named", "wrong", "false admits")
        print(f"{name}: " + ", ".join(f"{word} {counts[name, word]}" for word in words))
    missed = any(counts[name, "wrong"] or counts[name, "named"] < 0.9 * counts[name, "silent"] for name in engines)
    return missed or bool(counts["broken"])


if __name__ == "__main__":
    sys.exit(main())
