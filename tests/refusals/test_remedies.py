"""A remedy is the refusal's own, names real values, and works when it is followed."""

import re
import shlex
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import enginecheck
from enginecheck.lowering.target_writer import to_toml
from enginecheck.refusals import UnreadTensor
from enginecheck.refusals.catalogue import CAUSES, catalogue, examples
from enginecheck.refusals.kinds import KINDS
from enginecheck.refusals.remedies import filled, sentences
from tests.released.interface import run
from tests.support import MODELS, copy_safetensors, fixture, fixture_names

MINIMAL = enginecheck.load_target("minimal")


def spans(refusal, start):
    return [span for span in re.findall("`([^`]*)`", refusal.remedy) if span.startswith(start)]


def with_lines(tmp_path, target, refusal):
    """The target, edited as the remedy says."""
    table, lines = re.match(r"List it under \[(\w+)\]: (.*?`)\.", refusal.remedy).groups()
    text = to_toml(target)
    text += f"\n[{table}]\n" * (f"[{table}]" not in text)
    for line in re.findall("`([^`]*)`", lines):
        before, after = text.split(f"[{table}]\n")
        after = re.sub(rf"(?m)^{line.split()[0]} = (\[[^\]]*\]|.*)\n", "", after, count=1)
        text = f"{before}[{table}]\n{line}\n{after}"
    (tmp_path / "mine.toml").write_text(text)
    return enginecheck.load_target(tmp_path / "mine.toml")


@pytest.mark.parametrize("name", fixture_names()[::6])
def test_the_lines_of_the_remedies_make_a_target_that_admits(name, tmp_path):
    target = replace(MINIMAL, formats=dict.fromkeys(MINIMAL.formats, frozenset({"F32"})))
    target = replace(target, limits={"layers": 1, "context": 8}, multiples={"hidden_size": 48})
    while refusals := enginecheck.check(MODELS / name, target).refusals:
        target = with_lines(tmp_path, target, refusals[0])
        assert refusals[0] not in enginecheck.check(MODELS / name, target).refusals
    assert target.limits["context"] > 8


def test_a_window_names_its_line_its_context_and_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refusal = enginecheck.check(MODELS / "mistral", "minimal").refusals[0]
    assert '"sliding-window"' in spans(refusal, "attention = [")[0]
    assert spans(refusal, "--") == ["--context 7"]
    assert enginecheck.check(MODELS / "mistral", "minimal", context=7).admitted
    assert run(*shlex.split(spans(refusal, "enginecheck fix")[0])[1:], "--isolated")[0] == 0
    assert enginecheck.check("fixed", "minimal").admitted


def test_the_lists_of_a_known_engine_are_not_offered_for_editing(tmp_path):
    folder = copy_safetensors("llama", tmp_path, config={"is_causal": False})
    assert {each.remedy for each in enginecheck.check(folder).refusals} == {
        "If the model was trained with a causal mask, remove `is_causal`. "
        "An engine other than `builtin` may compute the model as it is."
    }


@pytest.mark.parametrize("name", ["a b", "$(touch ran)", "it's; true", "-x", "*"])
def test_a_name_in_a_command_is_one_argument(name, tmp_path):
    (span,) = spans(UnreadTensor(name), "--ignore")
    done = subprocess.run(["sh", "-c", f"printf '%s\\n' {span}"], capture_output=True, text=True, cwd=tmp_path)
    assert (done.stdout.splitlines(), list(tmp_path.iterdir())) == (["--ignore", name], [])


@pytest.mark.parametrize("name", ["a`b", "\x1b[2J", "x" * 2000])
def test_a_name_that_cannot_be_shown_stays_a_placeholder(name):
    assert spans(UnreadTensor(name), "--") == ["--ignore TENSOR"]


def test_a_value_is_not_filled_in_again():
    assert filled("KEY: `KEY` in `SOURCE`.", {"KEY": "SOURCE", "SOURCE": "m"}) == "KEY: `SOURCE` in `m`."


def test_a_full_stop_in_a_span_ends_no_sentence():
    assert sentences("Use `a. B` in config.json. `c` too. Or not") == [
        "Use `a. B` in config.json.",
        "`c` too.",
        "Or not",
    ]


def test_each_refusal_has_a_cause():
    assert {entry.cause for entry in catalogue().values() if entry.kind in KINDS} == CAUSES.keys()
    assert {entry.cause for entry in catalogue().values() if entry.kind not in KINDS} == {""}


@pytest.mark.parametrize(
    ("edits", "target", "cause"),
    [
        ({"tensors": {"extra.weight": np.ones(2, np.float32)}}, "builtin", "checkpoint"),
        ({"config": {"hidden_act": "relu"}}, "minimal", "target"),
        ({"config": {"model_type": "newer", "architectures": ["NewerForCausalLM"]}}, "builtin", "unknown"),
    ],
)
def test_causes(edits, target, cause, tmp_path):
    report = enginecheck.check(copy_safetensors("llama", tmp_path, **edits), target)
    assert (
        {each.cause for each in report.refusals} == {each["cause"] for each in report.to_dict()["refusals"]} == {cause}
    )


def test_a_gguf_is_fixed_into_a_file():
    refusal = enginecheck.check(fixture("gemma2", "gguf"), "minimal").refusals[0]
    assert spans(refusal, "enginecheck fix")[0].endswith("-o fixed.gguf")


def test_explain_gives_why_and_an_example():
    assert examples().keys() <= catalogue().keys()
    assert {tuple(each) for each in examples().values()} == {("why", "example")}
    code, out = run("explain", "attention.sliding-window")
    assert (code, re.findall(r"(?m)^  (\w+)", out)) == (
        0,
        ["kind", "cause", "meaning", "why", "example", "keys", "remedy"],
    )


@pytest.mark.parametrize(
    "edits",
    [
        {"config": {"num_hidden_layers": 1}},
        {"tensors": {f"model.layers.{n % 2}.spare.{n}.weight": np.ones(2, np.float32) for n in range(12)}},
    ],
    ids=["layers", "folded"],
)
def test_one_waiver_covers_all_that_a_refusal_stands_for(edits, tmp_path):
    folder = copy_safetensors("llama", tmp_path, **edits)
    (refusal,) = enginecheck.check(folder).refusals
    assert run(folder, "--isolated", *shlex.split(spans(refusal, "--ignore")[0]))[0] == 0


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("llama", {"max_position_embeddings": 1 << 20}, {"memory": "100MiB"}),
        ("llama", {"sliding_window": 9}, {}),
    ],
    ids=["memory", "trimmed cache"],
)
def test_the_context_of_a_remedy_is_admitted(name, config, options, tmp_path):
    folder = copy_safetensors(name, tmp_path, config=config)
    (context,) = {int(spans(each, "--context")[0].split()[1]) for each in enginecheck.check(folder, **options).refusals}
    assert enginecheck.check(folder, context=context, **options).admitted
    assert not enginecheck.check(folder, context=context + 1, **options).admitted


def test_fix_does_not_advise_what_it_has_just_tried():
    def advised(**options):
        with pytest.raises(enginecheck.NotFixed) as refused:
            enginecheck.fix(MODELS / "gemma2", target="minimal", dry_run=True, **options)
        assert all(each.remedy for each in refused.value.refusals)
        return {span.split()[5] for each in refused.value.refusals for span in spans(each, "enginecheck fix")}

    assert advised() == {"--approximate", "--context"}
    assert advised(approximate=True, context=7) == set()
