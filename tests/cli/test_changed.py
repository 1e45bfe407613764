"""--changed, as the pre-commit hooks run it. `.ci/hooks` runs them under pre-commit itself."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.cli.registries import adapter, put, put_gguf, sharded, split_gguf
from tests.support import copy_safetensors, fixture

pytestmark = pytest.mark.usefixtures("offline")
HOOKS = {
    hook["id"]: hook for hook in yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
}


@pytest.fixture
def hook(cli):
    """Gives the sources that a hook checks for these changed files."""
    copy_safetensors("llama-chat", "m/chat")
    put_gguf("m/chat/chat.gguf")
    put("m/chat/additional_chat_templates/tools.jinja", "{{ messages }}")
    shutil.copy(fixture("llama"), "m/chat/draft.safetensors")
    sharded("m/big", below="shards/")
    sharded("flat")
    split_gguf("g/tiny.gguf"), put_gguf("g/other.gguf")
    copy_safetensors("llama", "st")
    (
        put("st/modules.json", [{"path": path, "type": "a.Module"} for path in ("", "1_Pooling")]),
        put("st/1_Pooling/config.json", {}),
    )
    adapter("m/lora", "/trained/at/flat")
    put("web/config.json", "{ // a comment"), put("config.json", {"port": 80})
    put("plans/config.json", fixture("llama").with_name("config.json").read_bytes())

    def run(name, *files):
        picked = [file for file in files if re.search(HOOKS[name]["files"], file)]
        result = cli(*shlex.split(HOOKS[name]["entry"])[1:], "--format", "json", *picked)
        if not result.out:
            assert (result.code, "nothing was checked" in result.err) == (0, True)
            return []
        return [each["source"] for each in result.json.get("reports", [result.json])]

    return run


def test_a_changed_file_finds_its_checkpoint(hook):
    want = {
        "m/chat/config.json m/chat/model.safetensors": ["m/chat"],
        "m/chat/tokenizer.json": ["m/chat"],
        "m/chat/chat_template.jinja": ["m/chat"],
        "m/chat/additional_chat_templates/tools.jinja": ["m/chat"],
        "m/chat/chat.gguf": ["m/chat/chat.gguf"],
        "m/chat/draft.safetensors": ["m/chat/draft.safetensors"],
        "m/big/shards/model-00002-of-00003.safetensors m/big/model.safetensors.index.json": ["m/big"],
        "flat/model-00001-of-00003.safetensors flat/model-00003-of-00003.safetensors flat/config.json": ["flat"],
        "g/tiny-00002-of-00002.gguf": ["g/tiny-00001-of-00002.gguf"],
        "g/mmproj-F16.gguf": ["g/other.gguf", "g/tiny-00001-of-00002.gguf"],
        "st/1_Pooling/config.json": ["st"],
        "m/lora/adapter_config.json m/lora/adapter_model.safetensors": ["m/lora"],
        "web/config.json config.json plans/config.json m/chat/results.json flat/optimizer.safetensors": [],
        "mistyped/model.gguf": ["mistyped/model.gguf"],
    }
    assert {files: hook("enginecheck", *files.split()) for files in want} == want


def test_the_hook_for_configs_takes_only_those_of_models(hook):
    files = "web/config.json", "config.json", "plans/config.json", "flat/config.json"
    assert hook("enginecheck-config", *files) == ["plans/config.json", "flat"]


def test_the_verdict_is_the_whole_checkpoints(cli, monkeypatch):
    copy_safetensors("llama", "bases/tiny"), adapter("lora", "acme/tiny")
    assert cli("--changed", "lora/adapter_config.json").code == 0
    monkeypatch.chdir("bases/tiny")
    assert cli("--changed", "config.json").code == 0
    put("config.json", "{")
    assert cli("--changed", "config.json").code == 2
