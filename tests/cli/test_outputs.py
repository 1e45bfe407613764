"""`--output` replaces no input, and loses no old report."""

import json
import os
import resource
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from enginecheck.cli.output import OutputError, save
from tests.repair.support import lora
from tests.support import copy_gguf, copy_safetensors, fixture

LLAMA = fixture("llama")


@pytest.fixture
def inputs(cli, tmp_path, monkeypatch):
    """Every kind of input, in the working directory. Nothing may be examined."""
    for name in ("c", "base"):
        copy_safetensors("llama-chat", tmp_path / name)
    lora(tmp_path / "lora")
    gguf = copy_gguf("llama", tmp_path).rename("M.GGUF")
    Path("blob").write_bytes(gguf.read_bytes())
    Path("notes.txt").write_text("no checkpoint")
    Path("mine.toml").write_text('extends = "builtin"')
    Path("other.json").write_bytes(Path("c/config.json").read_bytes())
    Path("soft").symlink_to("c/tokenizer.json")
    Path("hard").hardlink_to("c/tokenizer_config.json")
    Path("linked").symlink_to("c")
    Path("base/tokenizer.json").rename("stored")  # as in the hub cache
    Path("base/tokenizer.json").symlink_to("../stored")
    for place in ("cli.targets.examine", "checks.batch.examine_fully"):
        monkeypatch.setattr(f"enginecheck.{place}", lambda *_, **__: pytest.fail("a source was examined"))


@pytest.mark.parametrize(
    "line",
    [
        "M.GGUF -o M.GGUF",
        "blob -o json=./blob",
        "c -o blob",
        "notes.txt -o notes.txt",
        *(f"c -o {path}" for path in ("c/tokenizer.json", "soft", "hard", "linked/../c/tokenizer.json")),
        "linked/model.safetensors -o c/tokenizer_config.json",
        "c -o c/special_tokens_map.json",  # which is not there yet, and would be read the next time
        "M.GGUF c -o report.txt -o json=c/tokenizer.json",
        "c --config other.json -o other.json",
        "c --target mine.toml -o mine.toml",
        "c --base base -o stored",
        "c --adapter lora -o lora/adapter_config.json",
        "c -o pyproject.toml",
        "targets new --from c --force -o c/tokenizer.json",
        "c -o json=report -o sarif=./report",
    ],
)
def test_an_input_is_no_output(cli, inputs, tmp_path, line):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, result = contents(), cli(*line.split())
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("enginecheck: error: --output")
    assert contents() == before


def test_ollamas_store_is_no_output(cli, tmp_path, monkeypatch):
    manifest = tmp_path / "manifests/registry.ollama.ai/library/tiny/latest"
    template = tmp_path / "blobs" / f"sha256-{'b' * 64}"
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}"}]
    for path, text in ((manifest, json.dumps({"layers": layers})), (template, "{{ .Prompt }}")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    for path in (manifest, template):
        assert "an input of this run" in cli("ollama://tiny", "-o", path).err


@pytest.mark.parametrize("name", ["report.json", "tokenizer-report.txt", "README.md"])
def test_a_report_may_lie_beside_the_weights(cli, tmp_path, name):
    folder = copy_safetensors("llama", tmp_path / "c")
    assert [cli(folder, "-o", f"json={folder / name}").code for _ in range(2)] == [0, 0]
    assert json.loads((folder / name).read_text())["verdict"] == "admitted"


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("old", ["old", "old" * 100])
@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, link, old):
    path = report = tmp_path / "report"
    report.write_text(old)
    report.chmod(0o640)
    if link:
        link(path := tmp_path / "link", report)
    with pytest.raises(OutputError, match="cannot write"), room_for(50):
        save(str(path), "new" * 30)
    assert report.read_text() == old
    save(str(path), "new" * 30)
    assert (report.read_text(), stat.S_IMODE(report.stat().st_mode)) == ("new" * 30, 0o640)
    assert set(tmp_path.iterdir()) == {path, report}


@pytest.mark.parametrize("replace", [True, False])
def test_a_failure_leaves_no_new_file(tmp_path, replace):
    with pytest.raises(OutputError, match="cannot write"), room_for(50):
        save(str(tmp_path / "report"), "new" * 30, replace)
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_be_renamed_over(tmp_path, monkeypatch):
    def mounted(*_):
        raise OSError(16, "Device or resource busy")

    monkeypatch.setattr("os.replace", mounted)
    (tmp_path / "report").write_text("old and longer")
    save(str(tmp_path / "report"), "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_a_pipe_stays_a_pipe(cli):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert cli(LLAMA, "-o", "json=pipe").code == 0
        assert json.load(reader)["verdict"] == "admitted"
    assert Path("pipe").is_fifo()


def test_standard_output_that_goes_to_a_log(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    with open(tmp_path / "log", "a") as log:
        command = [sys.executable, "-m", "enginecheck", LLAMA, "--isolated", "-o", "json=/dev/stdout"]
        subprocess.run(command, stdout=log, check=True)
    earlier, _, rest = (tmp_path / "log").read_text().partition("\n")
    report, end = json.JSONDecoder().raw_decode(rest)
    assert (earlier, report["verdict"]) == ("earlier", "admitted")
    assert "builtin" in rest[end:]
