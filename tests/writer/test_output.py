"""Nothing is lost: the source stays, and the output appears whole or not at all."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import enginecheck
from enginecheck.cli import invoke
from enginecheck.writer import tensors, writers
from tests.repair.support import contents
from tests.support import copy_safetensors, fixture

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
MINE = ("notes.txt", "tokenize_corpus.py", "licensed_customers.csv", "my-lora.safetensors", "notice_board.csv")
MINE += ("LICENSE", "topics.model", "pytorch_model.bin", "tokenizer_notes.md")
KILLED = """import os, signal, sys, enginecheck
kill = lambda what, done, total: what == "Writing" and 2 * done > total and os.kill(os.getpid(), signal.SIGKILL)
enginecheck.fix(*sys.argv[1:], "minimal", force=True, progress=kill)"""
FULL = """import resource, sys, enginecheck.cli
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(enginecheck.cli.invoke(["fix", sys.argv[1], "-o", sys.argv[2], "--target", "minimal"]))"""


def child(code, *arguments):
    return subprocess.run([sys.executable, "-B", "-c", code, *arguments], capture_output=True, text=True, check=False)


@posix
def test_a_kill_leaves_the_old_output_and_the_next_run_clears_up(tmp_path):
    output = copy_safetensors("llama", tmp_path / "out")
    before = contents(output)
    assert child(KILLED, fixture("granite"), output).returncode == -signal.SIGKILL
    assert contents(output) == before
    assert [path for path in tmp_path.rglob("*.safetensors") if path.parent != output] == []
    enginecheck.fix(fixture("granite"), output, "minimal", force=True)
    assert list(tmp_path.iterdir()) == [output]


@posix
def test_a_full_disk_leaves_nothing(tmp_path):
    done = child(FULL, fixture("granite", "gguf"), tmp_path / "out.gguf")
    assert (done.returncode, "cannot write" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@posix
def test_two_runs_do_not_share_an_output(tmp_path):
    def second(what, done, total):
        if what == "Writing" and done == total:
            with pytest.raises(enginecheck.FixError) as caught:
                enginecheck.fix(fixture("llama"), tmp_path / "out")
            errors.append(str(caught.value))

    errors = []
    assert enginecheck.fix(fixture("llama"), tmp_path / "out", progress=second).written
    assert errors == [f"another process is writing {tmp_path / 'out'}"]


def test_an_output_that_computes_something_else_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "scaled", lambda tensor, *_: tensor)
    with pytest.raises(enginecheck.FixError, match="not kept"):
        enginecheck.fix(fixture("granite"), tmp_path / "out", "minimal")
    assert list(tmp_path.iterdir()) == []


def test_force_replaces_a_checkpoint_and_keeps_other_files(tmp_path):
    output = copy_safetensors("granite", tmp_path / "out")
    mine = dict.fromkeys(MINE, b"mine")
    for name, data in mine.items():
        (output / name).write_bytes(data)
    output.chmod(0o750)
    mode = output.stat().st_mode
    with pytest.raises(enginecheck.FixError, match="--force"):
        enginecheck.fix(fixture("llama"), output)
    enginecheck.fix(fixture("llama"), output, force=True)
    assert mine.items() <= contents(output).items()
    assert (enginecheck.check(output).model.family, output.stat().st_mode) == ("llama", mode)
    (output / "photos").mkdir()
    with pytest.raises(enginecheck.FixError, match="photos"):
        enginecheck.fix(fixture("llama"), output, force=True)


@pytest.mark.parametrize(
    "name",
    [
        *("tokenizer.json", "chat_template.jinja", "adapter_config.json", "quantize_config.json"),
        *("model-00001-of-00002.safetensors", "model.safetensors.index.json", "additional_chat_templates/tools.jinja"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_file_that_would_be_loaded_with_the_output_stops_it(name, dry_run, tmp_path):
    output = copy_safetensors("granite", tmp_path / "out")
    (output / name).parent.mkdir(exist_ok=True)
    (output / name).write_text("mine")
    before, told = contents(tmp_path), []
    with pytest.raises(enginecheck.FixError, match=name):
        enginecheck.fix(fixture("llama"), output, force=True, dry_run=dry_run, progress=lambda *each: told.append(each))
    assert (contents(tmp_path), "Writing" in [each[0] for each in told]) == (before, False)


def test_shards_are_replaced_only_if_their_index_lists_them(tmp_path):
    files = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "my-lora.safetensors"]
    (output := tmp_path / "out").mkdir()
    for name in files:
        (output / name).write_text("old")
    (output / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))
    enginecheck.fix(fixture("llama"), output, force=True)
    assert sorted(path.name for path in output.glob("m*")) == ["model.safetensors", "my-lora.safetensors"]


def test_files_are_kept_where_links_cannot_be_made(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    (output := tmp_path / "out").mkdir()
    (output / "notes.txt").write_text("mine")
    enginecheck.fix(fixture("llama"), output, force=True)
    assert ((output / "notes.txt").read_text(), list(tmp_path.iterdir())) == ("mine", [output])


def test_a_sources_private_files_are_not_copied(tmp_path):
    source = copy_safetensors("llama", tmp_path / "source")
    for name in ("tokenize_corpus.py", "licensed_customers.csv", "LICENSE-MODEL", "NOTICE.txt"):
        (source / name).write_text("text")
    enginecheck.fix(source, tmp_path / "out")
    assert {name for name, data in contents(tmp_path / "out").items() if data == b"text"} == {
        "LICENSE-MODEL",
        "NOTICE.txt",
    }


@pytest.mark.parametrize("name", ["out", ".out.partial", ".out.partial/notes.txt"])
def test_a_file_in_the_way_of_a_folder_stays(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(enginecheck.FixError, match=r"is no folder|holds something else"):
        enginecheck.fix(fixture("llama"), tmp_path / "out", force=True)
    assert contents(tmp_path) == {str(Path(name)): b"mine"}


def test_a_folder_that_a_killed_run_moved_aside_is_not_deleted(tmp_path):
    for folder in (".out.partial/old", ".out.partial/new", "out"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".out.partial/old/notes.txt").write_text("mine")
    with pytest.raises(enginecheck.FixError, match="interrupted"):
        enginecheck.fix(fixture("llama"), tmp_path / "out", force=True)
    (tmp_path / "out").rmdir()
    enginecheck.fix(fixture("llama"), tmp_path / "out", force=True)
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_an_input_in_the_stage_is_not_cleared_away(tmp_path):
    (tmp_path / ".out.partial").mkdir()
    source = copy_safetensors("llama", tmp_path / ".out.partial" / "new")
    with pytest.raises(enginecheck.FixError, match="is an input"):
        enginecheck.fix(source, tmp_path / "out")
    assert enginecheck.check(source).admitted


def test_a_text_named_like_the_state_is_kept(tmp_path):
    source, text = fixture("llama-chat", "gguf"), "The quick brown fox, 1234 times over. " * 80
    for name in ("out.gguf.distill", "out.gguf.distill.part"):
        (tmp_path / name).write_text(text)
    options = {"quantize": "Q8_0", "steps": 0}
    with pytest.raises(enginecheck.FixError, match="is an input"):
        enginecheck.fix(source, tmp_path / "out.gguf", distill=tmp_path / "out.gguf.distill", **options)
    (tmp_path / "out.gguf.distill").unlink()
    enginecheck.fix(source, tmp_path / "out.gguf", distill=tmp_path / "out.gguf.distill.part", **options)
    assert (tmp_path / "out.gguf.distill.part").read_text() == text


@posix
def test_links_lose_nothing(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "abc").write_text("shared")
    (tmp_path / "cached.gguf").symlink_to("blobs/abc")
    with pytest.raises(enginecheck.FixError, match="download cache"):
        enginecheck.fix(fixture("llama", "gguf"), tmp_path / "cached.gguf", force=True)

    source, output = copy_safetensors("llama", tmp_path / "source"), tmp_path / "out"
    output.mkdir()
    (output / "config.json").symlink_to("../blobs/abc")
    (output / "model.safetensors").symlink_to((source / "model.safetensors").rename(tmp_path / "weights"))
    (source / "model.safetensors").symlink_to("../out/model.safetensors")
    with pytest.raises(enginecheck.FixError, match="holds the input"):
        enginecheck.fix(source, output, force=True)
    enginecheck.fix(fixture("granite"), output, force=True)
    assert (tmp_path / "blobs" / "abc").read_text() == "shared"


@pytest.mark.parametrize("given", ["new/", "new/.", "there", "there/"])
def test_a_gguf_goes_into_a_folder_under_its_own_name(given, tmp_path):
    source = shutil.copy(fixture("llama", "gguf"), tmp_path / "x.gguf")
    (tmp_path / "there").mkdir()
    result = enginecheck.fix(source, f"{tmp_path}/{given}")
    assert Path(result.output) == tmp_path / given / "x.gguf"
    assert enginecheck.check(result.output).admitted
    with pytest.raises(enginecheck.FixError, match="never changed"):
        enginecheck.fix(source, tmp_path, force=True)


def test_the_safetensors_package_reopens_what_is_written(tmp_path, monkeypatch):
    stream = writers._stream
    monkeypatch.setattr(writers, "_stream", lambda file, *rest: (stream(file, *rest), file.write(bytes(8))))
    with pytest.raises(enginecheck.FixError, match="safetensors package cannot open"):
        enginecheck.fix(fixture("phi3"), tmp_path / "out", "minimal")
    assert list(tmp_path.iterdir()) == []


@posix
@pytest.mark.parametrize("place", ["source", "source/fixed", "source/config.json", ".", "link", "link/fixed"])
def test_the_source_is_never_the_output(place, tmp_path):
    source = copy_safetensors("llama", tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    with pytest.raises(enginecheck.FixError, match="never changed"):
        enginecheck.fix(source, tmp_path / place, force=True)
    assert contents(source) == before


@pytest.mark.parametrize(
    ("name", "flags", "code", "want"),
    [
        ("granite", [], 0, {"verdict": "admitted", "written": True, "exact": True}),
        ("granite", ["--dry-run"], 0, {"verdict": "admitted", "written": False, "measured": None}),
        ("gemma", ["--approximate", "--max-kl", "0"], 1, {"verdict": "refused", "written": False, "exact": False}),
        ("gemma2", [], 1, {"verdict": "refused", "written": False, "rewrites": []}),
        ("absent", [], 2, {"verdict": "unreadable", "written": False}),
    ],
)
def test_the_command(name, flags, code, want, tmp_path, capfd):
    line = ["fix", str(fixture(name)), "--target", "minimal", "-o", str(tmp_path / "out"), "--force", *flags]
    assert invoke([*line, "--format", "json"]) == code
    found = json.loads(capfd.readouterr().out)
    assert want.items() <= found.items()
    assert (tmp_path / "out").exists() == want["written"]
    assert invoke(line) == code
    shown = " ".join("".join(capfd.readouterr()).split())
    said = [each["message"] for each in (*found["rewrites"], *found["refusals"])] or [found["error"]]
    assert [each for each in said if each not in shown] == []
