"""The families from before Llama, as their publishers store them."""

import numpy as np
import pytest

import enginecheck
from tests.support import REMOVE, copy_safetensors, fixture, recorded, relative_error

MASK, FILL = np.ones((1, 1, 64, 64), np.uint8), np.array(-1e4, np.float32)

# The fixture, its config in the old spelling, the buffers that were once saved, and the prefix that is left off.
PUBLISHED = {
    "gpt2": ({"n_ctx": 64, "tie_word_embeddings": REMOVE}, {"transformer.h.0.attn.bias": MASK}, "transformer."),
    "gpt_neox": (
        {"rope_parameters": REMOVE, "rotary_pct": 0.5, "rotary_emb_base": 10000},
        {
            "gpt_neox.layers.0.attention.bias": MASK,
            "gpt_neox.layers.0.attention.masked_bias": FILL,
            "gpt_neox.layers.0.attention.rotary_emb.inv_freq": np.ones(2, np.float32),
        },
        "",
    ),
    "gpt_neo": ({"attention_layers": REMOVE}, {"transformer.h.1.attn.attention.masked_bias": FILL}, ""),
    "gptj": ({"rotary": True}, {"transformer.h.0.attn.bias": MASK, "transformer.h.0.attn.masked_bias": FILL}, ""),
    "codegen": ({}, {"transformer.h.0.attn.causal_mask": MASK}, ""),
    "bloom": (
        {"hidden_size": REMOVE, "n_embed": 24, "n_head": REMOVE, "num_attention_heads": 6, "pretraining_tp": 4},
        {},
        "transformer.",
    ),
    "opt": ({"prefix": "</s>"}, {}, "model."),
    "mpt": ({"auto_map": {"AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM"}}, {}, ""),
    "cohere2": ({"layer_types": REMOVE, "sliding_window_pattern": 4, "rotary_pct": 1.0}, {}, ""),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_an_old_spelling_is_the_same_model(name, tmp_path):
    config, tensors, prefix = PUBLISHED[name]
    folder = copy_safetensors(name, tmp_path, config=config, tensors=tensors, rename=lambda n: n.removeprefix(prefix))
    report, want = enginecheck.check(folder), recorded(name)
    assert [*report.refusals, *report.warnings] == []
    with enginecheck.load(folder) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 1e-4


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_learned_positions_bound_the_context(name):
    assert enginecheck.check(fixture(name), context=64).admitted
    assert [each.code for each in enginecheck.check(fixture(name), context=65).refusals] == ["limit.positions"]


@pytest.mark.parametrize(("heads", "context"), [(4, 258), (16, 64)])
def test_falcon_is_refused_where_transformers_rounds_its_alibi(heads, context, tmp_path):
    config = {"num_attention_heads": heads, "num_kv_heads": heads}
    report = enginecheck.check(copy_safetensors("falcon-alibi", tmp_path, config=config), context=context)
    assert {(each.code, each.key) for each in report.refusals} == {("attention.unknown", "alibi")}


@pytest.mark.oracle
def test_distilgpt2_matches_transformers_and_generates():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompt = "distilbert/distilgpt2", "The oldest bridge in the city was built"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(ids).logits[0].numpy()
        answer = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]

    report = enginecheck.check(name)
    assert [*report.refusals, *report.warnings] == []
    with enginecheck.load(name) as engine:
        assert relative_error(engine.logits(ids[0].tolist()), logits) < 1e-4
        assert "".join(engine.generate(prompt, max_tokens=12)) == tokenizer.decode(answer)
