import pytest

import enginecheck
from tests.support import MODELS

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
