import io
import json
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest

import enginecheck
from enginecheck.checks.judging import judge
from enginecheck.examine.headers import examine
from enginecheck.lowering.target import shipped
from tests.support import MODELS, REMOVE, copy_safetensors, fixture

CHAT = MODELS / "llama-chat"
VISION = MODELS.parent / "vision"
REPLIES = json.loads((CHAT / "replies.json").read_text())
QUESTION = REPLIES["chat"]["messages"][0]["content"]


def test_run_gives_transformers_replies(cli, monkeypatch):
    result = cli("run", CHAT, QUESTION, "--backend", "numpy")
    assert result[:2] == (0, REPLIES["chat"]["reply"] + "\n")
    assert result.err.startswith("backend: numpy")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(REPLIES["plain"]["prompt"].encode() + b"\n")))
    assert cli("run", CHAT, "-", "--raw", "--threads", 1).out == REPLIES["plain"]["reply"] + "\n"
    assert cli("run", CHAT, QUESTION, "--max-tokens", 2).out == REPLIES["chat"]["reply"][:2] + "\n"


def test_run_samples_as_the_library_does(cli):
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
    with enginecheck.load(CHAT) as engine:
        want = "".join(engine.generate(messages, 8, 2.0, 5, top_k=9, top_p=0.9))
    options = "--temperature", 2, "--seed", 5, "--top-k", 9, "--top-p", 0.9, "--max-tokens", 8
    assert cli("run", CHAT, "Hi", "--system", "Be", *options).out == want + "\n"


def test_run_classifies_an_image(cli):
    with enginecheck.load(VISION / "vit") as engine:
        shares = np.exp(engine.classify(engine.preprocess(VISION / "photo.png"))[0])
        best = sorted(zip(shares / shares.sum(), engine.labels, strict=True), reverse=True)[:2]
    result = cli("run", VISION / "vit", VISION / "photo.png", "--top", 2)
    assert (result.code, result.words) == (0, " ".join(f"{share:.1%} {label}" for share, label in best))
    assert cli("inspect", VISION / "vit", "--format", "json").json["stages"]


def test_run_says_why_it_is_on_numpy(cli, monkeypatch):
    monkeypatch.setattr("enginecheck.engine.backends.native.library.load", lambda: "no compiler was found")
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert (
        "running on NumPy, which is slower than the native backend: no compiler was found" in cli("run", CHAT, "Hi").err
    )
    assert cli("run", CHAT, "Hi", "--backend", "native").code == 2


def test_generated_text_cannot_act_on_a_terminal(cli, monkeypatch):
    monkeypatch.setattr("enginecheck.Engine.generate", lambda *_, **__: iter(["a\x1b", "[2J\tb\n"]))
    assert cli("run", CHAT, "Hi").out == "a\x1b[2J\tb\n"
    monkeypatch.setattr("enginecheck.cli.run.is_terminal", lambda: True)
    assert cli("run", CHAT, "Hi").out == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([MODELS / "gemma2", "Hi", "--target", "minimal"], 1, "LogitSoftcap"),
        ([VISION / "vit", "absent.png"], 2, "absent.png"),
        ([VISION / "vit-bare", VISION / "photo.png"], 2, "no preprocessor_config.json"),
        (["absent", "Hi"], 2, "absent cannot be read"),
        ([MODELS / "llama", "Hi"], 2, "tokenizer"),
        ([CHAT, "Hi", "--context", 2], 2, "the context has room for 2"),
        ([CHAT, "Hi", "--temperature", -1], 2, "temperature"),
        ([CHAT, "Hi", "--raw", "--system", "Be"], 2, "--system needs the chat template"),
    ],
)
def test_run_fails_clearly(cli, arguments, code, message):
    result = cli("run", *arguments)
    assert result[:2] == (code, "")
    assert message in result.err
    assert "internal" not in result.err


def test_inspect(cli):
    def layers(name):
        return [stage["layers"] for stage in cli("inspect", MODELS / name, "--format", "json").json["stages"]]

    assert (layers("llama"), layers("gemma2")) == ([[], [0, 1], [], []], [[], [0], [1], [], []])
    result = cli("inspect", copy_safetensors("gemma2", "broken", tensors={"model.norm.weight": REMOVE}))
    assert result.code == 0
    for part in ("family gemma2", "BF16", "a sliding window of 7", "MissingTensor model.norm.weight"):
        assert part in result.words
    assert cli("inspect", "absent").code == cli("inspect", "absent", "--format", "json").code == 2
    assert "refused" in cli("inspect", copy_safetensors("llama", "odd", config={"model_type": "odd"})).out


def test_targets_are_listed_and_shown(cli, tmp_path):
    assert cli("targets").out == cli("targets", "list").out
    for name in shipped():
        assert f"\n{name} " in "\n" + cli("targets").out
        (tmp_path / "copy.toml").write_text(cli("targets", "show", name).out)
        assert enginecheck.load_target("copy.toml") == enginecheck.load_target(name)


def test_a_new_target_admits_its_checkpoints_and_has_nothing_to_spare(cli):
    sources = fixture("gemma2"), fixture("deepseek_v3"), fixture("llama-q8_0", "gguf"), VISION / "vit"
    assert cli("targets", "new", "--from", *sources, "-o", "ours.toml", "--limits").code == 0
    target, examined = enginecheck.load_target("ours.toml"), [examine(source) for source in sources]
    smaller = [replace(target, features=target.features - {code}) for code in target.features]
    smaller += [replace(target, limits=target.limits | {name: most - 1}) for name, most in target.limits.items()]
    for role, names in target.formats.items():
        smaller += [replace(target, formats=target.formats | {role: names - {name}}) for name in names]
    assert all(judge(each, target).admitted for each in examined)
    assert [less for less in smaller if all(judge(each, less).admitted for each in examined)] == []


def test_a_new_target_replaces_nothing_and_admits_no_fault(cli, tmp_path):
    file, name = tmp_path / "ours.toml", 'a"\\\n\x7f😀'
    file.write_text("mine")
    command = "targets", "new", "-o", file, "--name", name, "--from"
    assert cli(*command, CHAT).code == 2
    integers = copy_safetensors("llama", "integers", tensors={"lm_head.weight": np.zeros((72, 32), np.int32)})
    assert cli(*command, CHAT, integers, "--force").code == 1
    assert file.read_text() == "mine"
    assert cli(*command, CHAT, "--force").code == 0
    assert tomllib.loads(file.read_text("utf-8"))["name"] == name


def test_explain(cli):
    assert "A query sees only the latest keys." in cli("explain", "attention.sliding-window").words
    assert "head.softcap" in cli("explain", "LogitSoftcap").out
    assert "tensor.missing" not in cli("explain", "Attention").out
    assert "tensor.missing" in cli("explain").out
    for near in ("sliding_window", "atention.sliding-windw"):
        result = cli("explain", near)
        assert result.code == 2
        assert "did you mean attention.sliding-window" in result.err


@pytest.mark.parametrize("command", [["check"], ["inspect"], ["verify"], ["fix", "--dry-run"], ["diff", CHAT]])
def test_the_json_of_a_failure_has_its_error_code(cli, tmp_path, command):
    (tmp_path / "cut.gguf").write_bytes(fixture("llama", "gguf").read_bytes()[:-1000])
    for source in ("./absent", "cut.gguf"):
        with pytest.raises(enginecheck.CheckpointError) as raised:
            enginecheck.check(source)
        result = cli(*command, source, "--format", "json")
        assert (result.code, json.loads(result.out)["error_code"]) == (2, raised.value.code)
