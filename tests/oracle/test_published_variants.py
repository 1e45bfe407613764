"""Configs as publishers write them, which no single edit of a fixture's reaches, against live transformers."""

import pytest

from tests.support import REMOVE, copy_safetensors

pytestmark = pytest.mark.oracle

LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 32.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40, "truncate": False}
MSCALES = {"rope_theta": 70.0, "original_max_position_embeddings": 16, "short_mscale": 1.25, "long_mscale": 1.25}
STEP = dict.fromkeys(("rope_parameters", "per_layer_config", "num_sliding_attention_heads"), REMOVE)
STEP |= dict.fromkeys(("mlp_layer_types", "n_routed_experts", "num_experts_per_tok", "num_key_value_heads"), REMOVE)
STEP |= {"moe_layers_enum": "1", "moe_num_experts": 4, "moe_top_k": 2, "num_attention_groups": 2}
STEP |= {"attention_other_setting": {"num_attention_heads": 6}, "num_nextn_predict_layers": 1}
STEP |= {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"], "rope_scaling": LLAMA3}
STEP |= {"rope_theta": [500.0, 70.0, 70.0], "partial_rotary_factors": [0.5, 1.0, 1.0], "swiglu_limits": [0, 0.5, 0]}
EXAONE = dict.fromkeys(("num_hidden_layers", "rms_norm_eps", "hidden_act", "rope_parameters"), REMOVE)
EXAONE |= {"architectures": ["ExaoneForCausalLM"], "num_layers": 2, "layer_norm_epsilon": 0.02, "rope_scaling": LLAMA3}
EXAONE |= {"activation_function": "gelu"}


def inside(edit):
    return {f"text_config.{key}": value for key, value in edit.items()}


CASES = {
    "step": ("step3p7", inside(STEP)),
    "step-yarn": ("step3p7", inside(STEP | {"rope_scaling": YARN})),
    "step-type": ("step3p7", inside(STEP | {"rope_scaling": {"type": "linear", "factor": 4.0}})),
    "step-frequency": ("step3p7", inside(STEP | {"moe_layers_enum": REMOVE, "moe_layer_freq": [0, 1, 1]})),
    "exaone": ("exaone", EXAONE),
    "kimi": ("kimi_k25", {"text_config.model_type": "kimi_k2"}),
    "paligemma-1": ("paligemma", inside({"model_type": "gemma", "sliding_window": REMOVE, "layer_types": REMOVE})),
    **{f"internvl-{each}": ("internvl", {"text_config.model_type": each}) for each in ("qwen3", "llama")},
    **{
        f"internvl-{each}": ("internvl", inside({"model_type": each, "head_dim": 8} | experts))
        for each, experts in {
            "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4},
            "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
        }.items()
    },
    **{
        f"phimoe-{kind}": ("phimoe", {"rope_parameters": MSCALES | {"rope_type": kind, "factor": 2.0}} | beside)
        for kind, beside in {"linear": {}, "yarn": {}, "dynamic": {"max_position_embeddings": 16}}.items()
    },
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_admitted_and_matches(case, tmp_path):
    from fixtures.recipe import read_recipe
    from tests.oracle import sweep

    sweep.prepare()
    name, edit = CASES[case]
    folder = copy_safetensors(name, tmp_path, config=edit)
    results = sweep._try_mutant(case, folder, read_recipe(name), set(), "numpy")
    assert [str(each) for each in results if each.outcome is not sweep.Outcome.MATCH] == []
