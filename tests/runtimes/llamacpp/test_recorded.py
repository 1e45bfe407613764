"""The target agrees with what the real converter and llama.cpp did, in both directions."""

import pytest

import enginecheck
from enginecheck.runtimes import trials
from enginecheck.runtimes.comparing import compare_reading
from tests import support
from tests.loader.formats import twins
from tests.runtimes.llamacpp import conversions, findings
from tests.runtimes.llamacpp.conversions import is_faithful

# To stay quick, the default run takes every twelfth line, and `-m oracle` has the others.
SHARES = pytest.mark.parametrize("default", [True, pytest.param(False, marks=pytest.mark.oracle)])
WITH_REMEDIES = ("llama", "gpt2", "deepseek_v3")
# Its context_length becomes 0. llama.cpp then runs only if it is given a context, as it was for the record.
WITHOUT_A_CONTEXT = ("falcon_h1", ["max_position_embeddings"])


def share(lines, default):
    return [line for place, line in enumerate(lines) if (place % 12 == 0) == default]


@SHARES
@pytest.mark.parametrize("name", conversions.names())
def test_no_drift_is_admitted_and_no_faithful_conversion_refused(name, default, tmp_path, monkeypatch):
    if name not in WITH_REMEDIES:  # trying a remedy takes another comparison, and changes no verdict
        monkeypatch.setattr(trials, "compare_with_remedies", lambda runtime: compare_reading(runtime).findings)
    admitted, refused = [], []
    for line in share(conversions.lines(name), default):
        report = conversions.verdict(name, line, tmp_path)
        if report.admitted and not is_faithful(name, line):
            admitted.append(line)
        # What `builtin` refuses has no one model to keep, such as a window that only transformers' cache applies.
        if (
            not report.admitted
            and is_faithful(name, line)
            and conversions.verdict(name, line, tmp_path, "builtin").admitted
        ):
            refused.append((line, str(report.refusals[0])))
    assert admitted == []
    assert [each for each in refused if (name, each[0].get("remove")) != WITHOUT_A_CONTEXT] == []


@pytest.mark.parametrize("line", conversions.lines("schemes"), ids=lambda line: line["scheme"])
def test_quantised_sources(line, tmp_path):
    quantised, _ = twins.safetensors_twins(line["scheme"], tmp_path)
    refusals = [each for each in enginecheck.check(quantised, "llama.cpp").refusals if each.kind != "Format"]
    assert [each.key.partition(".")[0] for each in refusals] == (
        [] if is_faithful("llama", line) else ["quantization_config"]
    )


LOADING, SWEEP = conversions.lines("loading"), conversions.lines("sweep")
REFUSED = conversions.refused_though_loading()


def of(name, lines):
    return [line for line in lines if line["fixture"] == name]


@SHARES
@pytest.mark.parametrize("name", sorted({line["fixture"] for line in LOADING}))
def test_a_gguf_is_admitted_if_it_loads(name, default, tmp_path):
    source, wrong = support.GgufFile(support.fixture(name, "gguf")), []
    for line in share(of(name, LOADING), default):
        file = conversions.write_gguf(source, line, tmp_path / "model.gguf")
        admitted = enginecheck.check(file, "llama.cpp", ignore=["*"]).admitted
        if admitted != (line["loads"] and conversions.label(line) not in REFUSED):
            wrong.append(conversions.label(line))
    assert wrong == []


@SHARES
@pytest.mark.parametrize("name", sorted({line["fixture"] for line in SWEEP}))
def test_both_verdicts_hold_on_the_sweep(name, default, tmp_path):
    source, wrong = conversions.widened(name, tmp_path / "model.gguf"), []
    for line in share(of(name, SWEEP), default):
        file, label = conversions.write_gguf(source, line, tmp_path / "model.gguf"), conversions.label(line)
        builtin, own = enginecheck.check_many([file], ["builtin", "llama.cpp"]) if line["loads"] else (None, None)
        if fault := conversions.false_admit(line, file, builtin):
            wrong.append(f"{label}: {fault}")
        if own and own.admitted == (label in REFUSED):
            wrong.append(f"{label}: refused.txt has the other verdict")
    assert wrong == []


def test_each_pinned_refusal_is_of_a_file_that_loads():
    assert {conversions.label(line) for line in (*LOADING, *SWEEP) if line["loads"]} >= REFUSED


@pytest.mark.parametrize(
    "edit",
    [
        *({"llama.attention.causal": False}, {"llama.new_key": 1}, {"llama.attention.scale": 0.4}),
        *({"tokenizer.ggml.pre": "superbpe"}, {"prism.hadamard.version": 1}),
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_what_only_the_builtin_engine_minds_is_admitted(edit, tmp_path):
    line = next(line for line in LOADING if line["fixture"] == "llama" and edit.items() <= line.get("set", {}).items())
    file = conversions.write_gguf(support.GgufFile(support.fixture("llama", "gguf")), line, tmp_path / "model.gguf")
    builtin, report = (enginecheck.check(file, target) for target in ("builtin", "llama.cpp"))
    assert line["loads"]
    assert builtin.refusals or builtin.warnings
    assert (report.refusals, report.warnings) == ((), ())


def test_the_published_table_is_current():
    assert findings.PAGE.read_text(encoding="utf-8") == findings.page(), (
        "run: python -m tests.runtimes.llamacpp.findings"
    )
