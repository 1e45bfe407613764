"""The width and colour of what is printed, in a pipe and in a terminal."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import MODELS, REMOVE, copy_safetensors

REFUSED = ["gemma2", "--target", "minimal"]
ABSENT = "./no folder/has a name/" + "with so many words " * 3 + "in it"


@pytest.fixture(autouse=True)
def models(tmp_path):
    for name in ("gemma2", "mistral"):
        shutil.copytree(MODELS / name, tmp_path / name)


def longest(text):
    return max(map(len, text.splitlines()))


@pytest.mark.parametrize(
    "arguments",
    [
        REFUSED,
        ["gemma2", "mistral", "./absent", "-t", "minimal"],
        ["inspect", "gemma2"],
        ["diff", "gemma2", ABSENT],
        ["fix", *REFUSED, "--dry-run"],
        ["explain", "attention.sliding-window"],
        ["targets"],
        ["--help"],
        ["targets", "new", "--help"],
        ["--jobs", "a number written out in so many words that it fills a line"],
    ],
    ids=lambda arguments: " ".join(arguments)[:30],
)
def test_columns_sets_the_width_in_a_pipe(cli, monkeypatch, arguments):
    texts = []
    for columns in (72, 150):
        monkeypatch.setenv("COLUMNS", str(columns))
        result = cli(*arguments)
        texts.append(result.out + result.err)
    narrow, wide = texts
    assert longest(narrow) <= 72 < 80 < longest(wide) <= 150
    assert not narrow.endswith("\n\n")


@pytest.mark.parametrize("columns", ["", "0", "-5", "wide"])
def test_a_pipe_has_80_columns_and_errors_in_one_line(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    assert 70 < longest(cli(*REFUSED).out) <= 80
    assert cli("diff", "gemma2", ABSENT).err.count("\n") == 1


def test_a_saved_report_does_not_depend_on_columns(cli, monkeypatch, tmp_path):
    printed = cli(*REFUSED).out
    monkeypatch.setenv("COLUMNS", "150")
    cli(*REFUSED, "-o", "report.txt")
    assert (tmp_path / "report.txt").read_text("utf-8") == printed


def in_terminal(arguments, columns, **environment):
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, columns))
    inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "NO_COLOR")}
    command, shown = [sys.executable, "-m", "enginecheck", *arguments], b""
    with subprocess.Popen(
        command, stdout=terminal, env=inherited | {"TERM": "xterm", "PYTHONUTF8": "1", **environment}
    ):
        os.close(terminal)
        with suppress(OSError):  # Linux ends a terminal's output with EIO
            while data := os.read(screen, 1 << 16):
                shown += data
    os.close(screen)
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("columns", "environment", "width"), [(100, {}, 100), (100, {"COLUMNS": "70"}, 70)])
def test_a_terminal_gets_the_same_report_in_colour(cli, monkeypatch, columns, environment, width):
    shown = in_terminal(REFUSED, columns, **environment)
    assert shown.startswith("\x1b[1;31m✗ refused\x1b[0m")
    monkeypatch.setenv("COLUMNS", str(width))
    assert re.sub(r"\x1b\[[\d;]*m", "", shown) == cli(*REFUSED).out


def test_targets_new_prints_a_remedy_once(cli, tmp_path):
    for name in ("one", "two"):
        copy_safetensors("llama", tmp_path / name, tensors={"lm_head.weight": REMOVE})
    remedy = cli("one", "--format", "json").json["refusals"][0]["remedy"]
    result = cli("targets", "new", "--from", "one", "two")
    assert (result.code, " ".join(result.err.split()).count(remedy), result.err.count("as above")) == (1, 1, 1)
