"""`diff` and `verify` on the command line."""

import json

import numpy as np

from tests.support import REMOVE, copy_safetensors, fixture, recorded


def test_diff(cli):
    same = cli("diff", fixture("llama-q4_0"), fixture("llama-q4_0", "gguf"), "--deep")
    assert (same.code, same.out.startswith("✓ same"), "largest errors" in same.out) == (0, True, True)
    pair = fixture("mistral"), fixture("mistral", "gguf")
    lost = cli("diff", *pair)
    assert (lost.code, "sliding window, layers 0, 1 A 7 B none keys sliding_window" in lost.words) == (1, True)
    found = json.loads(cli("diff", *pair, "--format", "json").out)
    assert (found["verdict"], found["differences"][0]["keys"]) == ("different", ["sliding_window"])


def test_verify(cli, tmp_path):
    agreed = cli("verify", fixture("llama-chat"), "--text", "What is the capital of France?")
    assert (agreed.code, "first to diverge no unit" in agreed.words) == (0, True)
    arguments = ("verify", fixture("mistral", "gguf"), "--against", fixture("mistral"), "--max-kl", 0.001)
    drifted = cli(*arguments)
    assert (drifted.code, "first to diverge layer 0" in drifted.words, "█" * 20 in drifted.out) == (1, True, True)
    assert json.loads(cli(*arguments, "--format", "json").out)["first_divergent"]["layer"] == 0
    np.savez(tmp_path / "mine.npz", ids=recorded("llama").ids, logits=recorded("llama").logits)
    assert [cli("verify", fixture(name), "--logits", "mine.npz").code for name in ("llama", "qwen3")] == [0, 1]


def test_a_failure_is_one_json_object(cli, tmp_path):
    for arguments in (("diff", "./absent", fixture("llama")), ("verify", fixture("llama"), "--logits", "absent")):
        failed = cli(*arguments, "--format", "json")
        assert (failed.code, "absent" in json.loads(failed.out)["error"], "absent" in failed.err) == (2, True, True)
    refused = cli(
        "verify", copy_safetensors("llama", tmp_path / "m", tensors={"lm_head.weight": REMOVE}), "--format", "json"
    )
    assert (refused.code, refused.json["verdict"]) == (1, "refused")


def test_without_a_limit_it_only_measures(cli):
    arguments = ("verify", fixture("qwen3"), "--against", fixture("llama"))
    unlimited = cli(*arguments)
    assert (unlimited.code, unlimited.out.startswith("! measured"), "passed" in unlimited.out) == (0, True, False)
    assert "(no limit; --max-kl sets one)" in unlimited.words
    assert cli(*arguments, "--max-kl", 100).out.startswith("✓ passed")
    found = [
        json.loads(cli(*arguments, *limit, "--format", "json").out)
        for limit in ((), ("--max-kl", 100), ("--max-kl", 0))
    ]
    assert [(each["verdict"], each["judged"]) for each in found] == [
        ("passed", False),
        ("passed", True),
        ("failed", True),
    ]


def test_equal_tensors_are_not_ranked(cli):
    assert (
        "All 21 tensors are equal." in cli("diff", fixture("llama-chat"), fixture("llama-chat", "gguf"), "--deep").words
    )


def test_diff_says_when_it_cannot_tell(cli, tmp_path):
    folder = copy_safetensors("llama", tmp_path / "m", config={"model_type": "novel"})
    found = cli("diff", folder, folder)
    assert (found.code, found.out.startswith("! cannot tell"), "different" in found.out) == (1, True, False)
