"""s3:// against moto, and gs:// and az:// against a stand-in. Those that need an SDK are skipped without it."""

import json
import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import enginecheck
from benchmarks import sparse
from enginecheck.cli import invoke
from enginecheck.loader import open_checkpoint
from enginecheck.loader.sources.locating import locate
from enginecheck.refusals import CheckpointError
from tests.loader.stores import moto_server, pointed_at, stand_in
from tests.support import fixture, recorded, relative_error

PACKAGES = {"s3": ("s3fs", "moto"), "gs": ("gcsfs",), "az": ("adlfs",)}
only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)


def files(name):
    return fixture(name, "gguf").parent


def require(scheme):
    if not all(map(find_spec, PACKAGES[scheme])):
        pytest.skip("needs the test-stores extra")


@pytest.fixture(scope="module", params=PACKAGES)
def store(request, tmp_path_factory):
    require(request.param)
    home = tmp_path_factory.mktemp("home")
    with moto_server(home) if request.param == "s3" else stand_in(request.param, home) as store:
        store.upload(files("llama-chat"), "team/chat")
        store.upload(files("llama"), "team/chat-2")
        yield store


@pytest.fixture(autouse=True)
def allowed_again(request):
    if "store" in request.fixturenames:
        store = request.getfixturevalue("store")
        store.denied, store.sent, store.asked = None, 0, []


def failure(source, **options):
    with pytest.raises(CheckpointError) as caught:
        enginecheck.check(source, **options)
    return caught.value


@pytest.mark.parametrize("name", ["", "/", "/config.json", "/model.safetensors", "/model.gguf"])
def test_the_verdict_is_that_of_the_local_copy(store, name):
    there = enginecheck.check(f"{store.address}/team/chat{name}")
    here = enginecheck.check(f"{files('llama-chat')}{name}")
    assert there.admitted
    assert (there.notes, there.warnings, there.unchecked) == (here.notes, here.warnings, here.unchecked)
    assert (there.model.parameters, there.memory) == (here.model.parameters, here.memory)


def test_load_downloads_once_with_progress(store, monkeypatch):
    monkeypatch.setattr("enginecheck.loader.sources.remote.buckets._PART", 5000)
    want, told = recorded("llama"), []
    size = (files("llama") / "model.safetensors").stat().st_size
    with enginecheck.load(f"{store.address}/team/chat-2", progress=lambda *each: told.append(each)) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 1e-4
    done = [done for what, done, total in told if (what, total) == ("Downloading model.safetensors", size)]
    assert done == [*range(5000, size, 5000), size]
    store.asked.clear()
    path = locate(f"{store.address}/team/chat-2").folder.local_path("model.safetensors")
    assert os.path.dirname(path) == os.path.join(os.environ["XDG_CACHE_HOME"], "enginecheck", "downloads")
    assert set(store.asked) == {"LIST"}


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_only_the_version_that_was_checked_is_read(store, change):
    source = store.upload(files("llama"), change)
    folder = open_checkpoint(source).folder
    data = (files("llama") / "model.safetensors").read_bytes()
    key, other = f"{change}/model.safetensors", data[:-1] + bytes([data[-1] ^ 1])
    store.put(key, other) if change == "replaced" else store.remove(key)
    for use in (lambda: folder.read_range("model.safetensors", 0, 8), lambda: folder.local_path("model.safetensors")):
        with pytest.raises(CheckpointError, match=f"{source}/model.safetensors was replaced or removed") as caught:
            use()
        assert caught.value.code == "source.changed"


def test_a_new_version_is_not_taken_from_the_cache(store):
    for data in (b"one", b"two"):
        store.put("twice/m.gguf", data)
        with open(locate(f"{store.address}/twice").folder.local_path("m.gguf"), "rb") as file:
            assert file.read() == data


@pytest.mark.parametrize("path", ["models/team/cha", "models/team/chat/none.gguf", "other", "other/a/m.gguf"])
def test_absent(store, path):
    error = failure(store.address.removesuffix("models") + path)
    assert (error.code, "no such bucket, object or prefix" in str(error)) == ("source.absent", True)


@pytest.mark.parametrize(
    ("denied", "name"),
    [
        *((".*", name) for name in ("", "/model.gguf", "/none.gguf", "/none")),
        ("LIST", ""),
        (".*/config.json", ""),
        (".*/model.safetensors", ""),
        (".*/model.gguf", "/model.gguf"),
        # Without the right to list, S3 denies what is not there, so an adapter may or may not lie beside the weights.
        ("LIST|.*/adapter_config.json", "/model.safetensors"),
    ],
)
def test_denied_is_not_absent(store, denied, name, capfd, caplog):
    store.denied = denied
    error = failure(f"{store.address}/team/chat{name}")
    assert (error.code, "access is denied" in str(error)) == ("source.denied", True)
    assert "dummy-secret" not in str(error)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "tokenizer.json"])
@only_s3
def test_a_denied_side_file_is_reported_as_such(store, name):
    store.denied = f".*/{name}"
    report = enginecheck.check(f"{store.address}/team/chat", deep=True)
    assert any(name in each.message and "access is denied" in each.message for each in report.warnings)
    assert "text.no-tokenizer" not in [each.code for each in report.notes]


def test_a_gguf_needs_no_right_to_list(store):
    store.denied = "LIST"
    assert enginecheck.check(f"{store.address}/team/chat/model.gguf").admitted


def test_odd_keys(store):
    data = fixture("llama", "gguf").read_bytes()
    for key in ("a b+c%20é/m 1.gguf", "blobs/sha256-0", "v1.json/m.gguf"):
        store.put(f"odd/{key}", data)
    store.put("odd/empty.gguf", b"")
    for name in ("a b+c%20é", "a b+c%20é/m 1.gguf", "blobs/sha256-0", "v1.json"):
        assert enginecheck.check(f"{store.address}/odd/{name}").admitted
    assert failure(f"{store.address}/odd/empty.gguf").code == "source.truncated"


def test_a_tree_is_listed_once(store):
    root = locate(f"{store.address}/team").folder
    folders = {"chat": files("llama-chat"), "chat-2": files("llama")}
    assert sorted(root.walk()) == sorted(f"{name}/{each.name}" for name in folders for each in folders[name].iterdir())
    store.denied = "LIST"
    assert root.below("chat").names() == sorted(os.listdir(folders["chat"]))
    assert root.below("chat").read("config.json") == (folders["chat"] / "config.json").read_bytes()
    assert root.below("chat").read("additional_chat_templates/none.jinja") is None


@only_s3
def test_the_other_commands(store, tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    source, local = f"{store.address}/team/chat", str(files("llama-chat"))
    for line in (
        [local, "--base", source, "--config", f"{source}/config.json"],
        [source, "--config-only", "-o", "json=report.json"],
        ["inspect", source],
        ["diff", source, local],
        ["run", source, "Hello", "--max-tokens", "2"],
    ):
        assert invoke(line) == 0, (line, capsysbinary.readouterr())


@only_s3
def test_an_adapter_and_its_base(store, tmp_path):
    from safetensors.numpy import save_file

    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "org/chat-2"}))
    base = json.loads((files("llama") / "config.json").read_text())
    shapes = {"A": (2, base["hidden_size"]), "B": (base["num_attention_heads"] * base["head_dim"], 2)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight": np.ones(shape, np.float32)
        for layer in range(base["num_hidden_layers"])
        for half, shape in shapes.items()
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    report = enginecheck.check(f"{store.address}/team/chat-2", adapter=store.upload(tmp_path, "lora"))
    assert (report.refusals, report.warnings) == ((), ())
    assert "lora/adapter_model.safetensors" in store.asked


@only_s3
def test_no_credentials(store, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    error = failure(f"{store.address}/team/chat")
    assert (error.code, "Unable to locate credentials" in str(error)) == ("source.denied", True)


def test_a_70b_model_is_judged_from_little(tmp_path):
    require("s3")
    with stand_in("s3", tmp_path) as store:
        sparse.write(store.root / "big", sparse.LLAMA_70B, sparse.shapes(sparse.LLAMA_70B), shards=30)
        store.put("big/tokenizer.json", b" " * 9_000_000)
        report = enginecheck.check(f"{store.address}/big")
        assert report.admitted
        assert "tokenizer and chat template (--deep)" in report.unchecked
        assert store.sent < 2_000_000
        folder, store.sent = locate(f"{store.address}/big").folder, 0
        assert len(folder.read("tokenizer.json") + folder.read("tokenizer.json")) == 18_000_000
        assert store.sent < 9_100_000


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("az", "azure")])
def test_a_missing_extra_is_named(scheme, extra, tmp_path, monkeypatch):
    for name in ("s3fs", "gcsfs.core", "adlfs"):
        monkeypatch.setitem(sys.modules, name, None)
    with pointed_at("http://127.0.0.1:9", tmp_path):
        error = failure(f"{scheme}://models/m")
    assert (error.code, f'pip install "enginecheck[{extra}]"' in str(error)) == ("source.extra", True)


@pytest.mark.parametrize("rest", ["", "/m", "b//m", "b/../m", "b/m\n", "key:secret@b/m", "b/m?secret", "b/m#secret"])
def test_malformed_addresses(rest, tmp_path):
    with pointed_at("http://127.0.0.1:9", tmp_path):
        error = failure(f"s3://{rest}")
    assert (error.code, "secret" in str(error)) == ("source.address", False)
