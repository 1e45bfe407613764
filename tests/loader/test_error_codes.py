"""Each unreadable source has a code that a program can test."""

import pickle

import pytest

import enginecheck
from enginecheck.refusals.catalogue import catalogue
from tests.support import fixture

WEIGHTS = fixture("llama").read_bytes()


def code_of(source):
    with pytest.raises(enginecheck.CheckpointError) as raised:
        enginecheck.check(source)
    (report,) = enginecheck.check_many([source])
    code = raised.value.code
    assert report.error_code == report.to_dict()["error_code"] == pickle.loads(pickle.dumps(raised.value)).code == code
    assert catalogue()[code].kind == "error"
    return code


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"model.safetensors": WEIGHTS[:-9]}, "truncated"),
        ({"model.safetensors": b""}, "truncated"),
        ({"model.gguf": fixture("llama", "gguf").read_bytes()[:-999]}, "truncated"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, "not-a-checkpoint"),
        ({"pytorch_model.bin": b"\x80\x02"}, "not-a-checkpoint"),
        ({"model.safetensors": WEIGHTS, "config.json": b"{,}"}, "damaged"),
        ({"model.safetensors": (1 << 31).to_bytes(8, "little") + b"{}"}, "limit"),
        ({"model.safetensors.index.json": b'{"weight_map": {"a": "one.safetensors"}}'}, "absent"),
        ({"a.safetensors": WEIGHTS, "b.safetensors": WEIGHTS}, "ambiguous"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_folder(files, code, tmp_path):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert code_of(tmp_path) == f"source.{code}"


def test_names(tmp_path):
    assert code_of(tmp_path / "nothing.gguf") == "source.absent"
    assert code_of("ftp://host.invalid/model.gguf") == code_of("hf://name") == "source.address"


def test_a_file_that_may_not_be_read(monkeypatch):
    def deny(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("enginecheck.loader.sources.folders.open", deny, raising=False)
    assert code_of(fixture("llama")) == "source.denied"


@pytest.mark.parametrize(("status", "code"), [(403, "denied"), (404, "absent"), (500, "network"), (418, "network")])
def test_a_server(status, code, site):
    site.intercept = lambda request: request.send_error(status) or True
    assert code_of(f"{site.url}/model.gguf") == f"source.{code}"


def test_a_readable_source_has_none():
    assert enginecheck.check(fixture("llama")).to_dict()["error_code"] is None
