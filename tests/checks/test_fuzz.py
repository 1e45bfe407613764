"""Any config and any target file gives a verdict or a clear error. The header readers are fuzzed in tests/loader."""

import json
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from enginecheck import TargetError, check, load, load_target
from enginecheck.checks.judging import judge
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.lowering.target import shipped_path
from tests import support

CONFIGS = {
    path.parent: json.loads(path.read_text())
    for path in sorted(support.FIXTURES.glob("*/*/config.json"))
    if path.with_name("model.safetensors").exists()
}
GGUFS = support.fixture_names("gguf")
NUMBERS = st.sampled_from(
    [0, 1, 2, 3, -1, 7, 2**31, 2**40, 10**400, 0.0, 0.5, 1.0, -2.5, 1e-320, 1e300, math.inf, math.nan]
)
SCALARS = NUMBERS | st.sampled_from([None, True, False, "", "x", "yarn", "sliding_attention", "\ud800"])
KEYS = st.sampled_from(["rope_type", "factor", "rope_theta", "full_attention", "0", "1", "head_dim", "model_type"])
VALUES = (
    SCALARS | st.lists(SCALARS | st.just([]), max_size=4) | st.dictionaries(KEYS, SCALARS | st.just({}), max_size=3)
)
STRAYS = ("layer_types", "rope_scaling", "per_layer_config", "auto_map", "sliding_window", "is_causal", "dtype")
SHAPING = ("hidden_size", "vocab_size", "n_embd", "num_hidden_layers")  # the tensors hold these


def is_well_formed(report):
    """Its JSON is strict, and it refuses just where it has reasons, each of them documented."""
    document = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    reasons = [bool(each["message"] and each["remedy"]) for each in document["refusals"]]
    return all(reasons) and document["verdict"] == ("refused" if reasons else "admitted")


def logits(source, **options):
    with load(source, "numpy", **options) as engine, np.errstate(all="ignore"):
        return engine.logits([0])


def fuzzing(examples):
    return settings(derandomize=True, max_examples=examples, deadline=None, database=None)


def paths(table, prefix=""):
    for key, value in table.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from paths(value, f"{prefix}{key}.")


@fuzzing(300)
@given(st.sampled_from(list(CONFIGS)), st.data())
def test_any_config_gives_a_verdict(folder, data):
    key = data.draw(st.sampled_from([*paths(CONFIGS[folder]), *STRAYS]))
    config = support.edited(CONFIGS[folder], {key: data.draw(VALUES)})
    examined = examine(folder, Options(config=config))
    report, minimal = (judge(examined, load_target(target)) for target in ("builtin", "minimal"))
    assert is_well_formed(report)
    assert is_well_formed(minimal)
    if minimal.admitted:  # which judges no tower
        assert report.admitted or check(folder, config=config, text_only=True).admitted
    outer = "text_config" in config and (config.get("model_type"), key) == ("paligemma", "vocab_size")  # it is unused
    if key in SHAPING and not outer and config[key] != CONFIGS[folder][key]:
        assert not report.admitted
    if report.admitted and examined.traced.generates and not examined.traced.task.encoder_decoder:
        assert logits(folder, config=config).shape == logits(folder).shape


@fuzzing(60)
@given(st.sampled_from(GGUFS), st.data())
def test_any_metadata_gives_a_verdict(tmp_path_factory, name, data):
    source = support.GgufFile(support.fixture(name, "gguf"))
    key = data.draw(st.sampled_from([key for key in source.metadata if key != "general.architecture"]))
    value = data.draw(
        st.sampled_from([0, 1, 3, 2**32 - 1, -1, 0.0, -1.0, math.inf, math.nan, True, "x", [0, 1], [0.5]])
    )
    file = source.write(tmp_path_factory.mktemp("fuzz") / "model.gguf", metadata={key: value})
    report, llama_cpp = (check(file, target) for target in ("builtin", "llama.cpp"))
    assert is_well_formed(report)
    assert is_well_formed(llama_cpp)
    if key.endswith((".embedding_length", ".block_count")) and value != source.metadata[key]:
        assert not report.admitted
        assert not llama_cpp.admitted
    if report.admitted:
        assert np.isfinite(logits(file)).all()


@fuzzing(150)
@given(
    st.integers(0, 1200), st.integers(0, 20), st.binary(max_size=4) | st.sampled_from([b"[[limits]]\n", b"=1\n", b'"'])
)
def test_any_target_file_loads_or_says_why_not(tmp_path_factory, start, length, insert):
    with open(shipped_path("minimal"), "rb") as file:
        text = file.read()
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_bytes(text[:start] + insert + text[start + length :])
    try:
        target = load_target(path)
    except TargetError as error:
        assert str(path) in str(error)
    else:
        assert target.features <= load_target("minimal").features
