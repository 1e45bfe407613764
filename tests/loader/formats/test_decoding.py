"""Every format gives the values that its makers' code gives, whichever rows are asked for."""

import gguf
import numpy as np
import pytest

from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.types import GGML_BLOCKS, GGML_TYPES
from enginecheck.loader.weights import Weights
from enginecheck.refusals import CheckpointError
from tests.loader.formats.files import RECORDED, Raw, folded, recorded, write
from tests.loader.formats.twins import SCHEMES, quantised_llama, random_blocks

MODULE = "model.layers.0.mlp.up_proj"


def assert_rows(stored, expected):
    rows = len(expected)
    assert (stored.rows, stored.columns) == expected.shape
    for chosen in (slice(None), slice(3, rows - 2), slice(1, None, 3), slice(2, 2), np.array([rows - 1, 0, 5, 5, 2])):
        got = stored.decode(chosen)
        assert got.dtype == np.float32
        np.testing.assert_array_equal(got, expected[chosen])
    inner = stored.narrow(1, rows - 2).narrow(2, 7)
    inner.release()
    np.testing.assert_array_equal(inner.decode(slice(None)), expected[3:10])
    np.testing.assert_array_equal(inner.decode(np.array([6, 0], np.int32)), expected[[9, 3]])
    with pytest.raises(IndexError):
        inner.decode(np.array([7]))
    with pytest.raises(ValueError, match="outside"):
        inner.narrow(5, 3)


@pytest.mark.parametrize("case", RECORDED)
def test_a_scheme_decodes_as_its_makers_do(case, tmp_path):
    tensors, config, expected = recorded(case)
    checkpoint = folded(write(tmp_path, tensors, config))
    assert (checkpoint.findings.refusals, checkpoint.findings.warnings) == ([], [])
    (info,) = checkpoint.tensors.values()
    assert info.shape == expected.shape
    assert info.nbytes == sum(len(raw.data) for name, raw in tensors.items() if "input_scale" not in name)
    stored = Weights(checkpoint)[info.name]
    assert stored.format == info.format
    assert_rows(stored, expected.reshape(-1, expected.shape[-1]))
    with pytest.raises(ValueError, match="transposed"):
        stored.transposed()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_model_has_the_tensors_of_its_twin(scheme, tmp_path):
    config, tensors, _, twin = quantised_llama(scheme)
    checkpoint = folded(write(tmp_path, tensors, config))
    assert (checkpoint.findings.refusals, checkpoint.findings.warnings) == ([], [])
    assert checkpoint.tensors.keys() == twin.keys()
    weights = Weights(checkpoint)
    for name, values in twin.items():
        np.testing.assert_array_equal(weights.array(name), values)


def test_mxfp4_is_repacked_into_ggmls_layout_for_the_narrowed_rows(tmp_path):
    tensors, config, expected = recorded("mxfp4")
    bank = Weights(folded(write(tmp_path, tensors, config)))["model.layers.0.mlp.experts.down_proj"]
    expert = bank.narrow(6, 6)
    assert expert.raw is expert.raw
    np.testing.assert_array_equal(gguf.dequantize(expert.raw, gguf.GGMLQuantizationType.MXFP4), expected[1])


@pytest.mark.parametrize("format", GGML_BLOCKS)
def test_ggml_blocks_decode_unaligned(format):
    raw = random_blocks(format, 12, 512)
    shifted = np.frombuffer(b"\0" + raw.tobytes(), np.uint8)[1:].reshape(raw.shape)
    assert_rows(Blocks(format, shifted, 512), gguf.dequantize(raw, gguf.GGMLQuantizationType[format]))


def test_the_sizes_of_ggml_types_are_those_of_the_gguf_package():
    theirs = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
    assert {id: GGML_TYPES[id] for id in theirs} == theirs


@pytest.mark.parametrize(
    ("format", "values"),
    [
        ("F8_E4M3", {0x01: 2**-9, 0x08: 2**-6, 0x38: 1, 0x7E: 448, 0xFE: -448, 0x7F: np.nan, 0xFF: np.nan}),
        ("F8_E5M2", {0x01: 2**-16, 0x04: 2**-14, 0x3C: 1, 0x7B: 57344, 0xFC: -np.inf, 0x7D: np.nan}),
        ("F8_E8M0", {0: 2**-127, 127: 1, 254: 2.0**127, 255: np.nan}),
    ],
)
def test_the_ends_of_each_eight_bit_float(format, values):
    got = Blocks(format, np.array([list(values)], np.uint8), len(values)).decode(slice(None))
    np.testing.assert_array_equal(got[0], np.array(list(values.values()), np.float32))


@pytest.mark.parametrize(
    ("case", "piece", "change", "words"),
    [
        ("gptq_4", "g_idx", lambda values: values + 1, "g_idx"),
        ("gptq_4", "g_idx", lambda values: values - 1, "g_idx"),
        ("packed_4", "weight_shape", lambda values: values // 2, "weight_shape"),
    ],
)
def test_a_part_with_impossible_values_is_an_error(case, piece, change, words, tmp_path):
    tensors, config, _ = recorded(case)
    raw = tensors[f"{MODULE}.{piece}"]
    values = change(np.frombuffer(raw.data, {"I32": np.int32, "I64": np.int64}[raw.dtype]))
    tensors[f"{MODULE}.{piece}"] = Raw(raw.dtype, raw.shape, values.tobytes())
    with pytest.raises(CheckpointError, match=words):
        Weights(folded(write(tmp_path, tensors, config)))[f"{MODULE}.weight"]
