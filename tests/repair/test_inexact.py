"""Quantising, approximating and distilling: only when asked for, and always measured."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import enginecheck
from enginecheck.repair.formats import q6_k
from enginecheck.repair.result import Distillation, Fixed
from tests.repair.support import codes, config_of, without
from tests.support import fixture, read_tensors, relative_error

CHAT = fixture("llama-chat", "gguf")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(Path(__file__).read_text()[:2000])
    return tmp_path / "text.txt"


@pytest.mark.parametrize(("format", "error"), [("Q8_0", 0.01), ("Q4_0", 0.11), ("q4_1", 0.1)])
def test_a_quantised_file_is_read_by_gguf(format, error, tmp_path):
    result = enginecheck.fix(CHAT, tmp_path / "out.gguf", quantize=format)
    assert (result.exact, result.measured.text, result.measured.kl > 0) == (False, "built-in text", True)
    old, new, want = gguf.GGUFReader(CHAT), gguf.GGUFReader(tmp_path / "out.gguf"), read_tensors("llama-chat", "gguf")
    kinds = {each.name: each.tensor_type.name for each in new.tensors}
    head = "output.weight" if "output.weight" in kinds else "token_embd.weight"
    assert [kinds[name] for name in ("blk.0.attn_q.weight", head, "output_norm.weight")] == [
        format.upper(),
        "Q8_0",
        "F32",
    ]
    assert (
        max(relative_error(gguf.dequantize(each.data, each.tensor_type), want[each.name]) for each in new.tensors)
        < error
    )
    changed = [key for key, each in old.fields.items() if each.contents() != new.fields[key].contents()]
    assert changed == ["general.file_type"]


def test_q6_k_is_read_by_gguf():
    values = np.random.default_rng(0).normal(size=(3, 512)).astype(np.float32)
    values[1, :256] = 0
    assert relative_error(gguf.dequantize(q6_k(values), gguf.GGMLQuantizationType.Q6_K), values) < 0.025


def test_a_format_that_the_target_lacks_is_refused(tmp_path):
    with pytest.raises(enginecheck.NotFixed, match="Q4_0"):
        enginecheck.fix(CHAT, tmp_path / "out.gguf", without(formats=["F32", "Q8_0"]), quantize="Q4_0")


def test_past_max_kl_nothing_is_written(tmp_path):
    with pytest.raises(enginecheck.NotFixed) as refused:
        enginecheck.fix(CHAT, tmp_path / "out.gguf", quantize="Q4_0", max_kl=1e-4)
    assert [each.code for each in refused.value.refusals] == ["fix.max-kl"]
    assert list(tmp_path.iterdir()) == []
    assert enginecheck.fix(
        CHAT, tmp_path / "out.gguf", quantize="Q4_0", max_kl=refused.value.result.measured.kl
    ).written


@pytest.mark.parametrize(
    ("name", "target", "want"),
    [
        ("gemma", "minimal", {"hidden_act": "silu", "model_type": "llama"}),
        ("gemma2", without("head.softcap"), {"final_logit_softcapping": None, "attn_logit_softcapping": 2}),
        ("gemma2", without("attention.softcap"), {"final_logit_softcapping": 3, "attn_logit_softcapping": None}),
    ],
)
def test_approximating_is_asked_for_and_drops_only_what_is_lacking(name, target, want, tmp_path):
    with pytest.raises(enginecheck.NotFixed) as refused:
        enginecheck.fix(fixture(name), tmp_path / "out", target)
    assert all("--approximate" in each.remedy for each in refused.value.refusals)
    result = enginecheck.fix(fixture(name), tmp_path / "out", target, approximate=True)
    assert (result.exact, result.measured.kl > 0) == (False, True)
    assert want.items() <= config_of(tmp_path / "out").items()


def test_an_interrupted_distillation_resumes_and_writes_its_best_step(tmp_path, text):
    def interrupt(what, done, total):
        if what == "Writing":
            raise KeyboardInterrupt

    options = {"quantize": "Q4_0", "distill": text, "steps": 3}
    with pytest.raises(KeyboardInterrupt):
        enginecheck.fix(CHAT, tmp_path / "out.gguf", progress=interrupt, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf.distill", "text.txt"]
    curve = {}
    result = enginecheck.fix(CHAT, tmp_path / "out.gguf", curve=curve.__setitem__, **options)
    assert result.distillation.resumed
    assert curve == dict(result.distillation.curve)
    assert result.measured.kl == pytest.approx(min(curve.values()), rel=1e-2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "text.txt"]


def test_an_approximation_is_distilled_too(tmp_path, text):
    source, target = fixture("llama-chat"), without("activation.silu")
    result = enginecheck.fix(source, tmp_path / "out", target, approximate=True, distill=text, steps=3)
    assert {"fix.approximate", "fix.distill"} <= codes(result)
    assert result.measured.kl < 0.9 * result.distillation.curve[0][1]
    assert result.measured.kl == pytest.approx(min(kl for _, kl in result.distillation.curve), rel=2e-2)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (fixture("llama"), {"quantize": "Q4_0"}, "takes a GGUF"),
        (CHAT, {"quantize": "Q3"}, "must be one of"),
        (CHAT, {"distill": __file__}, "lose nothing"),
        (CHAT, {"quantize": "Q4_0", "distill": "absent.txt"}, "cannot read"),
        (CHAT, {"quantize": "Q4_0", "distill": CHAT}, "UTF-8"),
        (CHAT, {"quantize": "Q4_0", "max_kl": float("nan")}, "from 0"),
        (fixture("mixtral", "gguf"), {"quantize": "Q4_0", "distill": __file__}, "no gradient rule for .*experts"),
    ],
)
def test_options_that_do_not_fit_are_named_before_any_work(source, options, words):
    with pytest.raises(enginecheck.FixError, match=words):
        enginecheck.fix(source, dry_run=True, **options)


def test_steps_need_a_text_to_train_on(tmp_path):
    with pytest.raises(enginecheck.FixError, match="--distill"):
        enginecheck.fix(CHAT, tmp_path / "out.gguf", quantize="Q4_0", steps=3)


def test_a_refused_output_goes_by_its_own_name(tmp_path):
    with pytest.raises(enginecheck.NotFixed) as caught:
        enginecheck.fix(CHAT, tmp_path / "small.gguf", quantize="Q4_0", max_kl=0)
    assert caught.value.report.model.name == "small"


def test_a_step_that_diverged_is_null_in_json():
    run = Distillation(0, 16, ((0, 0.1), (16, float("inf"))), False, False)
    result = Fixed("in", "out", enginecheck.check(CHAT), distillation=run)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["distillation"]["curve"] == [[0, 0.1], [16, None]]
