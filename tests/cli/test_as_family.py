"""`--as-family` on the command line and in the settings."""

from tests.support import copy_safetensors

NOVEL = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}


def test_the_headline_names_the_claim(cli, tmp_path):
    source = copy_safetensors("llama", tmp_path, config=NOVEL)
    for command in ([], ["inspect"]):
        result = cli(*command, source, "--as-family", "llama")
        assert (result.code, "llama by your claim" in result.words) == (0, True)


def test_run_and_verify_take_a_claim(cli, tmp_path):
    source = copy_safetensors("llama-chat", tmp_path, config=NOVEL)
    assert cli("run", source, "Hello", "--max-tokens", "2").code == 1
    assert cli("run", source, "Hello", "--max-tokens", "2", "--as-family", "llama").code == 0
    result = cli("verify", source, "--tokens", "8", "--as-family", "llama")
    assert (result.code, "is your claim" in result.words) == (0, True)


def test_a_name_that_is_no_family_is_wrong_usage(cli, tmp_path):
    result = cli(copy_safetensors("llama", tmp_path, config=NOVEL), "--as-family", "lama")
    assert (result.code, "did you mean 'llama'" in result.err) == (2, True)


def test_the_settings_take_a_claim(cli, tmp_path):
    source = copy_safetensors("llama", tmp_path, config=NOVEL)
    (tmp_path / "pyproject.toml").write_text('[tool.enginecheck]\nas-family = "llama"\n')
    assert cli(source, "--format", "json").json["claimed_family"] == "llama"
