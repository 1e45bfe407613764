"""A config given as a mapping is judged as its file is."""

import json
from copy import deepcopy

import pytest

from enginecheck import CheckpointError, check
from enginecheck.loader import open_checkpoint
from tests.support import copy_safetensors, fixture, read_config

LIMIT = {"time_step_limit": [0.0, {"__float__": "Infinity"}]}  # as transformers 5 saves it


@pytest.mark.parametrize("config_only", [False, True])
def test_tagged_floats(tmp_path, config_only):
    folder = copy_safetensors("bamba", tmp_path / "model", config=LIMIT)
    file = (folder / "config.json").rename(tmp_path / "config.json")
    mapping = json.loads(file.read_text())
    before = deepcopy(mapping)
    want, got = (check(folder, config=each, config_only=config_only) for each in (file, mapping))
    assert got.admitted
    assert (got.warnings, got.notes, got.memory) == (want.warnings, want.notes, want.memory)
    assert mapping == before


def test_a_mapping_is_read_as_json_would_hold_it():
    config = {"id2label": {0: "cat"}, "text_config": {"limit": (0, {"__float__": "-Infinity"})}}
    want = {"id2label": {"0": "cat"}, "text_config": {"limit": [0, -float("inf")]}}
    assert open_checkpoint(fixture("llama"), config=config).config == want
    config["itself"] = config
    with pytest.raises(CheckpointError, match="nested deeper"):
        check(fixture("llama"), config=config)


def test_the_config_alone_is_judged_whatever_the_source():
    report = check(fixture("llama", "gguf"), config=read_config("qwen2"), config_only=True)
    assert (report.admitted, report.model.family) == (True, "qwen2")
