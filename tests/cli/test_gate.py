"""--fail-on, --raise, --baseline and waivers: they change the exit code, and show in every format."""

import json
import os
import shutil
from pathlib import Path

import pytest

from enginecheck.checks.baseline import compare, read_baseline
from enginecheck.refusals import Program, Report
from tests.cli.documents import valid_json, valid_junit, valid_sarif
from tests.cli.registries import put, put_gguf, sharded, split_gguf
from tests.released.test_interface import RELEASES
from tests.support import MODELS, REMOVE, copy_safetensors

TREE = "-r", "-t", "minimal"
RECORD, AGAINST = ("-o", "json=base.json"), ("--baseline", "base.json")
OUTPUTS = [f"--output={name}=r.{name}" for name in ("json", "junit", "sarif", "markdown")]
BY_CAUSE = {
    "checkpoint": ("llama", {"tensors": {"model.norm.weight": REMOVE}}),
    "target": ("mistral", {}),
    "unknown": ("llama", {"config": {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}}),
}


def refused_for(cause, folder):
    name, changes = BY_CAUSE[cause]
    return copy_safetensors(name, folder, **changes)


def read(format):
    return Path(f"r.{format}").read_text("utf-8")


@pytest.mark.parametrize("cause", BY_CAUSE)
def test_fail_on_chooses_by_cause_and_keeps_the_verdict(cli, cause):
    line = refused_for(cause, "m"), "-t", "minimal", "--format", "json"
    others = " , ".join(sorted(BY_CAUSE.keys() - {cause}))
    results = [cli(*line, *flags) for flags in ([], ["--fail-on", cause], ["--fail-on", others], ["--fail-on=none"])]
    assert [(each.code, each.json["passed"]) for each in results] == [(1, False), (1, False), (0, True), (0, True)]
    assert {each.json["verdict"] for each in results} == {"refused"}


def test_fail_on_shows_in_every_format(cli):
    refused_for("target", "m/a"), refused_for("checkpoint", "m/b")
    text = cli("m", *TREE, "--fail-on", "checkpoint", *OUTPUTS)
    for shown in (text.words, read("markdown"), read("junit")):
        assert ("refused, not failing" in shown, "--fail-on checkpoint leaves out 2 refusals" in shown) == (True, True)
    reports = valid_json(read("json"))["reports"]
    assert [[each["fails"] for each in report["refusals"]] for report in reports] == [[False, False], [True]]
    assert [case[0].tag for case in valid_junit(read("junit")).iter("testcase")] == ["skipped", "failure"]
    levels = {each["ruleId"]: each["level"] for each in valid_sarif(read("sarif"))["results"]}
    assert (levels["attention.sliding-window"], levels["tensor.missing"]) == ("warning", "error")


def test_a_note_is_raised_by_its_code(cli):
    assert cli(MODELS / "llama-chat", "--raise", "text.no-*").code == 0
    text = cli(MODELS / "llama", MODELS / "llama-chat", "--raise", "text.no-tokenizer", *OUTPUTS)
    assert text.code == 1
    for shown in (text.words, read("markdown"), read("junit")):
        assert "--raise fails on text.no-tokenizer" in shown
    assert [(each["verdict"], each["passed"]) for each in valid_json(read("json"))["reports"]] == [
        ("admitted", False),
        ("admitted", True),
    ]
    errors = [each["ruleId"] for each in valid_sarif(read("sarif"))["results"] if each["level"] == "error"]
    assert (errors, valid_junit(read("junit")).get("failures")) == (["text.no-tokenizer"], "1")
    assert cli(MODELS / "llama", "--context", 999, "--raise", "config.long-context").code == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fail-on", "targte"], "did you mean 'target'?"),
        (["--fail-on", ""], "unknown cause"),
        (["--fail-on", "text.no-tokenizer"], "--raise makes a note"),
        (["--raise", "text.no-tokeniser"], "did you mean 'text.no-tokenizer'?"),
        (["--raise", "tensor.missing"], "is no note or warning"),
        (["--exclude", "a"], "give --recursive too"),
        (["--changed", "-r"], "give one of the two"),
    ],
)
def test_wrong_usage(cli, flags, words):
    result = cli(MODELS / "llama", *flags)
    assert (result.code, result.out, words in result.err) == (2, "", True)


def test_only_new_findings_fail_and_those_that_have_gone_are_listed(cli):
    refused_for("target", "m/known"), refused_for("checkpoint", "m/mended"), refused_for("target", "m/removed")
    copy_safetensors("gemma2", "m/worse")
    assert (cli("m", *TREE, *RECORD).code, cli("m", *TREE, *AGAINST).code) == (1, 0)

    copy_safetensors("mistral", "m/known", config={"sliding_window": 5})  # another message
    copy_safetensors("llama", "m/mended")
    os.remove("m/removed/model.safetensors")
    assert cli("m", *TREE, *AGAINST).code == 0
    copy_safetensors("gemma2", "m/worse", config={"layer_types": ["sliding_attention"] * 2})  # one more layer
    text = cli("m", *TREE, *AGAINST, *OUTPUTS)
    assert text.code == 1
    for shown in (text.words, read("markdown"), " ".join(read("junit").split())):
        assert all(words in shown for words in ("refused, known", "1 new, 11 known, 3 gone", "(no longer there)"))

    document = valid_json(read("json"))
    assert [(each["verdict"], each["passed"]) for each in document["reports"]] == [
        ("refused", True),
        ("admitted", True),
        ("refused", False),
    ]
    new = [(each["code"], each["layer"]) for each in document["reports"][2]["refusals"] if not each["known"]]
    assert new == [("attention.sliding-window", 1)]
    gone = [(each["source"], each["code"], each["source_gone"]) for each in document["baseline"]["gone"]]
    assert gone == [("m/mended", "tensor.missing", False), *[("m/removed", "attention.sliding-window", True)] * 2]
    run = valid_sarif(read("sarif"))
    errors = [
        (each["baselineState"], each["properties"]["layers"]) for each in run["results"] if each["level"] == "error"
    ]
    assert (errors, run["properties"]["baseline"]) == ([("new", [1])], document["baseline"])
    assert [valid_junit(read("junit"))[0].get(count) for count in ("failures", "skipped")] == ["1", "1"]


def test_what_a_baseline_does_not_cover(cli):
    copy_safetensors("gemma2", "m/a"), put("m/b.gguf")
    cli("m", *TREE, *RECORD)
    assert cli("m", *TREE, *AGAINST).code == 2
    put("other.toml", 'extends = "minimal"')
    assert (cli("m/a", "-t", "minimal", *AGAINST).code, cli("m/a", "-t", "other.toml", *AGAINST).code) == (0, 1)
    assert cli("m/a", "-t", "minimal", *AGAINST, "--strict", "--context", 999).code == 1

    put("m/a/model.safetensors")
    for flags in ([], ["--exclude", "a"]):  # what could not be looked at has not gone
        baseline = cli("m", *TREE, *AGAINST, *flags, "--format", "json").json["baseline"]
        assert (baseline["gone"], baseline["not_checked"]) == ([], 9)


def test_a_second_finding_with_the_same_code_and_key_is_new(cli):
    put("small.toml", 'extends = "builtin"\n[multiples]\nvocabulary = 7')
    line = MODELS / "llama", "-t", "small.toml"
    cli(*line, *RECORD)
    document = json.loads(Path("base.json").read_text())
    put("small.toml", 'extends = "builtin"\n[multiples]\nvocabulary = 7\nhidden_size = 7')
    refusals = cli(*line, *AGAINST, "--format", "json").json["refusals"]
    assert {(each["code"], each["key"]) for each in refusals} == {("limit.multiple", None)}
    assert [each["message"] for each in refusals if each["known"]] == [document["refusals"][0]["message"]]


def test_a_refusal_of_several_layers_is_new_in_another_layer(cli):
    def compared(layers):
        report = Report("m", "t", (Program("why", code="llamacpp.drift", layers=layers),))
        return compare(read_baseline("base.json"), [report], lambda source: ()).known["m", "t"]

    put("base.json", Report("m", "t", (Program("why", code="llamacpp.drift", layers=(0, 2)),)).to_dict())
    assert [len(compared(layers)) for layers in ((0, 2), (2,), (0, 1, 2))] == [1, 1, 0]


def test_a_checkpoint_is_the_same_by_any_of_its_files(cli, tmp_path):
    shards, parts = sharded("m/a", "mistral"), split_gguf("m/b/tiny.gguf")
    put_gguf("m/c/tiny.gguf")
    small = "--memory", "1KiB"
    assert cli(shards[1], parts[1], "./m/c/", *small, *RECORD).code == 1
    assert [cli(*line, *small, *AGAINST).code for line in (["m", "-r"], [tmp_path / "m/a"], ["m/b"])] == [0, 0, 0]


@pytest.mark.parametrize("recorded", [["old", "-r"], ["old/a/x", "old/b"]], ids=["tree", "named"])
def test_a_registry_may_move(cli, tmp_path, monkeypatch, recorded):
    refused_for("target", "old/a/x"), refused_for("checkpoint", "old/b")
    cli(*recorded, "-t", "minimal", *RECORD)
    shutil.copytree("old", "mnt/new")
    moved = cli(tmp_path / "mnt/new", *TREE, *AGAINST)
    assert (moved.code, "moved here from old" in moved.words, "0 new, 3 known, 0 gone" in moved.words) == (
        0,
        True,
        True,
    )
    assert cli("old/a", *TREE, *AGAINST).code == 0

    refused_for("checkpoint", "old/team/b")  # a namesake, while the baseline's is still there
    assert [cli(*line, *AGAINST).code for line in (["old/team", *TREE], ["old/team/b", "-t", "minimal"])] == [1, 1]

    shutil.rmtree("old")
    assert cli("mnt/new/a/x", "mnt/new/b", "-t", "minimal", *AGAINST).code == 0
    monkeypatch.chdir("mnt/new")
    assert cli(".", *TREE, "--baseline", "../../base.json").code == 0
    os.rename("a", "c")
    assert cli(".", *TREE, "--baseline", "../../base.json").code == 1


@pytest.mark.parametrize("name", ["report.json", "reports.json"])
@pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)
def test_a_report_of_a_release_is_a_baseline(cli, monkeypatch, stored, name):
    copy_safetensors("gemma2", "m/gemma2"), copy_safetensors("llama", "m/llama")
    flags = "-t", "minimal", "--baseline", stored / name, "--isolated"
    assert "0 new, 9 known, 0 gone" in cli("m", "-r", *flags).words
    monkeypatch.chdir(MODELS.parents[1])
    assert [cli(f"fixtures/models/{model}", *flags).code for model in ("gemma2", "mistral")] == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_windows_saves_it(cli, encoding):
    line = MODELS / "gemma2", "-t", "minimal"
    put("base.json", cli(*line, "--format", "json").out.replace("\n", "\r\n").encode(encoding))
    assert cli(*line, *AGAINST).code == 0


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "cannot be read: no such file"),
        ("", "is empty"),
        ("<testsuites/>", "is not a JSON object"),
        ('{"schema": 1, "rep', "is not valid JSON"),
        ('{"a":' * 100_000, "is not valid JSON"),
        ({"runs": []}, "is SARIF"),
        ({"schema": 2}, "has schema 2"),
        ({"model_type": "llama"}, "lacks 'schema'"),
        ({"schema": 1, "verdict": "same", "a": "x"}, "lacks 'source'"),
        ({"schema": 1, "reports": [3]}, "wrong type"),
        ({"schema": 1, "verdict": "refused", "source": "s", "target": "t", "refusals": [{"code": []}]}, "wrong type"),
    ],
    ids=range(11),
)
def test_a_bad_baseline_names_its_cause(cli, data, words):
    if data is not None:
        put("base.json", data)
    result = cli(MODELS / "llama", *AGAINST)
    assert (result.code, result.out, "the baseline base.json" in result.err, words in result.err) == (2, "", True, True)


def test_a_baseline_is_replaced_only_when_asked(cli):
    put("pyproject.toml", '[tool.enginecheck]\nbaseline = "base.json"\ntarget = "minimal"')
    assert cli(MODELS / "gemma2", "--no-baseline", *RECORD).code == 1
    before = Path("base.json").read_bytes()
    assert (cli(MODELS / "gemma2").code, cli(MODELS / "mistral", *RECORD).code) == (0, 2)
    assert Path("base.json").read_bytes() == before


def test_an_ignore_that_matched_nothing_is_noted(cli):
    flags = "--context", 999, "--strict", "--ignore", "config.long-*", "--ignore", "tpyo"
    text = cli(MODELS / "llama", *flags, *OUTPUTS)
    assert (text.code, valid_json(read("json"))["unmatched_ignores"]) == (0, ["tpyo"])
    assert valid_sarif(read("sarif"))["properties"]["unmatched_ignores"] == ["tpyo"]
    for shown in (text.words, read("markdown").replace("`", ""), read("junit")):
        assert "--ignore tpyo matched nothing" in shown
    assert "matched nothing" not in cli("absent", *flags).words


def test_a_change_from_the_base_that_is_meant_is_waived(cli):
    tuned = copy_safetensors("llama-chat", "tuned")
    put(tuned / "chat_template.jinja", "New. " + (tuned / "chat_template.jinja").read_text())
    line = tuned, "--base", MODELS / "llama-chat"
    assert "--ignore diff.chat-template" in cli(*line).words
    codes = {
        name: cli(*line, "--ignore", name).code for name in ("diff.chat-template", "chat_template", "*", "diff.rope")
    }
    assert codes == {"diff.chat-template": 0, "chat_template": 0, "*": 1, "diff.rope": 1}

    put(tuned / "config.json", json.loads((tuned / "config.json").read_text()) | {"rms_norm_eps": 0.5})
    report = cli(*line, "--ignore", "diff.chat-template", "--format", "json").json
    assert [[each["key"] for each in report[name]] for name in ("refusals", "waived")] == [
        ["rms_norm_eps"],
        ["chat_template"],
    ]
    broken = refused_for("checkpoint", "broken")
    assert cli(MODELS / "llama", "--base", broken, "--ignore", "diff.fault", "--ignore", "model.norm.weight").code == 1
