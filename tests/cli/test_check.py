import shutil
import time

import numpy as np
import pytest

from enginecheck import __version__
from enginecheck.cli import progress
from enginecheck.refusals.formats.wording import layers_in_words
from tests.cli.documents import valid_junit, valid_sarif
from tests.loader.server import serving
from tests.support import MODELS, REMOVE, copy_safetensors, fixture

LLAMA, GEMMA = MODELS / "llama", MODELS / "gemma2"


@pytest.mark.parametrize(
    ("arguments", "code", "verdict"),
    [([LLAMA], 0, "admitted"), ([GEMMA, "--target", "minimal"], 1, "refused"), (["absent.gguf"], 2, "unreadable")],
)
def test_verdicts(cli, arguments, code, verdict):
    text, data = cli(*arguments), cli("check", "--format", "json", *arguments)
    assert (text.code, data.code, data.json["verdict"], data.json["passed"]) == (code, code, verdict, code == 0)
    assert text.out.split()[1] == verdict
    assert max(map(len, text.out.splitlines())) <= 80
    assert "\x1b" not in text.out


def test_text_groups_layers_and_json_does_not(cli):
    text = cli(GEMMA, "--target", "minimal").words
    assert text.count("GELU (tanh) where every layer") == 1
    assert "a sliding window of 7 where layer 0" in text
    assert "Not checked: weight values (--deep)." in text
    refusals = cli(GEMMA, "--target", "minimal", "--format", "json").json["refusals"]
    assert {each["kind"] for each in refusals} == {"Attention", "Ffn", "Norm", "EmbeddingScale", "LogitSoftcap"}
    assert [each["layer"] for each in refusals if each["kind"] == "Ffn"] == [0, 1]


@pytest.mark.parametrize(
    ("layers", "total", "words"),
    [
        (range(26), 26, "every layer"),
        (range(0, 26, 2), 26, "layers 0, 2, … 24"),
        (range(3, 61), 61, "layers 3–60"),
        ([0, 1, 5], 8, "layers 0, 1, 5"),
        ([layer for layer in range(48) if layer % 4 != 3], 48, "every layer but 3, 7, … 47"),
    ],
)
def test_layers_in_words(layers, total, words):
    assert layers_in_words(list(layers), total) == words


def test_a_long_name_is_whole_and_a_waiver_shows(cli):
    name = "model.extra-part." + "x" * 90 + ".weight"
    folder = copy_safetensors("llama", "model", tensors={name: np.ones(2, np.float32)})
    refused, waived = cli(folder), cli(folder, "--ignore", "model.extra*")
    assert (refused.code, waived.code) == (1, 0)
    assert name in refused.out
    assert f"Waived UnreadTensor: {name}" in waived.words
    run = valid_sarif(cli(folder, "--ignore", name, "--format", "sarif").out)
    results = run["results"]
    assert "tensor.unread" not in [each["ruleId"] for each in results]
    assert [each["code"] for each in run["properties"]["verdicts"][0]["waived"]] == ["tensor.unread"]
    assert results[0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "model"


def test_a_missing_unit_cannot_be_waived(cli):
    result = cli(GEMMA, "--target", "minimal", "--ignore", "head.softcap", "--ignore", "*")
    assert result.code == 1
    assert "--ignore head.softcap leaves a refusal" in result.err


def test_every_format_says_that_strict_failed(cli):
    warned = LLAMA, "--context", 100_000
    assert cli(*warned).code == cli(*warned, "--strict", "--ignore", "config.long-context").code == 0
    results = {
        name: cli(*warned, "--strict", "--format", name) for name in ("text", "json", "sarif", "junit", "markdown")
    }
    assert {result.code for result in results.values()} == {1}
    assert "--strict fails on 1 warning." in results["text"].out
    assert "--strict fails on 1 warning." in results["markdown"].out
    assert [results["json"].json[key] for key in ("verdict", "strict", "passed")] == ["admitted", True, False]
    sarif = valid_sarif(results["sarif"].out)
    assert [each["ruleId"] for each in sarif["results"] if each["level"] == "error"] == ["config.long-context"]
    assert valid_junit(results["junit"].out).find(".//failure").get("type") == "strict"


def test_matrix(cli, tmp_path):
    broken = copy_safetensors("qwen2", "broken", tensors={"model.norm.weight": REMOVE})
    sources = [MODELS / "llama-bias", "absent", MODELS / "qwen2", LLAMA, broken]
    outputs = "-o", "json=r.json", "-o", "junit=r.xml", "-o", "sarif=r.sarif"
    text = cli(*sources, "--target", "minimal", "--target", "builtin", *outputs)
    assert text.code == 2
    assert "✗ 4,2 ✗ 4 broken" in text.words
    assert "4 MissingTensor: model.norm.weight [tensor.missing]" in text.words
    assert "attention.bias 1 1 3 ffn.bias 0 2 1" in text.words
    data = cli(*sources, "--target", "minimal", "--target", "builtin", "--jobs", 3, "--format", "json")
    assert data.out == (tmp_path / "r.json").read_text()
    assert "".join(report["verdict"][0] for report in data.json["reports"]) == "rauuraaarr"
    assert data.json["missing_features"]["minimal"][0]["unlocks"] == [str(MODELS / "qwen2")]
    suites = valid_junit((tmp_path / "r.xml").read_text())
    assert [[each.get(key) for key in ("tests", "failures", "errors")] for each in suites] == [list("531"), list("511")]
    assert valid_sarif((tmp_path / "r.sarif").read_text())["invocations"][0]["exitCode"] == 2


def test_a_folder_of_ggufs_and_two_targets_of_one_name(cli, tmp_path):
    for name in ("llama", "gemma2"):
        shutil.copy(fixture(name, "gguf"), f"{name}.gguf")
    (tmp_path / "ours.toml").write_text('name = "builtin"\nextends = "minimal"')
    reports = cli(".", "--target", "builtin", "--target", "ours.toml", "--format", "json").json["reports"]
    assert [(each["source"], each["target"], each["passed"]) for each in reports] == [
        ("./gemma2.gguf", "builtin", True),
        ("./gemma2.gguf", "ours.toml", False),
        ("./llama.gguf", "builtin", True),
        ("./llama.gguf", "ours.toml", True),
    ]


def test_options_reach_the_library(cli):
    folder = copy_safetensors("llama", "nan", tensors={"model.norm.weight": np.full(32, np.nan, np.float32)})

    def kinds(*options):
        return [each["kind"] for each in cli(folder, *options, "--format", "json").json["refusals"]]

    assert (kinds(), kinds("--deep"), kinds("--memory", "1KiB")) == ([], ["Values"], ["Limit"])
    assert "Shape" in kinds("--config", MODELS / "llama-bias" / "config.json")
    assert "Program" in kinds("--base", MODELS / "llama-yarn")
    assert "only the config was seen" in cli(folder / "config.json", "--config-only").words


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a checkpoint"),
        ([LLAMA, "--target", "nowhere"], "there is no target 'nowhere'"),
        ([LLAMA, "--format", "yaml"], "--format must be one of"),
        ([LLAMA, "--memory", "lots"], "'lots' is no size"),
        ([LLAMA, "--context", "0"], "--context"),
        ([LLAMA, "--deep", "--config-only"], "--deep reads the weights"),
        ([LLAMA, "-o", "absent/report"], "no file in a folder that exists"),
        ([LLAMA, "-o", "model.gguf"], "in place of a checkpoint's file"),
    ],
)
def test_wrong_usage(cli, arguments, message):
    result = cli(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_numbers_on_the_command_line(cli):
    assert cli(LLAMA, "--context", "8.0", "--format", "json").json["model"]["context"] == 8
    for arguments, message in [
        ((LLAMA, "--context", "8.5"), "'8.5' is not a valid integer."),
        ((LLAMA, "--jobs", "0"), "0 is not in the range x>=1"),
        (("fix", LLAMA, "--dry-run", "--minutes", "nan"), "'nan' is not a valid number."),
    ]:
        result = cli(*arguments)
        assert (result.code, message in result.err) == (2, True)


def test_version_and_a_mistyped_command(cli):
    assert cli("--version")[:2] == (0, f"enginecheck {__version__}\n")
    assert "did you mean `enginecheck inspect`" in cli("inspct", LLAMA).err


@pytest.mark.parametrize("place", ["enginecheck.checks.batch.examine_fully", "enginecheck.cli.reporting.render"])
@pytest.mark.parametrize(
    ("error", "code"), [(EOFError("odd"), 2), (BrokenPipeError("odd"), 2), (KeyboardInterrupt, 130)]
)
def test_an_unexpected_exception_is_no_verdict(cli, monkeypatch, place, error, code):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(place, fail)
    result = cli(LLAMA, "--format", "json")
    assert result.code == code
    assert code == 130 or "Error: odd (in test_check.py" in result.out + result.err


def test_a_url_is_reported_without_its_secrets(cli):
    with serving(LLAMA) as server:
        result = cli(f"{server.url}/model.gguf?sig=secret".replace("//", "//me:secret@"), "--format", "json")
    assert (result.code, result.json["source"]) == (0, f"{server.url}/model.gguf")
    assert "secret" not in result.out + result.err


def test_a_log_gets_progress_in_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_PACE", (0.01, 0.01))
    seen = ""
    with progress.Meter("Checking") as meter:
        meter("Downloading \x1b.gguf", 1, 4)
        for _ in range(1000):
            time.sleep(0.01)
            if "%" in (seen := seen + capsys.readouterr().err):
                break
    assert "Downloading \\x1b.gguf: 25%\n" in seen
