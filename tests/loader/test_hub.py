"""Hub repositories: a stand-in on loopback, and the real hub."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from enginecheck.cli import invoke
from enginecheck.loader import expand_source, open_checkpoint, open_config
from enginecheck.loader.sources.locating import locate
from tests.loader.files import CONFIG, assert_holds_arrays, error_of, sharded, single, split_gguf, write_gguf
from tests.loader.server import COMMIT
from tests.support import fixture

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
        "hf://models/org/tiny@main/step-5",
        "hf.co/org/tiny",
        "hf.co/org/tiny/step-5",
        f"huggingface.co/org/tiny/resolve/main/{shard}?download=true",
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


def test_a_mirror_with_a_password(hub, monkeypatch):
    single(hub.root)
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("//", "//me:SECRET@"))
    assert_holds_arrays(open_checkpoint("org/tiny"))
    assert {login for _, login in hub.requests} == {f"Basic {base64.b64encode(b'me:SECRET').decode()}"}
    assert "SECRET" not in error_of("org/other")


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


@pytest.mark.parametrize(
    ("tag", "want"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("F16", "m.f16.gguf"),
        ("Q8_0", "m-Q8_0-00001-of-00002.gguf"),
        ("latest", "m-Q4_K_M.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_picks_the_file_that_llama_cpp_picks(hub, tag, want):
    for name in ("a-mmproj-F16", "eagle3-m-F16", "m-BF16", "m-Q4_K", "m-Q4_K_M", "m.f16"):
        write_gguf(hub.root / f"{name}.gguf")
    split_gguf(hub.root / "Q8_0", "m-Q8_0")
    single(hub.root)
    for name in ("org/tiny", "org/tiny@main", "hf://org/tiny", "hf.co/org/tiny", f"{hub.url}/org/tiny"):
        [source] = expand_source(f"{name}:{tag}")
        assert open_checkpoint(source).files[0] == want


def test_names_that_lead_to_no_model(hub, tmp_path):
    write_gguf(hub.root / "m-Q4_K_M.gguf")
    assert error_of("org/tiny:Q4") == "hf://org/tiny:Q4 matches none of the repository's GGUF models: m-Q4_K_M.gguf."
    assert "not in a model repository" in error_of("hf://datasets/org/tiny")
    hub.lists = False
    single(hub.root)
    assert "does not list files" in error_of("org/tiny:Q4_K_M")
    hub.requests.clear()
    single(tmp_path / "hf.co/org/tiny")
    assert (open_checkpoint("hf.co/org/tiny").files, hub.requests) == (["model.safetensors"], [])


@pytest.fixture
def cached(hub, tmp_path):
    repository = tmp_path / "hub-cache" / "models--org--tiny"
    single(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)


def gated(handler):
    listing = {"sha": COMMIT, "gated": "manual", "siblings": [{"rfilename": "model.safetensors"}]}
    return handler.answer(200, json.dumps(listing).encode()) if "/api/" in handler.path else handler.answer(401)


@pytest.mark.parametrize(
    "answer",
    [
        lambda handler: handler.answer(401),
        lambda handler: handler.answer(404, X_Error_Code="RepoNotFound"),
        lambda handler: handler.answer(429, RateLimit='"api";r=0;t=200'),
        gated,
    ],
)
def test_the_cache_serves_where_the_hub_will_not(hub, cached, monkeypatch, answer):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub.intercept = answer
    checkpoint = open_checkpoint("org/tiny")
    assert_holds_arrays(checkpoint)
    assert [note.code for note in checkpoint.findings.notes] == ["file.offline"]


def test_the_cache_does_not_serve_a_deleted_branch(hub, cached):
    hub.intercept = lambda handler: handler.answer(404, X_Error_Code="RevisionNotFound")
    assert "was not found" in error_of("org/tiny")


def test_a_token_that_cannot_be_had(hub, monkeypatch, request):
    def exchange():
        raise RuntimeError("no id token at https://ci.example/token?key=SECRET")

    monkeypatch.setattr("huggingface_hub.get_token", exchange)
    for source in ("org/tiny", f"{hub.url}/m.gguf"):
        assert "could not get a token (no id token at https://ci.example/token)" in error_of(source)
    request.getfixturevalue("cached")
    assert_holds_arrays(open_checkpoint("org/tiny"))


@pytest.mark.parametrize("files", [0, 1, 2])
def test_the_command_line_asks_for_a_commit_once(hub, capsys, files):
    for number in range(files):
        shutil.copy(fixture("llama", "gguf"), hub.root / f"{number}.gguf")
    hub.lists = bool(files)
    assert invoke(["org/tiny", "--isolated", "-o", "report.txt"]) == (0 if files else 2)
    assert sum("/api/" in path for path, _ in hub.requests) == 1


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


def test_a_subfolder_shares_the_commit_and_the_listing(hub):
    single(hub.root / "runs" / "step-5")
    root = locate("org/tiny").folder
    hub.requests.clear()
    folder = root.below("runs").below("step-5")
    assert (folder.where(""), folder.names()) == ("hf://org/tiny/runs/step-5", ["config.json", "model.safetensors"])
    assert json.loads(folder.read("config.json")) == CONFIG
    assert [path for path, _ in hub.requests] == [f"/org/tiny/resolve/{COMMIT}/runs/step-5/config.json"]
