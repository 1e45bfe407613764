"""`targets measure` writes a target, and resumes."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from enginecheck import EngineError, load_target
from enginecheck.checks import measuring
from tests.cli.conftest import cli  # noqa: F401

COMMAND = ("targets", "measure", "--engine", "mlx", "-o", "new.toml", "--family", "glm", "--family", "arcee")


@pytest.fixture
def engine(planted, monkeypatch):
    def reading(config):
        engine.seen.append(config["model_type"])
        if config["model_type"] == engine.crashes_at:
            raise EngineError("mlx-lm was killed")
        return config

    engine = planted(reading)
    engine.seen, engine.crashes_at, engine.version = [], "glm", "9.0"
    process = SimpleNamespace(ask=lambda: {"version": engine.version, "device": "cpu"})
    monkeypatch.setattr(measuring, "EngineProcess", lambda *_: nullcontext(process))
    monkeypatch.setattr(measuring, "MeasuredEngine", lambda *_: engine)
    return engine


def test_an_interrupted_run_resumes(cli, engine, tmp_path):  # noqa: F811
    first = cli(*COMMAND)
    assert first.code == 2 and "was killed" in first.err and not (tmp_path / "new.toml").exists()
    with (tmp_path / "new.toml.partial").open("a") as file:
        file.write('["families.glm", {"rea')
    engine.version = "9.1"
    assert "is not from" in cli(*COMMAND).err
    engine.seen, engine.crashes_at, engine.version = [], None, "9.0"
    assert cli(*COMMAND).out == "Wrote new.toml for mlx-lm 9.0. Families: 2 measured, 0 that it lacks, 0 unknown.\n"
    assert set(engine.seen) == {"glm"} and not (tmp_path / "new.toml.partial").exists()
    target = load_target(tmp_path / "new.toml")
    assert (target.name, target.runtime, target.tasks) == ("new", "mlx", {"generate"})
    assert target.measured.formats == ("F32", "F16", "BF16")
    assert set(target.families) == {"families.arcee", "families.glm"}
    assert "--force" in cli(*COMMAND).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--engine", "vlm", "-o", "a.toml"), "did you mean 'vllm'"),
        (("--engine", "mlx", "-o", "a.toml", "--family", "lama"), "did you mean 'llama'"),
        (("--engine", "mlx", "-o", "absent/a.toml"), "absent"),
    ],
)
def test_a_bad_argument_is_named_before_anything_runs(cli, engine, arguments, words):  # noqa: F811
    result = cli("targets", "measure", *arguments)
    assert result.code == 2 and words in result.err and not engine.seen


def test_add_keeps_the_tables_of_the_same_version(cli, engine, tmp_path):  # noqa: F811
    engine.crashes_at, file = None, tmp_path / "new.toml"
    assert cli(*COMMAND[:-2]).code == 0
    before, engine.seen, engine.version = load_target(file), [], "9.1"
    assert "was not measured on mlx-lm 9.1" in cli(*COMMAND, "--add").err
    engine.version = "9.0"
    assert cli(*COMMAND, "--add").code == 0 and set(engine.seen) == {"arcee"}
    after = load_target(file)
    assert (after.measured, after.families["families.glm"]) == (before.measured, before.families["families.glm"])
    file.write_text(file.read_text() + "\n[limits]\ncontext = 8\n")
    assert "would lose the edits" in cli(*COMMAND, "--add").err
