"""An adapter in a model's folder, which transformers applies where peft is installed."""

import shutil

import pytest

from enginecheck import CheckpointError, NotFixed, Refused, check, fix, load
from tests.repair.support import lora
from tests.support import copy_safetensors, fixture

BESIDE = "file.adapter-beside"


@pytest.fixture
def folder(tmp_path):
    lora(tmp_path / "lora")
    return shutil.copytree(tmp_path / "lora", copy_safetensors("llama", tmp_path / "model"), dirs_exist_ok=True)


def codes(findings):
    return [each.code for each in findings]


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_it_is_refused_unless_it_is_waived(folder, name):
    (folder / "adapter_model.safetensors").rename(folder / name)
    for source in (folder, folder / "model.safetensors", folder / "config.json"):
        assert [(each.code, each.key) for each in check(source).refusals] == [(BESIDE, name)]
    with pytest.raises(Refused, match=name):
        load(folder)
    for waiver in (BESIDE, "file.*", name, "adapter_config.json"):
        report = check(folder, ignore=[waiver])
        assert (report.admitted, codes(report.waived), report.warnings) == (True, [BESIDE], ())


def test_only_that_very_adapter_may_be_passed(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    for adapter in (folder, tmp_path / "link", folder / "adapter_model.safetensors", folder / "adapter_config.json"):
        report = check(folder, adapter=adapter)
        assert (report.refusals, report.waived) == ((), ())
    assert codes(check(folder, adapter=tmp_path / "lora").refusals) == [BESIDE]


def test_a_pickled_adapter_is_not_mistaken_for_the_model(folder):
    (folder / "adapter_model.safetensors").unlink()
    (folder / "adapter_model.bin").write_bytes(b"PK\x03\x04" + bytes(60))
    with pytest.raises(CheckpointError, match=r"adapter_model\.bin is a zip archive"):
        check(folder, adapter=folder)


def test_another_file_does_not_stand_for_the_adapter(folder):
    (folder / "README.md").write_text("# My adapter")
    with pytest.raises(CheckpointError, match=r"README\.md is Markdown"):
        check(folder, adapter=folder / "README.md")


def test_the_remedy_works(folder, tmp_path):
    with pytest.raises(NotFixed) as refused:
        fix(folder, tmp_path / "out")
    assert codes(refused.value.refusals) == [BESIDE]
    fix(folder, tmp_path / "out", adapter=folder)
    fix(fixture("llama"), tmp_path / "apart", adapter=tmp_path / "lora")
    report = check(tmp_path / "out")
    assert (report.refusals, report.warnings) == ((), ())
    merged, apart = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "apart"))
    assert merged == apart


def test_on_servers(folder, hub, site):
    for server, source in ((hub, "org/tiny"), (site, f"{site.url}/model.safetensors")):
        shutil.copytree(folder, server.root, dirs_exist_ok=True)
        assert codes(check(source).refusals) == [BESIDE]
        assert check(source, adapter=source).admitted


def test_half_an_adapter_is_not_applied(folder):
    (folder / "adapter_config.json").rename(folder / "old.json")
    assert (check(folder).admitted, check(folder).warnings) == (True, ())
    (folder / "old.json").rename(folder / "adapter_config.json")
    (folder / "adapter_model.safetensors").unlink()
    assert (check(folder).admitted, codes(check(folder).warnings)) == (True, ["file.adapter-config"])
