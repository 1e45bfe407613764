"""--recursive, and several sources that are one checkpoint."""

import os
import shutil
from importlib.util import find_spec

import pytest

from enginecheck.loader.discovery.search import search
from enginecheck.loader.sources.folders import Folder, LocalFolder, Place
from enginecheck.loader.sources.locating import Located
from tests.cli import registries
from tests.cli.registries import adapter, put, put_gguf, sharded, snapshot, split_gguf, verdicts
from tests.loader.server import serving
from tests.loader.stores import moto_server
from tests.support import REMOVE, copy_safetensors, fixture

JSON = "--recursive", "--format", "json"
pytestmark = pytest.mark.usefixtures("offline")
links = pytest.mark.skipif(os.name != "posix", reason="makes links")


def model(folder, name="llama"):
    return copy_safetensors(name, folder)


def plain_registry():
    """What a bucket can hold too. Gives the sources in it."""
    model("m/llama")
    put_gguf("m/llama/llama-F16.gguf")
    put("m/llama/consolidated.safetensors")
    put("m/llama/original/consolidated.00.pth")
    shutil.copy("m/llama/config.json", put("m/llama/onnx/model.onnx").parent)
    sharded("m/sharded")
    sharded("m/nested", below="shards/")
    put_gguf("m/gguf/tiny-Q8_0.gguf")
    put_gguf("m/gguf/tiny-BF16.GGUF")
    put("m/gguf/mmproj-F16.gguf")
    put("m/gguf/imatrix.gguf")
    put("m/gguf/._tiny-Q8_0.gguf")
    first, _ = split_gguf("m/gguf/Q4/tiny.gguf")
    for step in (500, 1000):
        folder = model(f"m/run/checkpoint-{step}")
        for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "global_step/optimizer.safetensors"):
            put(folder / name)
    put("m/app/config.json", {"port": 80})
    put("m/data/train.bin", "1 2 3")
    put("m/LICENSE", "GGUF is named in this text")
    put_gguf("m/.git/lfs/objects/ab/abcdef")
    put_gguf("m/.hidden/kept.gguf")
    folders = "llama", "sharded", "nested", "run/checkpoint-500", "run/checkpoint-1000"
    files = "llama/llama-F16.gguf", "gguf/tiny-Q8_0.gguf", "gguf/tiny-BF16.GGUF", ".hidden/kept.gguf"
    return {first.as_posix(), *(f"m/{name}" for name in (*folders, *files))}


def test_every_checkpoint_is_found_once(cli):
    want = plain_registry() | {put_gguf("m/blob").as_posix()}
    result = cli("m", "m/gguf", "m/llama/", *JSON, "--text-only")  # the projector is no real one
    assert [each["source"] for each in result.json["reports"]] == sorted(want, key=lambda each: each.split("/"))
    assert (result.code, result.json["root"], result.json["passed_over"]) == (0, "m", [])


class Bucket(Folder):
    """Serves a local folder under an address, and counts its listings."""

    label, walks = "bucket", 0

    def __init__(self, path):
        self.local = LocalFolder(path)

    def where(self, name):
        return f"bucket://{self.local.where(name)}"

    def walk(self):
        self.walks += 1
        root = self.local.where("")
        return [os.path.relpath(f"{path}/{name}", root) for path, _, names in os.walk(root) for name in names]

    def below(self, path):
        return Bucket(self.local.where(path))

    def names(self):
        return self.local.names()

    def head(self, name, size=1 << 16):
        return self.local.head(name, size)

    def read_range(self, name, offset, size):
        return self.local.read_range(name, offset, size)

    def local_path(self, name, progress=None):
        raise AssertionError("a search downloads nothing")


def test_one_listing_of_names_gives_the_same(cli):
    want, bucket = plain_registry(), Bucket("m")
    found = search(Located("bucket://m", Place(bucket))).found
    assert (sorted(each.source for each in found), bucket.walks) == (sorted(f"bucket://{each}" for each in want), 1)
    assert all(each.source.place().folder.names() for each in found)


@pytest.mark.skipif(not all(map(find_spec, ("s3fs", "moto"))), reason="needs the test-stores extra")
def test_a_registry_that_moved_to_a_bucket(cli, tmp_path):
    model("m/base"), model("m/edge/gemma", "gemma2"), adapter("m/lora", "../base"), registries.pickled("m/old")
    put("pyproject.toml", '[tool.enginecheck]\nexclude = ["old"]\nper-path."edge".target = "minimal"')
    assert cli("m", "-r", "-o", "json=base.json").code == 1
    with moto_server(tmp_path / "home") as store:
        root = store.upload(tmp_path / "m", "registry")
        result = cli(root, *JSON, "--baseline", "base.json")
        store.denied = "LIST"
        assert cli(root, *JSON).json["reports"][0]["error_code"] == "source.denied"
    want = {f"{root}/base": "admitted", f"{root}/edge/gemma": "refused", f"{root}/lora": "admitted"}
    assert (result.code, verdicts(result)) == (0, want)


@pytest.mark.parametrize("transformer", ["", "0_Transformer"])
def test_the_modules_of_sentence_transformers_are_no_models(cli, transformer):
    model(f"m/{transformer}")
    put(
        "m/modules.json",
        [{"path": path, "type": "a.Module"} for path in (transformer, "1_Pooling", "2_Dense", "3_Dense")],
    )
    put("m/1_Pooling/config.json", {})
    put("m/2_Dense/model.safetensors")
    put("m/3_Dense/pytorch_model.bin")
    assert list(verdicts(cli("m", *JSON))) == [f"m/{transformer}".rstrip("/")]


@links
def test_a_hub_cache(cli):
    first = snapshot("hub", "acme/tiny", "a")
    again = snapshot("hub", "acme/tiny", "b", card="only the card is new")
    broken = snapshot("hub", "acme/tiny", "c", config={"num_hidden_layers": 3})
    put_gguf("hub/models--acme--tiny/blobs/0123")
    put("hub/datasets--acme--data/snapshots/1/rows.safetensors")
    put("hub/models--acme--words/snapshots/1/config.json", {"model_type": "llama"})
    for root in ("hub", "hub/models--acme--tiny"):
        assert verdicts(cli(root, *JSON)) == {str(first): "admitted", str(broken): "refused"}
    text = cli("hub", "-r").words
    assert f"Passed over {again}: checked under another path." in text
    assert "models--acme--words/snapshots/1: a model's config with no safetensors or GGUF weights" in text


def test_an_ollama_store_is_its_manifests(cli):
    plain = registries.ollama_store("store", projector=fixture("gemma2", "gguf").read_bytes())
    tuned = registries.ollama_store("store", "tuned", adapter=b"GGUF")
    assert verdicts(cli("store", *JSON, "--text-only")) == {str(plain): "admitted", str(tuned): "refused"}
    assert cli(plain, tuned).code == 1


def test_what_is_unreadable_stops_nothing_else_and_never_passes(cli):
    model("m/good")
    registries.pickled("m/pickled")
    sharded("m/partial")[1].unlink()
    split_gguf("m/split/tiny.gguf")[0].unlink()
    put("m/pointer.gguf", "version https://git-lfs.github.com/spec/v1")
    result = cli("m", *JSON, "--fail-on", "none")
    errors = {each["source"].split("/")[1]: each["error"] for each in result.json["reports"]}
    assert (result.code, errors.pop("good")) == (2, None)
    want = {"pickled": "never unpickles", "partial": "is missing", "split": "is missing", "pointer.gguf": "Git LFS"}
    assert {name: want[name] in error for name, error in errors.items()} == dict.fromkeys(want, True)
    assert cli("m", "-r", "--exclude", "p*", "--exclude", "m/split/").code == 0


def test_a_folder_that_cannot_be_listed(cli, monkeypatch):
    model("m/good"), model("m/private/secret")
    scandir = os.scandir

    def denying(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    reports = cli("m", *JSON).json["reports"]
    assert [(each["source"], each["error_code"]) for each in reports] == [
        ("m/good", None),
        ("m/private", "source.denied"),
    ]


@links
def test_links(cli):
    model("m/v2"), model("elsewhere/far"), put_gguf("m/z.gguf")
    put("m/a/README.md"), put("m/b/README.md")
    made = {"latest": "v2", "far": "../elsewhere/far", "best.gguf": "z.gguf", "v2/up": "..", "self": "self"}
    for link, target in (made | {"a/to": "../b", "b/to": "../a", "notes.txt": "gone"}).items():
        os.symlink(target, f"m/{link}")
    result = cli("m", *JSON)
    assert (result.code, list(verdicts(result))) == (0, ["m/far", "m/v2", "m/z.gguf"])
    why = {each["path"]: each["why"] for each in result.json["passed_over"]}
    assert {why[path] for path in ("m/v2/up", "m/self", "m/a/to/to")} == {"a link loop"}
    assert (why["m/notes.txt"], why["m/latest"]) == ("a broken link", "checked under another path")

    os.symlink("/not/mounted", "m/Llama-3.1-8B")
    result = cli("m", "-r")
    assert (result.code, "m/Llama-3.1-8B is a broken link" in result.words) == (2, True)


@links
def test_a_link_with_settings_of_its_own_is_checked_too(cli):
    model("m/v2", "gemma2")
    os.symlink("v2", "m/live")
    put("pyproject.toml", '[tool.enginecheck.per-path."m/live"]\ntarget = "minimal"')
    assert verdicts(cli("m", *JSON)) == {"m/live": "refused", "m/v2": "admitted"}


def test_a_tree_without_checkpoints_does_not_pass(cli):
    put("empty/docs/README.md"), model("m/old")
    for arguments, words in [(["empty"], "nothing was checked"), (["m", "--exclude", "old"], "excluded: m/old")]:
        result = cli(*arguments, "-r", "--fail-on", "none")
        assert (result.code, words in result.words) == (2, True)
    assert verdicts(cli("m", "empty", "absent/", *JSON)) == {"m/old": "admitted"} | dict.fromkeys(
        ("empty", "absent/"), "unreadable"
    )
    assert "--recursive" in cli("m").words


def test_configs_alone(cli):
    shutil.copy(fixture("gemma2").with_name("config.json"), put("m/gemma2/README.md").parent)
    registries.pickled("m/pickled")
    put("m/app/config.json", {"port": 80})
    assert verdicts(cli("m", *JSON, "--config-only", "-t", "minimal")) == {
        "m/gemma2": "refused",
        "m/pickled": "admitted",
    }


@links
def test_an_adapter_is_checked_with_the_base_that_it_names(cli, tmp_path):
    model("m/meta/tiny"), model("m/other/tiny", "phi3"), model("outside")
    snapshot("m/hub", "acme/small", "a", "phi3")
    main = snapshot("m/hub", "acme/small", "b")
    named = {"meta/tiny": "m/meta/tiny", "../../meta/tiny": "m/meta/tiny", "/mnt/gone/meta/tiny/": "m/meta/tiny"}
    named |= {"acme/small": str(main), str(tmp_path / "outside"): str(tmp_path / "outside")}
    folders = [str(adapter(f"m/lora/{at}", name)) for at, name in enumerate(named)]
    adapter("m/lora/wrong", "other/tiny")
    reports = {each["source"]: each for each in cli("m", *JSON, "--strict").json["reports"]}
    assert [(reports[each]["adapter_base"], reports[each]["passed"]) for each in folders] == [
        (base, True) for base in named.values()
    ]
    assert "adapter.unread" in [each["code"] for each in reports["m/lora/wrong"]["refusals"]]
    assert list(verdicts(cli("m", *JSON, "--exclude", "{meta,other,hub,wrong}")).values()) == ["admitted"] * 5


@pytest.mark.parametrize(
    ("named", "words"),
    [
        (None, "names no base"),
        ("/mnt/absent", "is neither at that path nor in the tree"),
        ("/mnt/tiny", "could be any of m/a/tiny, m/b/tiny"),
    ],
)
def test_an_adapter_without_its_base_is_unreadable(cli, named, words):
    model("m/a/tiny"), model("m/b/tiny"), adapter("m/lora", named)
    result = cli("m", "-r")
    assert (result.code, words in result.words) == (2, True)
    put("pyproject.toml", '[tool.enginecheck.per-path."m/lora"]\nbase = "m/a/tiny"')
    assert cli("m", "-r").code == 0


def test_an_address_in_an_adapters_config_is_not_asked(cli, tmp_path):
    with serving(model(tmp_path / "site")) as server:
        adapter("m/lora", f"{server.url}/model.safetensors")
        result = cli("m", "-r")
    assert (result.code, "is neither at that path nor in the tree" in result.words, server.requests) == (2, True, [])


def test_a_base_on_the_hub(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    adapter("m/good", "org/tiny"), adapter("m/lost", "org/absent")
    with serving(model(tmp_path / "hub")) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        good, lost = cli("m", *JSON).json["reports"]
        assert verdicts(cli("org/tiny", *JSON)) == {"hf://org/tiny": "admitted"}
    assert (good["verdict"], good["adapter_base"]) == ("admitted", "hf://org/tiny")
    assert "cannot be checked with its base hf://org/absent" in lost["error"]


def test_the_files_of_one_model_count_once(cli):
    shards, parts = sharded("m"), split_gguf("g/tiny.gguf")
    other = shutil.copy(
        copy_safetensors("llama", "x", tensors={"model.norm.weight": REMOVE}) / "model.safetensors", "m/b.safetensors"
    )
    sources = *shards[::-1], "./m", "m/model.safetensors.index.json", "m/config.json", other, *parts, "g"
    want = {str(shards[-1]): "admitted", other: "refused", str(parts[0]): "admitted"}
    assert verdicts(cli(*sources, "--format", "json")) == want
    assert cli(*shards, "--format", "json").json["source"] == str(shards[0])
    assert list(verdicts(cli(*shards, "./m", *JSON))) == ["./m"]
