"""What a new runtime gets from shared code, and what it cannot do."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import enginecheck
from enginecheck.lowering import load_target
from enginecheck.refusals import Findings, Notice, Program
from enginecheck.runtimes.runtime import Reading, Runtime
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture


@pytest.fixture
def target_of(monkeypatch):
    def install(runtime):
        monkeypatch.setitem(sys.modules, "enginecheck.runtimes.myengine.runtime", SimpleNamespace(create=runtime))
        return replace(load_target("builtin"), runtime="my-engine")

    return install


class MeetsEverything(Runtime):
    def answers(self, need):
        return Findings()


class WithoutWindow(Reading):
    def unloadable(self, fault):
        return fault

    def drift(self, difference):
        return Program(str(difference), key=difference.keys[0])

    def near(self, difference):
        return Notice("near", str(difference))


class DropsTheWindow(Runtime):
    def reads(self):
        checkpoint = self.examined.checkpoint
        return WithoutWindow(replace(checkpoint, config={**checkpoint.config, "sliding_window": None}), {})


def codes(source, target, **options):
    return [each.code for each in enginecheck.check(source, target, **options).refusals]


def test_a_runtime_can_meet_a_need_and_not_a_fault(target_of, tmp_path):
    file = copy_gguf("llama", tmp_path, metadata={"llama.new_key": 1}, tensors={"blk.1.ffn_up.weight": REMOVE})
    assert codes(file, "builtin") == ["program.unknown-key", "tensor.missing"]
    assert codes(file, target_of(MeetsEverything)) == ["tensor.missing"]


def test_a_scheme_that_the_builtin_engine_cannot_decode_is_a_need(target_of, tmp_path):
    scheme = {"quant_method": "eetq"}
    source = copy_safetensors("llama", tmp_path, config={"quantization_config": scheme})
    assert codes(source, "builtin", config_only=True) == ["quant.scheme"]
    assert codes(source, target_of(MeetsEverything), config_only=True) == []


def test_no_runtime_admits_a_model_without_a_program(target_of, tmp_path):
    source = copy_safetensors("llama", tmp_path, config={"model_type": "other"})
    assert codes(source, target_of(MeetsEverything)) == ["program.unknown-family"]


@pytest.mark.parametrize("config_only", [False, True])
def test_a_reading_is_compared_and_its_remedy_found(config_only, target_of):
    target = target_of(DropsTheWindow)
    (refusal,) = enginecheck.check(fixture("mistral"), target, config_only=config_only).refusals
    assert refusal.key == "sliding_window"
    assert "`--context 7`" in refusal.remedy
    assert codes(fixture("mistral"), target, context=7) == []


def test_an_unknown_runtime_does_not_pass():
    with pytest.raises(enginecheck.TargetError, match="unknown runtime 'other'"):
        enginecheck.check(fixture("llama"), replace(load_target("builtin"), runtime="other"))
