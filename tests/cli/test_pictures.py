"""Vision-language models on the command line."""

import json

import enginecheck
from fixtures.towers.cases import picture
from tests.engine.vision.support import TOWERS

MODEL = str(TOWERS / "idefics3")


def test_run_with_pictures(cli, tmp_path):
    files = [tmp_path / "a.png", tmp_path / "b.png"]
    for seed, file in enumerate(files):
        picture(20, 30, seed).save(file)
    with enginecheck.load(MODEL) as engine:
        want = "".join(engine.generate("a cat", 9, images=files))
    result = cli("run", MODEL, "a cat", "--image", files[0], "--image", files[1], "--max-tokens", 9)
    assert (result.code, result.out.rstrip("\n")) == (0, want.rstrip("\n"))
    result = cli("run", MODEL, "a cat", "--image", tmp_path / "absent.png")
    assert result.code == 2 and "absent.png" in result.err
    result = cli("run", MODEL, "a cat", "--image", files[0], "--text-only")
    assert result.code == 2 and "cannot take a picture" in result.err


def test_the_headline_names_a_tower_that_is_not_checked(cli, tmp_path):
    assert "tower" not in cli(MODEL).out
    for flags in (["--text-only"], ["-t", "minimal"]):
        assert "vision tower not checked" in cli(MODEL, *flags).out.strip().partition("\n\n")[0]
    (tmp_path / "pyproject.toml").write_text("[tool.enginecheck]\ntext-only = true\n")
    assert json.loads(cli(MODEL, "--format", "json").out)["unchecked_parts"] == ["vision tower"]
    assert "tower" not in cli(MODEL, "--no-text-only").out


def test_inspect_shows_the_tower(cli):
    assert "2 × 2 patches joined → projection to 32" in cli("inspect", MODEL).out
    stages = json.loads(cli("inspect", MODEL, "--format", "json").out)["parts"]["vision tower"]
    assert [stage["layers"] for stage in stages] == [[], [0, 1], []]
