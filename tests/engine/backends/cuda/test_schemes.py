"""Safetensors schemes, joined into blocks for the device, against the values that their makers' code gives."""

import numpy as np
import pytest

from enginecheck.engine import calls
from enginecheck.engine.backends.cuda import selftest
from enginecheck.engine.backends.cuda.device import Device
from enginecheck.engine.backends.cuda.source import MODULES
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.layout import BY_TENSOR, Layout
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.weights import Weights
from tests.engine.backends.native.bench import assert_close
from tests.engine.backends.native.test_matrices import multiplier
from tests.loader.formats.files import RECORDED, folded, recorded, write

SLOW = ("test_a_scheme_multiplies", "test_every_module")
# The others are reordered, have tiles of 16 columns, or have other widths than 4 and 8 bits.
ON_DEVICE = {"awq", "float_channel", "float_tensor", "fp8_tensor", "gptq_4", "gptq_4_v2", "gptq_8_channel"}
ON_DEVICE |= {"int_channel", "modelopt", "mxfp4", "packed_4", "packed_8_channel"}


@pytest.mark.parametrize("case", RECORDED)
def test_a_scheme_multiplies_as_its_makers_values_do(bench, case, tmp_path):
    tensors, config, expected = recorded(case)
    checkpoint = folded(write(tmp_path, tensors, config))
    whole = Weights(checkpoint)[next(iter(checkpoint.tensors))]
    matrix, values = whole.narrow(3, whole.rows - 3), expected.reshape(whole.rows, -1)[3:].astype(np.float64)
    x = bench.normal(20, matrix.columns)
    assert_close(multiplier(bench, matrix, tokens=17)(x, [1, 2, 17]), x @ values.T)
    assert bench.backends[-1].fallbacks == (() if case in ON_DEVICE else (matrix.format,))


@pytest.mark.parametrize("element", ["F8_E4M3", "F8_E5M2"])
def test_every_byte_of_fp8(bench, element):
    codes = Blocks(element, np.arange(256, dtype=np.uint8).repeat(32).reshape(256, 32), 32)
    parts = {"values": codes, "scales": Blocks("F32", np.float32([[1]]).view(np.uint8), 1)}
    matrix = Scaled.of("weight", Layout("FP8", BY_TENSOR), parts, (256, 32))
    (ids,), (out,) = bench.buffers(1, integer=True), bench.buffers(32)
    got = bench.run(calls.Lookup(out, ids, matrix), {ids: np.arange(256)[:, None]})
    assert bench.backends[-1].fallbacks == ()
    np.testing.assert_array_equal(got, codes.decode(slice(None)))


@pytest.mark.parametrize("precision", selftest.TOLERANCES)
@pytest.mark.parametrize("module", MODULES)
def test_every_module_passes_its_self_test(anywhere, module, precision):
    assert selftest._fault(module, Device(), precision) is None
