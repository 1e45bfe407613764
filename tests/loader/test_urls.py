"""Checkpoints on a plain web server."""

import base64
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from enginecheck.loader import open_checkpoint, open_config
from enginecheck.loader.sources.remote.urls import WebFolder
from enginecheck.loader.sources.remote.web import Client
from enginecheck.refusals import CheckpointError
from tests.loader.files import (
    CONFIG,
    INDEX,
    assert_holds_arrays,
    entry,
    error_of,
    put,
    raw_safetensors,
    sharded,
    single,
    split_gguf,
    write_gguf,
)
from tests.loader.server import serving

HUGE = 2**30


def huge(folder):
    with open(folder / "model.safetensors", "wb") as file:
        file.write(raw_safetensors({"__metadata__": {"x": "y" * 200_000}, "a": entry(0, HUGE, (HUGE,), "U8")}, 0))
        file.truncate(file.tell() + HUGE)


@pytest.mark.parametrize("absent", [404, 403])
def test_any_url_means_the_whole(site, absent):
    shards = sharded(site.root / "my model")
    site.absent = absent
    for name in (f"/{shards[1].name}?download=true", f"/{INDEX}", "/config.json", "/", ""):
        checkpoint = open_checkpoint(f"{site.url}/my%20model{name}")
        assert_holds_arrays(checkpoint)
        assert (checkpoint.name, checkpoint.config) == ("my model", CONFIG)
    assert checkpoint.folder.read("tokenizer.json") is None
    assert open_config(f"{site.url}/my model/config.json").config == CONFIG
    assert {token for _, token in site.requests} == {None}


@pytest.mark.parametrize(("ranges", "lengths"), [(True, True), (False, True), (False, False)])
def test_gguf(site, ranges, lengths):
    site.ranges, site.lengths = ranges, lengths
    write_gguf(site.root / "blob", lambda writer: writer.add_array("words", ["x" * 999] * 1500))
    for name in ("blob", split_gguf(site.root)[1].name):
        assert_holds_arrays(open_checkpoint(f"{site.url}/{name}"))


def test_only_the_header_is_fetched(site):
    huge(site.root)
    assert open_checkpoint(f"{site.url}/model.safetensors").tensors["a"].nbytes == HUGE
    assert site.sent < 201_000


def test_a_server_that_ignores_ranges_causes_no_download(site):
    huge(site.root)
    site.ranges = False
    checkpoint = open_checkpoint(f"{site.url}/model.safetensors")
    with pytest.raises(CheckpointError, match="ignores range requests"):
        checkpoint.folder.read_range("model.safetensors", HUGE, 4)
    site.lengths = False
    assert "neither ranges nor a size" in error_of(f"{site.url}/model.safetensors")
    assert site.sent < HUGE / 10


def test_shards_are_fetched_side_by_side(site):
    sharded(site.root)
    together = threading.Barrier(4, timeout=10)
    site.intercept = lambda handler: "-of-" in handler.path and together.wait() < 0
    reports = []
    assert len(open_checkpoint(f"{site.url}/", progress=lambda *report: reports.append(report)).tensors) == 4
    assert reports[-1] == ("Reading headers", 4, 4)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("enginecheck-fetch")]


def test_passing_faults_are_retried(site):
    single(site.root)
    faults = [lambda h: h.answer(503), lambda h: h.answer(429, Retry_After=0), lambda h: "hang up"]
    site.intercept = lambda handler: faults and faults.pop()(handler)
    assert_holds_arrays(open_checkpoint(f"{site.url}/model.safetensors"))
    site.cuts = [10, 10]
    assert_holds_arrays(open_checkpoint(f"{site.url}/model.safetensors"))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda h: h.answer(500), "network failure (HTTP 500"),
        (lambda h: h.answer(403), "access is denied"),
        (lambda h: h.answer(200, b"<html>Log in</html>"), "HTML page"),
        (lambda h: h.answer(302, Location=h.path), "redirects without end"),
        (lambda h: h.answer(302, Location=(h.server.root / "config.json").as_uri()), "less secure"),
        (lambda h: h.answer(200, b"x", Content_Encoding="gzip"), "compresses"),
        (lambda h: h.answer(200, b"{}", Content_Length=2**40), "over the limit"),
    ],
)
def test_a_config_that_cannot_be_fetched_is_not_an_absent_one(site, answer, cause):
    single(site.root)
    site.intercept = lambda handler: handler.path == "/config.json" and answer(handler)
    assert cause in error_of(f"{site.url}/model.safetensors")


def test_damage_is_named_as_for_a_local_file(site):
    shards = sharded(site.root)
    put(site.root, shards[1].read_bytes()[:-1], shards[1].name)
    assert f"{shards[1].name} is truncated" in error_of(f"{site.url}/")
    put(site.root, b"", shards[1].name)
    assert f"{shards[1].name} is empty" in error_of(f"{site.url}/")
    shards[1].unlink()
    assert f"{shards[1].name} is missing" in error_of(f"{site.url}/")
    assert "no such file" in error_of(f"{site.url}/other.gguf")


def test_a_wrong_range(site):
    site.intercept = lambda handler: handler.answer(206, b"GGUF", Content_Range="bytes 4-7/99")
    assert "wrong range" in error_of(f"{site.url}/m.gguf")


def test_a_server_that_is_gone_or_silent(site, tmp_path):
    with serving(tmp_path / "gone") as gone:
        pass
    assert "network failure" in error_of(f"{gone.url}/m.gguf")
    site.intercept = lambda handler: time.sleep(0.2) or True
    with pytest.raises(CheckpointError, match="timed out"):
        WebFolder(f"{site.url}/", Client(timeout=0.02)).head("m.gguf")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *((source, "is not a valid address") for source in ("http://", "http://[x/m", "http://127.0.0.1:x/m")),
        ("hf://one", "is not of the form"),
        ("ftp://host/m", "ftp:// is no known source"),
    ],
)
def test_malformed_addresses(hub, source, cause):
    assert cause in error_of(source)
    assert not hub.requests


def test_secrets_are_sent_but_not_shown(site):
    message = error_of(site.url.replace("//", "//me:secret@") + "/m.gguf?signature=secret")
    assert site.requests == [("/m.gguf?signature=secret", f"Basic {base64.b64encode(b'me:secret').decode()}")]
    assert "secret" not in message


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_resumes_and_is_kept(site, ranges):
    path = single(site.root, arrays={"a": np.arange(100_000)})
    site.ranges = ranges
    folder = open_checkpoint(f"{site.url}/{path.name}").folder
    site.cuts, reports = [200_000, 70_000], []
    saved = Path(folder.local_path(path.name, lambda *report: reports.append(report)))
    assert saved.read_bytes() == path.read_bytes()
    assert reports[-1] == ("Downloading model.safetensors", path.stat().st_size, path.stat().st_size)
    assert list(saved.parent.iterdir()) == [saved]
    folder = open_checkpoint(f"{site.url}/{path.name}").folder
    site.requests.clear()
    assert (folder.local_path(path.name), site.requests) == (str(saved), [])


def test_a_file_that_changed_since_the_check_is_not_loaded(site, tmp_path):
    folder = open_checkpoint(f"{site.url}/{single(site.root).name}").folder
    single(site.root, arrays={"a": np.arange(9)})
    with pytest.raises(CheckpointError, match="changed on its server"):
        folder.local_path("model.safetensors")
    assert not list((tmp_path / "cache" / "enginecheck" / "downloads").iterdir())
