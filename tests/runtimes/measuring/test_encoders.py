"""Text encoders: what is measured of a planted fault, and the shipped tables against the real engines."""

import json
import shutil

import pytest

from enginecheck import check
from enginecheck.families.registry import ENCODERS
from enginecheck.runtimes.measuring.encoders import encoder_seeds, measure_encoder
from fixtures.engines.held_out_encoders import RECORD, refusals

FOLDERS = RECORD.parents[1] / "encoders"


def causes(source, target="transformers-4"):
    return {(each.code, each.cause) for each in check(source, target).refusals}


def test_every_encoder_has_a_seed():
    assert encoder_seeds().keys() == ENCODERS.keys()


def test_an_ignored_epsilon_shows_in_a_classifier(planted):
    engine = planted(lambda config: {key: value for key, value in config.items() if key != "layer_norm_eps"})
    table = measure_encoder(engine, "bert:classify", lambda _: False)
    assert table.ignores == ("layer_norm_eps",)
    assert {"labels=one by id2label", "architectures=BertForSequenceClassification"} <= set(table.reads)


def test_no_false_admit_and_nine_in_ten_good_ones_admitted(tmp_path):
    verdicts = []
    for case in json.loads(RECORD.read_text()):
        (config := tmp_path / "config.json").write_text(json.dumps(case["config"]))
        verdicts.append((case["outcome"] == "agrees", not refusals(config, case["target"], config_only=True)))
    assert (False, True) not in verdicts and (False, False) in verdicts
    assert verdicts.count((True, True)) >= 9 * verdicts.count((True, False))


@pytest.mark.parametrize(
    ("name", "edits", "codes"),
    [
        ("BertForSequenceClassification", {}, []),
        ("BertForSequenceClassification", {"is_decoder": True}, ["target.drift"]),
        ("BertModel", {}, ["target.drift"]),  # without modules.json, it does not take the mean
    ],
)
def test_what_vllm_did_with_bert(name, edits, codes, tmp_path):
    (config := tmp_path / "config.json").write_text(
        json.dumps(encoder_seeds()["bert"]["config"] | edits | {"architectures": [name]})
    )
    assert refusals(config, "vllm", config_only=True) == codes


def test_a_pooling_or_module_that_was_not_run_is_unknown(tmp_path):
    folder = shutil.copytree(FOLDERS / "bert", tmp_path / "bert")
    names = ("Transformer", "Pooling")
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{name}"}
        for path, name in zip(("", "1_Pooling"), names, strict=True)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    for flag, wanted in (("cls_token", set()), ("lasttoken", {("target.unmeasured", "unknown")})):
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{flag}": True}))
        assert causes(folder) == wanted
    assert causes(FOLDERS / "mpnet") == {("target.unmeasured", "unknown")}  # it has a Dense


@pytest.mark.parametrize(
    ("source", "target", "wanted"),
    [
        ("nomic_bert", "transformers-4", ("target.unsupported", "target")),
        ("bert", "mlx", ("target.unsupported", "target")),
        ("bert-tags", "vllm", ("task.unmeasured", "unknown")),
        ("llama-reward", "transformers-4", ("task.unmeasured", "unknown")),
        ("bert/model.gguf", "transformers-4", ("task.unmeasured", "unknown")),
        ("bert", "ollama", ("task.unmeasured", "unknown")),
    ],
)
def test_what_has_no_table_is_not_admitted(source, target, wanted):
    assert causes(FOLDERS / source, target) == {wanted}
