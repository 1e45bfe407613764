"""Folders and files as people bring them."""

import gzip
import hashlib
import io
import json
import math
import os
import pickle
import subprocess
import sys
import zipfile

import pytest

from enginecheck.loader import expand_source, open_checkpoint, open_config
from enginecheck.refusals import CheckpointError
from tests.loader.files import (
    ARRAYS,
    CONFIG,
    INDEX,
    LFS,
    assert_holds_arrays,
    error_of,
    put,
    sharded,
    single,
    warnings_of,
    write_gguf,
    write_index,
)


def torch_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return data.getvalue()


STRANGERS = {
    "Git LFS pointer": LFS,
    "HTML page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "XML": b'<?xml version="1.0"?><Error>AccessDenied</Error>',
    "PyTorch zip": torch_zip(),
    "Python pickle": pickle.dumps({"weights": list(range(99))}, 2),
    "GGJT": b"tjgg\x03\0\0\0" + bytes(40),
    "gzip": gzip.compress(b"x" * 99),
    "empty": b"",
    "zeros": bytes(4096),
    "Entry not found": b"Entry not found",
    "Invalid credentials": b'{"error": "Invalid credentials"}',
    "not a safetensors or GGUF": bytes(range(200, 256)),
}


@pytest.mark.parametrize("what", STRANGERS)
def test_a_stranger_is_named(tmp_path, what):
    path = put(tmp_path, STRANGERS[what])
    assert what in error_of(path).removeprefix(str(path))
    assert what in error_of(tmp_path).removeprefix(str(path))


@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("model-{:05}-of-00004.safetensors", 1),
        ("model-{:05}-of-00003.safetensors", 0),
        ("model.safetensors-{:05}-of-000004.safetensors", 1),
        ("layers-{}.safetensors", 0),
    ],
)
def test_any_file_means_the_whole(tmp_path, pattern, first):
    for source in (*sharded(tmp_path, pattern, first), tmp_path, tmp_path / INDEX, tmp_path / "config.json"):
        checkpoint = open_checkpoint(source)
        assert_holds_arrays(checkpoint)
        assert (checkpoint.config, checkpoint.name) == (CONFIG, tmp_path.name)
        assert not checkpoint.findings.warnings + checkpoint.findings.notes


def test_a_hub_snapshot_of_links(tmp_path):
    repository = tmp_path / "models--org--Tiny-1B"
    snapshot = repository / "snapshots" / ("a" * 40)
    shard = sharded(snapshot)[2]
    for number, path in enumerate(list(snapshot.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    for source in (shard, snapshot, repository):
        checkpoint = open_checkpoint(source)
        assert_holds_arrays(checkpoint)
        assert (checkpoint.name, checkpoint.config) == ("Tiny-1B", CONFIG)
    shard.resolve().unlink()
    assert f"{shard.name} is a broken link" in error_of(snapshot)


def test_the_working_directory_may_change(tmp_path, monkeypatch):
    monkeypatch.chdir(single(tmp_path / "m").parent)
    checkpoint = open_checkpoint("model.safetensors")
    monkeypatch.chdir(tmp_path)
    assert_holds_arrays(checkpoint)


def test_other_weights_are_listed_as_ignored(tmp_path):
    sharded(tmp_path)
    put(tmp_path, b"\0\5\26\7", "._model.safetensors")
    single(tmp_path, "consolidated.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    assert [note.message for note in checkpoint.findings.notes] == [
        "ignored ._model.safetensors, consolidated.safetensors"
    ]
    assert (len(checkpoint.files), warnings_of(checkpoint)) == (4, [])
    assert open_checkpoint(tmp_path / "consolidated.safetensors").files == ["consolidated.safetensors"]


def test_a_stale_index(tmp_path):
    shards, path = sharded(tmp_path), single(tmp_path)
    assert warnings_of(open_checkpoint(shards[0])) == ["file.shadowed"]
    shards[0].unlink()
    for source in (tmp_path, path, tmp_path / INDEX):
        checkpoint = open_checkpoint(source)
        assert (checkpoint.files, warnings_of(checkpoint)) == ([path.name], ["file.stale-index"])
    write_index(tmp_path, dict.fromkeys(ARRAYS, path.name))
    assert warnings_of(open_checkpoint(tmp_path)) == []


def test_the_config_may_name_the_weights(tmp_path):
    plain = single(tmp_path, arrays={"other": ARRAYS["norm"]})
    single(tmp_path, "tuned.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"transformers_weights": "tuned.safetensors"}))
    assert_holds_arrays(open_checkpoint(tmp_path))
    assert warnings_of(open_checkpoint(plain)) == ["file.shadowed"]
    assert "outside" in error_of(tmp_path, config={"transformers_weights": "../tuned.safetensors"})


@pytest.mark.parametrize("index", [True, False])
def test_absent_shards_are_named(tmp_path, index):
    shards = sharded(tmp_path)
    if not index:
        (tmp_path / INDEX).unlink()
        assert_holds_arrays(open_checkpoint(tmp_path))
        assert warnings_of(open_checkpoint(shards[1])) == ["file.no-index"]
    shards[1].unlink()
    shards[3].unlink()
    assert f"{shards[1].name} is missing, as is {shards[3].name}" in error_of(shards[0])


def test_a_name_in_two_shards(tmp_path):
    shards = sharded(tmp_path)
    single(tmp_path, shards[1].name, {name: ARRAYS[name] for name in ("norm", "embed")})
    assert f"duplicate of embed, also in {shards[0].name}" in error_of(tmp_path)


def test_the_headers_outrank_the_index(tmp_path):
    names = [shard.name for shard in sharded(tmp_path)]
    write_index(tmp_path, {"embed": names[1], "norm": names[0], "up": names[2], "ghost": names[3]})
    checkpoint = open_checkpoint(tmp_path)
    assert_holds_arrays(checkpoint)
    assert [warning.message.removeprefix(INDEX) for warning in checkpoint.findings.warnings] == [
        " lists ghost, which no shard holds",
        " leaves out experts",
        " gives the wrong shard for embed, norm",
    ]


@pytest.mark.parametrize("name", ["../x.safetensors", "a/../../x.safetensors", "..\\x", "C:x", "x\0", "", None])
def test_an_index_cannot_lead_outside(tmp_path, name):
    outside = single(tmp_path, "x.safetensors")
    (tmp_path / "m" / "a").mkdir(parents=True)
    write_index(tmp_path / "m", {"embed": str(outside) if name is None else name})
    assert "outside the checkpoint's folder" in error_of(tmp_path / "m")


@pytest.mark.parametrize("weight_map", [None, {}, [], {"a": 1}, {"a": []}])
def test_a_malformed_index(tmp_path, weight_map):
    write_index(tmp_path, weight_map)
    assert "no weight_map" in error_of(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    single(tmp_path)
    path = put(tmp_path, json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode(encoding), "config.json")
    for checkpoint in (open_checkpoint(tmp_path), open_checkpoint(path), open_config(path)):
        assert checkpoint.config == CONFIG
        assert warnings_of(checkpoint) == ([] if encoding == "utf-8" else ["file.encoding"])


def test_infinities_and_repeated_keys(tmp_path):
    text = b'{"a": [Infinity, {"__float__": "-Infinity"}], "b": 1, "b": 2, "c": 1, "c": 1, "d": {"__float__": []}}'
    checkpoint = open_config(put(tmp_path, text, "any-name.json"))
    assert checkpoint.config == {"a": [math.inf, -math.inf], "b": 2, "c": 1, "d": {"__float__": []}}
    assert [warning.key for warning in checkpoint.findings.warnings] == ["b"]
    assert (checkpoint.name, checkpoint.tensors) == ("any-name", {})


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b'{"a": 1,}', "line 1"), (b"[]", "not an object"), (LFS, "LFS"), (b"", "empty"), (b"[" * 99999, "nested")],
    ids=lambda value: value[:9],
)
def test_a_broken_config_can_be_replaced(tmp_path, data, cause):
    single(tmp_path)
    assert cause in error_of(put(tmp_path, data, "config.json").parent).partition("config.json")[2]
    other = put(tmp_path, json.dumps(CONFIG).encode(), "other.json")
    assert open_checkpoint(tmp_path, config=other).config == open_checkpoint(tmp_path, config=CONFIG).config == CONFIG


def test_an_adapter_opens_without_a_config(tmp_path):
    path = single(tmp_path, "adapter_model.safetensors")
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    for source in (tmp_path, path, tmp_path / "adapter_config.json"):
        checkpoint = open_checkpoint(source)
        assert (checkpoint.config, checkpoint.files) == (None, [path.name])
        assert json.loads(checkpoint.folder.read("adapter_config.json")) == CONFIG
    with pytest.raises(CheckpointError, match=r"config\.json"):
        open_config(tmp_path)
    single(tmp_path)
    assert [each.code for each in open_checkpoint(tmp_path).findings.refusals] == ["file.adapter-beside"]


def test_folders_without_a_checkpoint(tmp_path):
    assert "no safetensors or GGUF" in error_of(tmp_path)
    assert "--config-only" in error_of(put(tmp_path, b"{}", "config.json"))
    put(tmp_path, torch_zip(), "pytorch_model.bin")
    assert "only PyTorch pickles (pytorch_model.bin)" in error_of(tmp_path)


@pytest.mark.parametrize("source", ["models/foo.safetensors", "./x", "here/name", "x", "a/b/c", "/nowhere/x", ""])
def test_a_mistyped_path_is_not_a_hub_id(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "enginecheck.loader.sources.remote.hub", None)
    (tmp_path / "here").mkdir()
    assert "cannot be read: no such file" in error_of(source)
    assert expand_source(source) == [source]


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and devices")
def test_pipes_devices_and_loops(tmp_path):
    path = single(tmp_path)
    (tmp_path / "config.json").unlink()
    os.mkfifo(tmp_path / "config.json")
    (tmp_path / "loop").symlink_to("loop")
    assert "config.json is a pipe" in error_of(path)
    assert "a device" in error_of(os.devnull)
    assert "symbolic links" in error_of(tmp_path / "loop")
    assert "not a valid path" in error_of("a\0b")


def test_no_permission(tmp_path, monkeypatch):
    def deny(*_):  # a mode would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("enginecheck.loader.sources.folders.open", deny, raising=False)
    assert "permission denied" in error_of(single(tmp_path))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_opening_is_light_and_leaves_nothing_open(tmp_path):
    script = """if True:
        import os, sys
        from enginecheck.loader import open_checkpoint
        before = os.listdir("/proc/self/fd")
        kept = [open_checkpoint(source) for source in sys.argv[1:]]
        assert os.listdir("/proc/self/fd") == before
        print({"numpy", "gguf", "huggingface_hub", "http.client", "ssl", "concurrent.futures"} & set(sys.modules))
    """
    sources = [sharded(tmp_path)[0], write_gguf(tmp_path / "m.gguf")]
    assert subprocess.check_output([sys.executable, "-c", script, *sources], text=True) == "set()\n"


def test_ollama(tmp_path, monkeypatch):
    def pull(name, *kinds, digest="sha256:" + "a" * 64):
        manifest = tmp_path / "manifests" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest} for kind in kinds]
        manifest.write_text(json.dumps({"layers": layers}))

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    write_gguf(tmp_path / "blobs" / f"sha256-{'a' * 64}")
    pull("registry.ollama.ai/library/tiny/latest", "template", "model")
    pull("hf.co/org/Tiny/Q4_0", "model", "projector")
    pull("registry.ollama.ai/me/tiny/lora", "model", "adapter")
    pull("registry.ollama.ai/library/tiny/bad", "model", digest="../../x")
    for name in ("tiny", "tiny:latest", "hf.co/org/tiny:q4_0"):
        checkpoint = open_checkpoint(f"ollama://{name}")
        assert_holds_arrays(checkpoint)
        assert (checkpoint.name, checkpoint.findings.refusals) == (name, [])
    assert [each.code for each in open_checkpoint("ollama://me/tiny:lora").findings.refusals] == ["file.ollama-adapter"]
    assert "malformed digest" in error_of("ollama://tiny:bad")
    assert "ollama pull tiny:7b" in error_of("ollama://tiny:7b")
    assert "not of the form" in error_of("ollama://../x")
    assert "write ollama://tiny:7b" in error_of("tiny:7b")


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """Writes the model `tiny`, with a blob for each kind of layer."""

    def create(**blobs):
        manifest, layers = tmp_path / "manifests/registry.ollama.ai/library/tiny/latest", []
        for folder in (manifest.parent, tmp_path / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        for kind, data in blobs.items():
            digest = hashlib.sha256(data).hexdigest()
            put(tmp_path / "blobs", data, f"sha256-{digest}")
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest.write_text(json.dumps({"layers": layers}))
        return "ollama://tiny"

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return create


def test_ollama_without_a_gguf(ollama):
    assert "cloud model" in error_of(ollama())
    message = error_of(ollama(tensor=b"a", json=b"{}"))
    assert "is a safetensors import" in message
    assert "cloud" not in message


def test_ollamas_template_and_stops(ollama, tmp_path):
    model = write_gguf(tmp_path / "m.gguf").read_bytes()
    found = open_checkpoint(ollama(model=model)).modelfile
    assert (found.template(), found.system(), found.stops()) == (None, None, ())
    source = ollama(model=model, template=b"{{ .Prompt }}", system=b"Be brief.", params=b'{"stop": ["END"]}')
    found = open_checkpoint(source).modelfile
    assert (found.template(), found.system(), found.stops()) == ("{{ .Prompt }}", "Be brief.", ("END",))
    found = open_checkpoint(ollama(model=model, params=b'{"stop": 7}')).modelfile
    with pytest.raises(CheckpointError, match="not a list of strings"):
        found.stops()
