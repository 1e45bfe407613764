"""The parts of a target file that schema 2 added."""

import pickle
from pathlib import Path

import pytest

from enginecheck import TargetError, check, check_many, load_target
from enginecheck.lowering.target import shipped, shipped_path
from enginecheck.lowering.target_writer import to_toml
from tests.support import fixture


def written(folder, text, name="mine.toml"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def codes(name, target, container="safetensors"):
    return [each.code for each in check(fixture(name, container), target).refusals]


def test_a_family_has_lists_of_its_own(tmp_path):
    text = """extends = "builtin"
        [families.mistral]
        units.attention = ["grouped", "scale"]
        [families.llama.limits]
        layers = 1
        [gguf.qwen3.formats]
        matrix = ["Q8_0"]"""
    target = written(tmp_path, text)
    assert set(codes("mistral", target)) == {"attention.sliding-window"}
    assert codes("llama", target) == ["limit.layers"]
    assert set(codes("qwen3", target, "gguf")) == {"tensor.format"}
    assert codes("qwen2-window", target) == codes("qwen3", target) == []


def test_only_the_allowed_families_are_admitted(tmp_path):
    target = written(tmp_path, 'extends = "builtin"\nallowed_families = ["llama", "gemma3_text"]')
    assert codes("llama", target) == codes("gemma3_text", target, "gguf") == []
    (refusal,) = check(fixture("qwen2"), target).refusals
    assert (refusal.code, refusal.cause) == ("target.family", "target")
    assert "add `qwen2` to allowed_families" in refusal.remedy


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[sets]\nhead_size = [16, 64]\nkv_heads = [2]", []),
        ("[sets]\nhead_size = [64, 128]", ["limit.set"]),
        ("[limits]\nkv_heads = 1", ["limit.kv-heads"]),
        ("[multiples]\nkv_heads = 4", ["limit.multiple"]),
    ],
)
def test_sets_and_kv_heads(tmp_path, text, expected):
    assert codes("llama", written(tmp_path, f'extends = "builtin"\n{text}')) == expected  # 4 heads of 16, over 2


def test_a_file_extends_another_from_its_own_folder(tmp_path, monkeypatch):
    written(tmp_path, 'extends = "minimal"\n[sets]\nheads = [4]\n[families.llama.limits]\nlayers = 1', "base/a.toml")
    child = written(tmp_path, 'extends = "base/a.toml"\n[families.llama.limits]\nheads = 2')
    monkeypatch.chdir(tmp_path / "base")
    assert sorted(codes("llama", child)) == ["limit.heads", "limit.layers"]
    assert load_target(child).sets == {"heads": {4}}
    assert sorted(codes("llama", written(tmp_path, to_toml(load_target(child)), "flat.toml"))) == sorted(
        codes("llama", child)
    )


def test_a_measured_target_can_be_narrowed(tmp_path):
    target = written(tmp_path, 'extends = "transformers-4"\n[families.llama.limits]\nlayers = 1')
    assert load_target(target).families["families.llama"].reads
    assert {"limit.layers", "target.drift"} == set(codes("llama", target))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('extends = "mine.toml"', "leads back to itself"),
        ('extends = "gone.toml"', "no target to extend at .*gone.toml"),
        ('extends = "vlm"', "did you mean 'vllm'"),
        ("[sets]\nhead_size = 64", "list of whole numbers"),
        ("[sets]\nhead_size = []", "list of whole numbers"),
        ('allowed_families = "llama"', "list of strings"),
        ("families = 1", "must be a table"),
        ("[families.llama]\nread = []", "did you mean 'reads'"),
        ("[families.llama]\nreads = [1]", "list of strings"),
        ("[families.llama.limits]\nlayer = 1", r"in \[families.llama\].*did you mean 'layers'"),
        ("[measured]\nversion = 3", "must be a string"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, words):
    with pytest.raises(TargetError, match=words):
        load_target(written(tmp_path, text))


def test_a_shipped_file_gives_the_same_whole_as_one_family_at_a_time():
    target = load_target("ollama")
    assert load_target(Path(shipped_path("ollama"))) == target == pickle.loads(pickle.dumps(target))


def test_a_target_that_needs_nothing_new_is_written_in_schema_1():
    assert to_toml(load_target("minimal")).startswith("schema = 1\n")


def test_all_is_every_shipped_target():
    assert [each.target for each in check_many([fixture("llama")], "all")] == shipped()
    with pytest.raises(TargetError, match="several targets"):
        check(fixture("llama"), "all")
