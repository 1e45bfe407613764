"""A LoRA adapter against its base. tests/repair/test_live.py holds the same reading to peft."""

import json

import numpy as np
import pytest

from enginecheck import CheckpointError, check
from enginecheck.cli import invoke
from enginecheck.examine.headers import examine
from enginecheck.examine.lora import adapter_findings
from tests.repair.support import lora
from tests.support import copy_safetensors, fixture

Q = "model.layers.1.self_attn.q_proj"
GROWN = np.ones((80, 32), np.float32)


def refused(folder, base="llama", spelling="safetensors"):
    return [each.code for each in adapter_findings(examine(fixture(base, spelling)), folder).refusals]


@pytest.mark.parametrize(
    ("config", "tensors", "want"),
    [
        ({}, {}, []),
        ({"use_rslora": True, "lora_dropout": 0.1, "loftq_config": {}, "later_option": None}, {}, []),
        ({"r": 4, "rank_pattern": {"q_proj": 2, "mlp.down_proj": 2}}, {}, []),
        ({"target_modules": r".*\.(q|down)_proj"}, {}, []),
        ({"modules_to_save": ["norm"]}, {"model.norm.weight": np.ones(32, np.float32)}, []),
        ({"rank_pattern": {r"1\.self_attn.q_proj": 4}}, {}, ["adapter.shape"] * 2),
        ({}, {f"{Q}.lora_A.weight": np.ones((2, 48), np.float32)}, ["adapter.shape"]),
        ({}, {f"{Q}.lora_A.weight": np.ones((2, 32), np.int8)}, ["adapter.format", "adapter.missing"]),
        ({}, {f"{Q}.lora_B.weight": None}, ["adapter.missing"]),
        ({}, {f"{Q}.lora_A.weight": None, f"{Q}.lora_B.weight": None}, ["adapter.missing"]),
        ({}, {"model.layers.9.self_attn.q_proj.lora_A.weight": GROWN}, ["adapter.unread"]),
        ({"target_modules": ["q_proj"]}, {}, ["adapter.unread"]),
        ({"layers_to_transform": 0}, {}, ["adapter.unread"] * 2),
        ({"use_dora": True}, {}, ["adapter.missing"] * 2),
        ({}, {f"{Q}.lora_magnitude_vector": np.ones(32, np.float32)}, ["adapter.unread"]),
        ({}, {"model.embed_tokens.weight": GROWN, "lm_head.weight": GROWN}, ["adapter.resized"]),
        ({}, {"model.embed_tokens.weight": GROWN}, ["adapter.resized", "adapter.missing"]),
        ({"peft_type": "IA3"}, {}, ["adapter.variant"]),
        ({"init_lora_weights": "pissa"}, {}, ["adapter.variant"]),
        ({"alora_invocation_tokens": [5]}, {}, ["adapter.variant"]),
        ({"r": "two"}, {}, ["adapter.config"]),
        ({"target_modules": "("}, {}, ["adapter.config"]),
    ],
)
def test_faults(config, tensors, want, tmp_path):
    lora(tmp_path / "lora", config=config, tensors=tensors)
    assert refused(tmp_path / "lora") == want


def test_another_base(tmp_path):
    lora(tmp_path / "lora")
    assert "adapter.unread" in refused(tmp_path / "lora", "phi3")
    assert refused(tmp_path / "lora", "llama", "gguf") == ["adapter.container"]


def test_the_flag(tmp_path, capfd):
    lora(tmp_path / "lora")
    assert [invoke([str(fixture(name)), "--adapter", str(tmp_path / "lora")]) for name in ("llama", "phi3")] == [0, 1]
    assert "q_proj.lora_A" in capfd.readouterr().out


def test_a_model_is_no_adapter():
    with pytest.raises(CheckpointError, match=r"adapter_config\.json"):
        refused(fixture("llama").parent)


def warned(folder, base="llama", deep=True):
    report = check(fixture(base).parent, adapter=folder, deep=deep)
    assert report.admitted
    return [each.code for each in report.warnings]


def test_the_report_says_what_of_the_adapter_it_saw(tmp_path):
    lora(tmp_path / "lora", "llama-chat")
    (tmp_path / "lora" / "chat_template.jinja").write_text(
        fixture("llama-chat").with_name("chat_template.jinja").read_text()
    )
    plain, deep, bare = (
        check(fixture("llama-chat").parent, adapter=tmp_path / "lora", **options)
        for options in ({}, {"deep": True}, {"config_only": True})
    )
    for report in (plain, deep, bare):
        assert (report.refusals, report.warnings) == ((), ())
        assert "the adapter updates 4 matrices and replaces 0 tensors" in map(str, report.notes)
    wanted = ("the adapter's values (--deep)", "the adapter's own tokenizer and chat template (--deep)")
    assert (plain.unchecked[-2:], bare.unchecked[-2:], deep.unchecked) == (wanted, wanted, ())


def test_a_base_that_is_not_known_leaves_the_adapter_unchecked(tmp_path):
    lora(tmp_path / "lora")
    report = check(copy_safetensors("llama", tmp_path / "m", config={"model_type": "novel"}), adapter=tmp_path / "lora")
    assert (report.admitted, "whether the adapter's tensors fit the base" in report.unchecked) == (False, True)


def test_the_config_alone_still_shows_another_base(tmp_path):
    lora(tmp_path / "lora")
    report = check(fixture("phi3").parent, adapter=tmp_path / "lora", config_only=True)
    assert "adapter.unread" in [each.code for each in report.refusals]


@pytest.mark.parametrize(
    ("name", "shape"), [(f"{Q}.lora_A.weight", (2, 32)), ("model.norm.weight", (32,)), ("lm_head.weight", (72, 32))]
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite(tmp_path, name, shape, value):
    lora(tmp_path / "lora", tensors={name: np.full(shape, value, np.float16)})
    (refusal,) = check(fixture("llama"), adapter=tmp_path / "lora", deep=True).refusals
    assert (refusal.kind, refusal.key, refusal.detail) == ("Values", f"base_model.model.{name}", "in the adapter")


def test_an_adapter_that_changes_nothing(tmp_path):
    made = lora(tmp_path / "sound")
    for part in "AB":
        lora(tmp_path / part, tensors={name: each * 0 for name, each in made.items() if f"lora_{part}" in name})
    lora(tmp_path / "alpha", config={"lora_alpha": 0})
    assert [warned(tmp_path / name) for name in ("A", "B", "alpha", "sound")] == [*[["adapter.no-effect"]] * 3, []]


@pytest.mark.parametrize(
    ("named", "want"),
    [
        ("org/Llama", []),
        ("/cache/models--org--llama/snapshots/0123abc", []),
        (str(fixture("llama").parent) + "/", []),
        (None, []),
        ("org/llama-instruct", ["adapter.other-base"]),
    ],
)
def test_the_base_that_it_names(tmp_path, named, want):
    lora(tmp_path / "lora", config={"base_model_name_or_path": named})
    assert warned(tmp_path / "lora") == warned(tmp_path / "lora", deep=False) == want


def without_merges(text):
    table = json.loads(text)
    return json.dumps(table | {"model": table["model"] | {"merges": []}})


@pytest.mark.parametrize(
    ("file", "change", "want"),
    [
        ("tokenizer.json", str, []),
        ("tokenizer_config.json", str, []),
        ("tokenizer.json", without_merges, ["adapter.own-tokenizer"]),
        ("tokenizer.json", lambda text: text[:100], ["adapter.own-tokenizer"]),
        ("generation_config.json", lambda _: '{"eos_token_id": 9}', ["adapter.own-tokenizer"]),
        ("chat_template.jinja", lambda text: text.replace("assistant", "model"), ["adapter.own-template"]),
        (
            "tokenizer_config.json",
            lambda text: json.dumps(json.loads(text) | {"chat_template": "{{ messages[0].content }}"}),
            ["adapter.own-template"],
        ),
    ],
)
def test_its_own_text_files(tmp_path, file, change, want):
    lora(tmp_path / "lora", "llama-chat")
    (tmp_path / "lora" / file).write_text(change(fixture("llama-chat").with_name(file).read_text()))
    assert warned(tmp_path / "lora", "llama-chat") == want


def test_its_own_template_over_a_base_with_no_tokenizer(tmp_path):
    lora(tmp_path / "lora")
    (tmp_path / "lora" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert warned(tmp_path / "lora") == ["adapter.own-template"]
