"""Probes of stand-in engines: the builtin engine, which shares no code with the interpreter, on a misread config."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import enginecheck
from enginecheck.checks.probing import probe_examined
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.runtimes.command.probe import command_runner
from enginecheck.runtimes.probing.agreement import overall_error, row_errors
from enginecheck.runtimes.probing.process import EngineAnswer
from tests import support
from tests.support import REMOVE

OLD_SPELLING = {"rope_parameters": REMOVE}
LONG = {"max_position_embeddings": 2048}


class Misreading:
    """Has EngineProcess's `run`. `edits` are made to each config that it loads, and may be a function of it."""

    runner = command_runner("fake")

    def __init__(self, edits=(), precision="float32", spoil=lambda logits, decoded: None):
        self.edits, self.precision, self.spoil = edits, precision, spoil

    def ask(self):
        return {"version": "1.0", "device": "cpu", "precision": self.precision}

    def run(self, checkpoint, ids, prefix, context=0):
        config = None
        if Path(checkpoint).is_dir():
            config = json.loads(Path(checkpoint, "config.json").read_bytes())
            config = support.edited(config, self.edits(config) if callable(self.edits) else dict(self.edits))
        try:
            engine = enginecheck.load(checkpoint, config=config, context=len(ids), ignore=["*"])
        except enginecheck.Refused as refused:
            return EngineAnswer(**self.ask(), stage="load", error=refused.refusals[0].message)
        with engine:
            logits, decoded = np.array(engine.logits(ids)), support.decode(engine, list(ids), prefix)[1:]
        self.spoil(logits, decoded)
        return EngineAnswer(**self.ask(), logits=logits, decoded=decoded)


@pytest.fixture
def probed(tmp_path):
    def run(name, engine, config=None, tensors=None, **options):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        source = support.copy_safetensors(name, scratch / "source", config=config, tensors=tensors)
        return probe_examined(examine(source, Options(**options)), "fake", engine, scratch)

    return run


def messages(report):
    return [each.message for each in report.refusals]


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama-dynamic", "phi3-longrope", "deepseek_v3", "mamba2"])
def test_a_faithful_engine_is_admitted(probed, name):
    report = probed(name, Misreading())
    assert report.admitted and not report.warnings
    assert report.evidence.error < 1e-4 and report.evidence.decoding_error is not None


def test_a_gguf_is_probed_too(tmp_path):
    assert probe_examined(examine(support.fixture("gemma2", "gguf")), "fake", Misreading(), tmp_path).admitted


def test_an_ignored_theta_is_named_and_its_remedy_works(probed):
    report = probed("llama", Misreading(OLD_SPELLING))
    said = "fake 1.0 ignores rope_parameters.rope_theta (500) and uses 10000. That matters from the first tokens"
    assert messages(report) == [said]
    (refusal,) = report.refusals
    assert (refusal.key, refusal.cause) == ("rope_parameters.rope_theta", "target")
    addition = json.loads("{" + refusal.remedy.split("`")[1] + "}")
    assert probed("llama", Misreading(OLD_SPELLING), addition).admitted


def test_a_remedy_that_the_engine_does_not_heed_is_not_given(probed):
    (refusal,) = probed("llama", Misreading(OLD_SPELLING | {"rope_theta": REMOVE})).refusals
    assert "rope_theta" not in refusal.remedy


def test_a_scaled_rope_is_respelled_together_with_its_theta(probed):
    remedy = probed("llama-llama3", Misreading(OLD_SPELLING)).refusals[0].remedy
    assert probed("llama-llama3", Misreading(OLD_SPELLING), json.loads("{" + remedy.split("`")[1] + "}")).admitted


def test_a_rope_block_that_gives_way_to_a_scaled_default_is_named(probed):
    assert [each.key for each in probed("gpt_oss", Misreading(OLD_SPELLING)).refusals] == ["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "near"),
    [("gemma", {"hidden_act": "gelu_python"}), ("granite", {"embedding_multiplier": 5.65625})],
    ids=["exact GELU", "a scale in bfloat16"],
)
def test_a_difference_within_16_bits_is_a_note_and_hides_no_other(probed, name, near):
    config = {"embedding_multiplier": 5.665} if name == "granite" else {}
    report = probed(name, Misreading(near), config)
    assert report.admitted and "probe.near" in [each.code for each in report.notes]
    (refusal,) = probed(name, Misreading(near | OLD_SPELLING), config | {"rope_parameters.rope_theta": 300.0}).refusals
    assert refusal.key == "rope_parameters.rope_theta" and "the twin agrees" in refusal.remedy


def test_two_ignored_keys_are_both_named(probed):
    report = probed("granite", Misreading({"hidden_act": "relu", "residual_multiplier": REMOVE}))
    assert {each.key for each in report.refusals} == {"hidden_act", "residual_multiplier"}


@pytest.mark.parametrize(("context", "admitted"), [(None, False), (1001, False), (1000, True)])
def test_a_window_matters_from_its_real_length(probed, context, admitted):
    report = probed("mistral", Misreading({"sliding_window": None}), LONG | {"sliding_window": 1000}, context=context)
    assert report.admitted == admitted
    assert admitted or messages(report)[0].endswith("(1000) and uses none. That matters from 1,001 tokens")


@pytest.mark.parametrize(("built_in", "admitted"), [(300, True), (290, False), (310, False)])
def test_a_built_in_window_is_tested_against_the_real_one(probed, built_in, admitted):
    report = probed("mistral", Misreading({"sliding_window": built_in}), LONG | {"sliding_window": 300})
    assert report.admitted == admitted
    assert ("probe.shrunken" in [each.code for each in report.notes]) == admitted


@pytest.mark.parametrize(
    ("name", "key", "real", "built_in"),
    [
        ("llama", "rms_norm_eps", 1e-5, 1e-6),
        ("olmo2", "rms_norm_eps", 1e-6, 1e-5),
        ("gemma2", "attn_logit_softcapping", 50.0, None),
        ("gemma2", "final_logit_softcapping", 30.0, None),
    ],
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_key_with_a_faint_effect_is_not_missed(probed, name, key, real, built_in, precision):
    assert [each.key for each in probed(name, Misreading({key: built_in}, precision), {key: real}).refusals] == [key]
    assert probed(name, Misreading({key: real}, precision), {key: real}).admitted


def test_an_engines_other_default_is_found(probed):
    engine = Misreading(lambda config: {} if "rms_norm_eps" in config else {"rms_norm_eps": 1.5e-6})
    (refusal,) = probed("llama", engine, {"rms_norm_eps": REMOVE}).refusals
    assert refusal.key == "rms_norm_eps" and '`"rms_norm_eps": 1e-06`' in refusal.remedy


def test_a_key_that_only_the_engine_reads_is_named(probed):
    engine = Misreading(lambda config: {"rope_parameters.rope_theta": config.get("base", 500.0)})
    assert [(each.code, each.key) for each in probed("llama", engine, {"base": 77.0}).refusals] == [
        ("probe.stray-key", "base")
    ]


def test_dropped_biases_are_named(probed):
    (refusal,) = probed("llama-bias", Misreading({"attention_bias": False, "mlp_bias": False})).refusals
    assert "bias" in refusal.message and refusal.cause == "target"


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda logits, decoded: logits[-1].sort(), "probe.unexplained"),
        (lambda logits, decoded: logits[3].fill(np.nan), "probe.unexplained"),
        (lambda logits, decoded: decoded[-1].sort(), "probe.decoding"),
    ],
)
def test_a_difference_without_a_cause_still_refuses(probed, spoil, code):
    report = probed("llama", Misreading(spoil=spoil))
    assert [each.code for each in report.refusals] == [code]
    json.dumps(report.to_dict(), allow_nan=False)


def test_an_engine_that_will_not_load_is_quoted(probed):
    (refusal,) = probed("llama", Misreading({"hidden_size": None})).refusals
    assert refusal.code == "probe.unloadable" and "hidden_size is null" in refusal.message


def test_faults_of_the_file_come_in_the_same_report(probed):
    report = probed("llama", Misreading(OLD_SPELLING), tensors={"model.norm.weight": REMOVE})
    assert {each.code for each in report.refusals} == {"tensor.missing", "probe.ignored-key"}


def test_an_unknown_family_is_never_admitted(probed):
    report = probed("llama", Misreading(), {"model_type": "novel"}, ignore=["*"])
    assert [each.cause for each in report.refusals] == ["unknown"]
    assert "--reference-python" in report.refusals[0].remedy and "the engine's logits" in report.unchecked


def test_logprobs_of_the_best_tokens_compare_like_logits():
    want = np.random.default_rng(0).normal(size=(9, 50)).astype(np.float32)
    got = np.where(want > 0.5, want - np.log(np.exp(want).sum(-1, keepdims=True)), np.nan)
    got[2] = np.nan
    assert overall_error(row_errors(want, got, top_k=True), 1e-4) < 1e-6
    assert overall_error(row_errors(want, got * 1.5, top_k=True), 1e-4) > 0.1
    assert overall_error(row_errors(want, got), 1e-4) == np.inf
