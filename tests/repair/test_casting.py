"""Casts for a target that has neither the source's format nor F32, held to NumPy's own float16."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import enginecheck
from enginecheck.cli import invoke
from tests.loader.formats.files import Raw, write
from tests.loader.formats.twins import safetensors_twins
from tests.repair.support import codes, config_of, logits, without
from tests.support import FIXTURES, fixture, read_config, read_tensors, recorded, relative_error

HALF = without(formats=["F16"])
UP = "model.layers.0.mlp.up_proj.weight"


def in_bf16(folder, *first):
    """The llama fixture with values that F16 holds, but for the `first` of one matrix."""
    values = {name: np.where(np.abs(each) < 2**-14, 0, each) for name, each in read_tensors("llama").items()}
    values[UP][0, : len(first)] = first
    halves = {name: (each.astype(np.float32).view(np.uint32) >> 16).astype("<u2") for name, each in values.items()}
    tensors = {name: Raw("BF16", each.shape, each.tobytes()) for name, each in halves.items()}
    return write(folder, tensors, read_config("llama")), values


@pytest.mark.parametrize(
    ("first", "cost"),
    [
        ((2.0**-24, 8.0), "holds every value"),
        ((2.0**-30, 1.25 * 2.0**-23), "rounds 2 of {:,} values, 1 of them to zero"),
    ],
)
def test_bf16_is_cast_and_the_cost_is_told(first, cost, tmp_path):
    source, values = in_bf16(tmp_path / "source", *first)
    assert f"`enginecheck fix {source} -t TARGET -o fixed`" in enginecheck.check(source, HALF).refusals[0].remedy
    result = enginecheck.fix(source, tmp_path / "out", HALF)
    (cast,) = (each for each in result.rewrites if each.code == "fix.cast")
    assert cast.message.endswith(cost.format(sum(each.size for each in values.values())))
    assert (result.exact, config_of(tmp_path / "out")["dtype"]) == (cost.startswith("holds"), "float16")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert {name: each.tobytes() for name, each in written.items()} == {
        name: each.astype(np.float16).tobytes() for name, each in values.items()
    }


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_value_that_would_overflow_is_refused(dry_run, tmp_path):
    source, _ = in_bf16(tmp_path / "source", -65536.0)
    with pytest.raises(enginecheck.NotFixed) as refused:
        enginecheck.fix(source, tmp_path / "out", HALF, approximate=True, dry_run=dry_run)
    (refusal,) = refused.value.refusals
    assert (refusal.code, refusal.tensor, "65536" in refusal.message) == ("fix.overflow", UP, True)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "spelling", "lacking"),
    [("llama", "gguf", ()), ("granite", "safetensors", ("block.scale",)), ("gemma3", "safetensors", ())],
)
def test_every_tensor_is_cast(name, spelling, lacking, tmp_path):
    result = enginecheck.fix(fixture(name, spelling), f"{tmp_path}/out/", without(*lacking, formats=["F16"]))
    assert list(result.report.model.formats) == ["F16"]
    # F16 rounds by up to 2^-11, where a folded scale needs more bits than that.
    assert relative_error(logits(result.output, recorded(name).ids), recorded(name).logits) < 5e-3


def test_a_scheme_is_decoded_into_the_format(tmp_path):
    source, twin = safetensors_twins("gptq", tmp_path)
    result = enginecheck.fix(source, tmp_path / "out", HALF)
    assert ("quantization_config" in config_of(tmp_path / "out"), "fix.cast" in codes(result)) == (False, True)
    written, wanted = (load_file(each / "model.safetensors") for each in (tmp_path / "out", twin))
    assert np.array_equal(written[UP], wanted[UP].astype(np.float16))


def test_the_command_reports_the_loss_of_a_vision_model(tmp_path, capfd):
    (tmp_path / "half.toml").write_text(
        'extends = "builtin"\n[formats]\nmatrix = ["F16"]\nembedding = ["F16"]\nvector = ["F16"]\n'
    )
    line = ["fix", str(FIXTURES / "vision" / "vit"), "-t", str(tmp_path / "half.toml"), "-o", str(tmp_path / "out")]
    assert invoke(line) == 0
    assert "of BF16 to F16" in capfd.readouterr().out
