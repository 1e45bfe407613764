import pytest

import enginecheck
from enginecheck.cli.globs import matches, names_of
from tests.cli.registries import adapter, put
from tests.support import MODELS, copy_safetensors

GEMMA = MODELS / "gemma2"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_table_gives_defaults_and_flags_override_them(cli, tmp_path, monkeypatch, encoding):
    table = '[tool.enginecheck]\ntarget = "ours.toml"\nformat = "json"\nstrict = true\ncontext = 9999\ndeep = true'
    (tmp_path / "pyproject.toml").write_text(table, encoding)
    (tmp_path / "ours.toml").write_text('extends = "builtin"')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir("below")
    result = cli(GEMMA)
    assert (result.code, result.json["target"], result.json["model"]["context"]) == (1, "ours", 9999)
    assert cli(GEMMA, "--no-strict").code == cli(GEMMA, "--isolated").code == 0
    assert cli(GEMMA, "--context", 8, "--config-only").code == 0
    assert cli(GEMMA, "--target", "minimal").json["target"] == "minimal"
    assert enginecheck.check(GEMMA).target == "builtin"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stirct = true", "did you mean 'strict'?"),
        ('strict = "no"', "must be true or false"),
        ("context = true", "must be a whole number"),
        ("target = []", "must be a target or a list"),
        ('ignore = "a"', "must be a list"),
        ('memory = "lots"', "is no size"),
        ("format = [1]", "must be one of"),
        ("strict", "line 2"),
    ],
)
def test_a_bad_table_names_its_file_and_fault(cli, tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.enginecheck]\n{line}\n")
    result = cli(GEMMA)
    assert result[:2] == (2, "")
    assert message in result.err
    assert "pyproject.toml" in result.err


def test_another_tools_broken_file_is_left_alone(cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.other")
    assert cli(GEMMA).code == 0


@pytest.mark.parametrize("name", ["pyproject.toml", "ours.toml"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("# enginecheck\n# café".encode("cp1252"), "line 2 is not valid UTF-8; save the file as UTF-8"),
        (b"# enginecheck\n[a", "is not valid TOML"),
        ("# enginecheck\r\na =\xa01".encode(), "(at line 2, column 4), where it has '\\xa0'"),
        ("a = “enginecheck”".encode(), "where it has '“'"),
        (b"enginecheck = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (1 << 20) + b"\n", "larger than"),
    ],
    ids=["encoding", "syntax", "no-break space", "curly quotes", "depth", "size"],
)
def test_both_kinds_of_file_are_read_alike(cli, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    result = cli(GEMMA, "--target", "ours.toml")
    assert (result.code, name in result.err, message in result.err) == (2, True, True)


PER_PATH = """
[tool.enginecheck]
recursive = true
format = "json"
context = 32
ignore = ["config.long-context"]
exclude = ["**/old"]

[tool.enginecheck.per-path."models/edge/**"]
target = ["minimal", "builtin"]
memory = "1KiB"
sessions = 2
fail-on = ["checkpoint"]

[tool.enginecheck.per-path."{tuned,long}-*"]
context = 999
strict = true

[tool.enginecheck.per-path."tuned-*"]
base = "models/base"
ignore = ["diff.epsilon"]

[tool.enginecheck.per-path."models/base/"]
adapter = "lora"
raise = ["text.no-tokenizer"]

[tool.enginecheck.per-path."modles/*"]
deep = true
"""


@pytest.mark.parametrize(("start", "root"), [(".", "models"), ("models/edge", "..")])
def test_settings_by_path(cli, tmp_path, monkeypatch, start, root):
    (tmp_path / "pyproject.toml").write_text(PER_PATH)
    for name in ("base", "edge/a/b", "long-1", "old/x"):
        copy_safetensors("llama", f"models/{name}")
    copy_safetensors("llama", "models/tuned-1", config={"rms_norm_eps": 0.5})
    adapter("lora", "models/base")
    monkeypatch.chdir(start)
    document = cli(root).json
    found = [
        (each["source"].removeprefix(root), each["target"], each["model"]["context"], each["verdict"], each["passed"])
        for each in document["reports"]
    ]
    assert found == [
        ("/base", "builtin", 32, "admitted", False),
        ("/edge/a/b", "minimal", 32, "refused", True),
        ("/edge/a/b", "builtin", 32, "refused", True),
        ("/long-1", "builtin", 999, "admitted", True),
        ("/tuned-1", "builtin", 999, "admitted", True),
    ]
    assert "adapter.given" in [each["code"] for each in document["reports"][0]["notes"]]
    assert [each["code"] for each in document["reports"][-1]["waived"]] == ["base.drift", "config.long-context"]
    assert document["unmatched_globs"] == ["modles/*"]
    assert {each["model"]["context"] for each in cli(root, "--context", 8).json["reports"]} == {8}
    assert cli(f"{root}/long-1/model.safetensors", "--no-recursive").json["model"]["context"] == 999
    assert cli("inspect", f"{root}/long-1", "--format", "json").json["model"]["context"] == 999
    assert "–" in cli(root, "--format", "text").out


def test_a_glob_starts_at_a_root_outside_the_project(cli, tmp_path, monkeypatch):
    copy_safetensors("gemma2", "registry/edge/a")
    put("project/pyproject.toml", '[tool.enginecheck.per-path."edge/*"]\ntarget = "minimal"')
    monkeypatch.chdir("project")
    assert cli(tmp_path / "registry", "-r").code == cli("../registry/", "-r").code == 1


@pytest.mark.parametrize(
    ("glob", "source", "matched"),
    [
        ("*.gguf", "a/b/c.gguf", True),
        ("a/*.gguf", "a/b/c.gguf", True),
        ("a/**/c", "a/c", True),
        ("./a", "a/b", True),
        ("./b", "a/b", False),
        ("a/b", "a/bb", False),
        ("b/c", "a/b/c", False),
        ("org/*", "hf://org/name", True),
        ("s3://bucket/chat/*", "s3://bucket/chat/7b", True),
        ("s3://bucket/chat", "s3://other/chat", False),
    ],
)
def test_globs(cli, tmp_path, glob, source, matched):
    assert matches(glob, names_of(source, str(tmp_path))) == matched


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('[tool.enginecheck.per-path."a/*"]\ntagret = "x"', "per-path.\"a/*\"] 'tagret'; did you mean 'target'?"),
        ('[tool.enginecheck.per-path."a/*"]\njobs = 2', "holds for the whole run"),
        ('[tool.enginecheck.per-path.a]\ncontext = "8k"', 'context in [tool.enginecheck.per-path."a"] must be'),
        ("[tool.enginecheck.per-path.a.gguf]\ncontext = 8", "put quotes around a glob"),
        ('[tool.enginecheck.per-path]\n"a/*" = ["x"]', "must be a table for each glob"),
        ('[tool.enginecheck]\nfail-on = ["all"]', "fail-on in [tool.enginecheck]: unknown cause 'all'"),
    ],
)
def test_bad_settings_for_a_path(cli, tmp_path, lines, message):
    (tmp_path / "pyproject.toml").write_text(lines)
    result = cli(GEMMA)
    assert (result.code, message in result.err) == (2, True)
