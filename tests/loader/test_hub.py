"""Hub repositories: a stand-in on loopback, and the real hub."""

from pathlib import Path

import pytest
from safetensors import safe_open

from enginecheck.loader import expand_source, open_checkpoint, open_config
from tests.loader.files import CONFIG, assert_holds_arrays, error_of, sharded, single, split_gguf, write_gguf
from tests.loader.server import COMMIT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("lists", [True, False])
def test_every_spelling_reads_one_commit(hub, tmp_path, lists):
    hub.lists = lists
    shard = sharded(hub.root)[0].name
    single(hub.root / "step-5")
    for source in (
        "org/tiny",
        "org/tiny@main",
        f"hf://org/tiny@main/{shard}",
        "hf://org/tiny/step-5",
        "hf://org/tiny/step-5/model.safetensors",
        f"{hub.url}/org/tiny",
        f"{hub.url}/org/tiny/tree/main/step-5",
        f"{hub.url}/org/tiny/blob/main/{shard}",
        f"{hub.url}/org/tiny/resolve/main/{shard}?download=true",
    ):
        hub.requests.clear()
        checkpoint = open_checkpoint(source)
        assert_holds_arrays(checkpoint)
        assert (checkpoint.name, checkpoint.config) == ("tiny/step-5" if "step-5" in source else "tiny", CONFIG)
        assert all(COMMIT in path for path, _ in hub.requests[1 if lists else 2 :])
        assert {token for _, token in hub.requests} == {"Bearer hf_made_up"}
    assert open_config("org/tiny").config == CONFIG
    assert not (tmp_path / "hub-cache").exists()


def test_the_token_stays_with_the_hub(hub, site):
    single(hub.root)
    single(site.root)

    def redirect(handler):
        if handler.path.endswith(f"{COMMIT}/config.json"):  # the hub moves small files within itself
            return handler.answer(307, Location="/config.json")
        return handler.path.endswith(".safetensors") and handler.answer(302, Location=f"{site.url}/model.safetensors")

    hub.intercept = redirect
    assert_holds_arrays(open_checkpoint("org/tiny"))
    assert ("/config.json", "Bearer hf_made_up") in hub.requests
    assert {token for _, token in site.requests} == {None}


def test_a_repository_of_several_ggufs(hub):
    write_gguf(hub.root / "q4.gguf")
    write_gguf(hub.root / "mmproj-f16.gguf")
    split_gguf(hub.root / "Q8_0")
    sources = expand_source("org/tiny")
    assert sources == ["hf://org/tiny/Q8_0/m-00001-of-00002.gguf", "hf://org/tiny/q4.gguf"]
    for source in (*sources, "hf://org/tiny/Q8_0"):
        assert_holds_arrays(open_checkpoint(source))
    assert "holds 2 checkpoints" in error_of("org/tiny")


def test_what_is_not_there(hub):
    single(hub.root)
    assert "no such repository" in error_of("org/other")
    assert "no such repository, revision" in error_of("org/tiny@refs/pr/1")
    assert hub.requests[-2][0].endswith("/revision/refs%2Fpr%2F1")
    assert "no such file" in error_of("hf://org/tiny/other.gguf")
    assert "outside the repository" in error_of("hf://org/tiny/../x.gguf")
    hub.intercept = lambda handler: "/resolve/" in handler.path and handler.answer(401)
    assert "HF_TOKEN" in error_of("org/tiny")
    hub.intercept = lambda handler: handler.answer(503)
    assert "network failure" in error_of("org/tiny")
    assert expand_source("org/tiny") == ["org/tiny"]


def test_a_download_is_silent_and_then_serves_offline(hub, capfd, monkeypatch):
    sharded(hub.root)
    reports = []
    checkpoint = open_checkpoint("org/tiny")
    for name in checkpoint.files:
        saved = checkpoint.folder.local_path(name, lambda *report: reports.append(report))
        assert Path(saved).read_bytes() == (hub.root / name).read_bytes()
        assert reports[-1] == (f"Downloading {name}", Path(saved).stat().st_size, Path(saved).stat().st_size)
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert_holds_arrays(open_checkpoint("org/tiny"))
    assert len(hub.requests) == 1

    hub.intercept = lambda handler: handler.answer(503)
    checkpoint = open_checkpoint("org/tiny")
    assert_holds_arrays(checkpoint)
    assert (checkpoint.config, [note.code for note in checkpoint.findings.notes]) == (CONFIG, ["file.offline"])

    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_holds_arrays(open_checkpoint(f"org/tiny@{COMMIT}"))
    Path(saved).with_name("config.json").unlink()
    assert "config.json is not in the hub cache" in error_of("org/tiny")
    assert not hub.requests


def test_a_cached_branch_that_has_moved(hub, tmp_path):
    cached = tmp_path / "hub-cache" / "models--org--tiny"
    write_gguf(cached / "snapshots" / ("a" * 40) / "old.gguf")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    single(hub.root)
    assert open_checkpoint("org/tiny").files == ["model.safetensors"]


@pytest.mark.oracle
def test_smollm2_from_ranges_alone(request):
    from huggingface_hub import hf_hub_download

    with safe_open(hf_hub_download(SMOL, "model.safetensors"), "numpy") as file:
        expected = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    cached = open_checkpoint(SMOL)
    request.getfixturevalue("empty_caches")
    for source in (SMOL, f"hf://{SMOL}@main/model.safetensors", f"https://huggingface.co/{SMOL}/blob/main/config.json"):
        checkpoint = open_checkpoint(source)
        assert {name: info.shape for name, info in checkpoint.tensors.items()} == expected
        assert (checkpoint.tensors, checkpoint.config) == (cached.tensors, cached.config)
    norm = checkpoint.tensors["model.norm.weight"]
    place = ("model.safetensors", norm.offset, norm.nbytes)
    assert checkpoint.folder.read_range(*place) == cached.folder.read_range(*place)
    assert Path(checkpoint.folder.local_path("tokenizer.json")).read_bytes() == cached.folder.read("tokenizer.json")
