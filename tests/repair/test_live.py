"""transformers loads what `fix` writes, and peft agrees with its merges."""

import shutil

import numpy as np
import pytest

import enginecheck
from tests.repair.support import MISNAMED, config_of, misnamed, without
from tests.support import REMOVE, copy_safetensors, fixture, recorded, relative_error

pytestmark = pytest.mark.oracle

IDS = list(range(3, 31))
TIED = {"config": {"tie_word_embeddings": True}, "tensors": {"lm_head.weight": REMOVE}}


def loaded(folder):
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, info = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)
    assert not any(info.values()), info
    return model.eval()


def logits(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize(
    ("name", "changes", "target", "context"),
    [
        *((name, tied, "minimal", None) for name in ("phi3", "granite") for tied in ({}, TIED)),
        ("phi3-longrope", {}, "minimal", None),
        ("phi3-longrope", {}, "minimal", 28),
        ("phi3-longrope", {}, "builtin", None),
        ("phi3-window", {}, "minimal", 5),
        ("phi3-window", {}, without("attention.fused-qkv"), None),
        ("gemma", {}, without("embedding.scale"), None),
        ("granitemoe", {}, without("embedding.scale", "block.scale", "head.scale"), None),
        *((name, {}, "builtin", 5) for name in ("gemma2", "gemma3_text", "qwen2-window", "gpt2", "gpt_oss")),
        *(
            (name, {}, "builtin", None)
            for name in ("llama-yarn", "llama-dynamic", "gpt_neox", "olmo3", "mimo_v2_flash")
        ),
    ],
)
def test_transformers_computes_the_same(name, changes, target, context, tmp_path):
    source, ids = copy_safetensors(name, tmp_path / "source", **changes), IDS[:context]
    enginecheck.fix(source, tmp_path / "out", target, context=context)
    assert relative_error(logits(loaded(tmp_path / "out"), ids), logits(loaded(source), ids)) < 1e-4


@pytest.mark.parametrize(("name", "old", "new"), MISNAMED)
def test_the_declared_class_finds_every_tensor(name, old, new, tmp_path):
    import torch
    import transformers

    enginecheck.fix(misnamed(name, old, new, tmp_path / "source"), tmp_path / "out")
    declared = getattr(transformers, config_of(tmp_path / "out")["architectures"][0])
    model, info = declared.from_pretrained(tmp_path / "out", dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    assert relative_error(logits(model.eval(), recorded(name).ids), recorded(name).logits) < 3e-4


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"])
def test_the_tokenizer_is_the_same_under_a_new_family(named, tmp_path):
    from transformers import AutoTokenizer

    source, text = copy_safetensors("granite", tmp_path / "source"), "It's  1234,\n\n café"
    shutil.copy(fixture("llama-chat").with_name("tokenizer.json"), source)
    (source / "tokenizer_config.json").write_text(f'{{"tokenizer_class": "{named}"}}')
    enginecheck.fix(source, tmp_path / "out", "minimal")
    old, new = (AutoTokenizer.from_pretrained(folder) for folder in (source, tmp_path / "out"))
    assert (type(new), new.encode(text)) == (type(old), old.encode(text))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "settings", "vocabulary"),
    [
        ("llama", {"target_modules": "all-linear"}, None),
        (
            "llama",
            {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.self_attn.q_proj": 1}, "use_rslora": True},
            None,
        ),
        ("llama", {"use_dora": True, "layers_to_transform": [1]}, None),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, 80),
        ("llama-tied", {"target_modules": ["embed_tokens", "o_proj"]}, None),
        ("llama-tied", {"target_modules": ["lm_head"]}, None),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}, None),
        ("llama-tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, None),
        ("llama-tied", {"target_modules": ["embed_tokens"]}, 80),
        ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None),
        ("llama-tied", {"modules_to_save": ["embed_tokens", "lm_head"]}, 80),
        ("llama-bias", {"bias": "all", "lora_bias": True}, None),
        ("gemma", {"target_modules": ["embed_tokens", "up_proj"]}, None),
        ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_proj"]}, None),
        ("phi3", {"target_modules": ".*(qkv|gate_up)_proj"}, None),
    ],
)
def test_a_merge_computes_what_peft_does(name, settings, vocabulary, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    base = loaded(fixture(name).parent)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    before = logits(base)
    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=5, task_type="CAUSAL_LM", **settings)).eval()
    with torch.no_grad():
        for each in model.parameters():
            if each.requires_grad:
                each += 0.1 * torch.randn_like(each)
    model.save_pretrained(tmp_path / "lora")
    enginecheck.fix(fixture(name), tmp_path / "out", adapter=tmp_path / "lora")
    want = logits(model)
    assert not np.allclose(want, before, atol=1e-2)
    assert relative_error(logits(loaded(tmp_path / "out")), want) < 1e-4
