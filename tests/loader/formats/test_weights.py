"""Mapping files, and passing over their values."""

import mmap
import os

import gguf
import numpy as np
import pytest

from enginecheck.loader import open_checkpoint
from enginecheck.loader.formats import scan
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.scan import count_nonfinite, is_all_zero
from enginecheck.loader.formats.small import read_small
from enginecheck.loader.formats.types import FLOATS, GGML_BLOCKS, GGML_BY_NAME
from enginecheck.loader.weights import Weights
from enginecheck.refusals import CheckpointError
from tests.loader.formats.files import RECORDED, Raw, folded, recorded, write
from tests.loader.formats.twins import random_blocks
from tests.support import SPELLINGS, copy_gguf, fixture, read_tensors

VALUES = (np.arange(70 * 6, dtype=np.float32).reshape(70, 6) % 128 - 64) / 4  # exact in every float type


def in_format(values, format):
    if format == "BF16":
        return Raw(format, values.shape, (values.view(np.uint32) >> 16).astype(np.uint16).tobytes())
    return values.astype(f"f{int(format[1:]) // 8}")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_arrays_are_those_of_the_containers_own_reader(spelling):
    weights = Weights(open_checkpoint(fixture("llama", spelling)))
    weights.fetch()
    for name, values in read_tensors("llama", spelling).items():
        np.testing.assert_array_equal(weights.array(name), values, strict=True)


@pytest.mark.parametrize("format", FLOATS)
def test_floats_of_any_rank(format, tmp_path):
    shaped = {"matrix": VALUES, "scalar": np.array(2, np.float32), "vector": VALUES[0], "empty": VALUES[:0]}
    shaped["bank"] = VALUES.reshape(7, 10, 6)
    checkpoint = open_checkpoint(write(tmp_path, {name: in_format(each, format) for name, each in shaped.items()}))
    weights = Weights(checkpoint)
    for name, values in shaped.items():
        np.testing.assert_array_equal(weights.array(name), values, strict=True)
        assert weights.array(name).flags.writeable
        assert read_small(checkpoint, name) == values.ravel().tolist()
    assert [weights[name].rows for name in shaped] == [70, 1, 1, 0, 70]
    swapped = weights["matrix"].transposed()
    assert (swapped.format, swapped.raw.flags.c_contiguous) == (format, True)
    np.testing.assert_array_equal(swapped.decode(slice(None)), VALUES.T)


def test_read_small_takes_only_floats(tmp_path):
    with pytest.raises(ValueError, match="I32"):
        read_small(open_checkpoint(write(tmp_path, {"a": np.zeros(2, np.int32)})), "a")


def test_a_tensor_outlives_release_and_close(tmp_path):
    values = np.arange(1 << 16, dtype=np.float32).reshape(256, -1)
    weights = Weights(open_checkpoint(write(tmp_path, {"a": values})))
    stored = weights["a"]
    assert not stored.raw.flags.writeable
    stored.release()
    weights.close()
    np.testing.assert_array_equal(stored.decode(slice(None)), values)


def test_release_leaves_memory_that_is_no_file_alone():
    raw = np.frombuffer(mmap.mmap(-1, 1 << 18, access=mmap.ACCESS_COPY), np.uint8).reshape(64, -1)
    raw[:] = 1
    Blocks("F32", raw, 1024).release()
    assert raw.all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 4), "truncated"),
        (lambda path: os.truncate(path, 0), "changed"),
        (lambda path: write(path.parent, {"b": VALUES, "a": VALUES}), "changed"),
        (lambda path: path.write_bytes(b"x" * path.stat().st_size), "changed"),
        (lambda path: path.unlink(), "no such file"),
    ],
)
def test_a_file_that_changed_after_the_check_is_an_error(change, words, tmp_path):
    checkpoint = open_checkpoint(write(tmp_path, {"a": VALUES, "b": VALUES}))
    change(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=words):
        Weights(checkpoint)["a"]


def test_a_gguf_that_changed_after_the_check_is_an_error(tmp_path):
    checkpoint = open_checkpoint(copy_gguf("llama", tmp_path))
    copy_gguf("llama", tmp_path, metadata={"general.description": "x" * 100})
    with pytest.raises(CheckpointError, match="changed"):
        Weights(checkpoint)["token_embd.weight"]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(scan, "_VALUES_AT_ONCE", 256)


def counted(values):
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())


@pytest.mark.parametrize("format", FLOATS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 1.0])
def test_one_bad_float_is_found(format, bad, tmp_path, small_pieces):
    values = VALUES.copy()
    values[-1, -1] = bad
    tensors = {"matrix": in_format(values, format), "long": in_format(values.ravel(), format)}
    weights = Weights(open_checkpoint(write(tmp_path, tensors)))
    assert [count_nonfinite(weights[name]) for name in tensors] == [counted(values)] * 2


@pytest.mark.parametrize("format", GGML_BLOCKS)
def test_a_bad_scale_is_found_wherever_a_block_keeps_it(format):
    block, size = GGML_BY_NAME[format][1:]
    clean = random_blocks(format, 1, block)
    spoiled = clean.repeat(size - 1, axis=0)
    for place in range(size - 1):
        spoiled[place, place : place + 2] = 255
    with np.errstate(all="ignore"):
        values = gguf.dequantize(spoiled, gguf.GGMLQuantizationType[format])
    for place in [0, *np.flatnonzero(~np.isfinite(values).all(axis=1))]:
        assert count_nonfinite(Blocks(format, spoiled[place : place + 1], block)) == counted(values[place])
    assert count_nonfinite(Blocks(format, clean, block)) == (0, 0)


@pytest.mark.parametrize("case", RECORDED)
def test_a_bad_scale_or_fp8_value_is_found_in_a_scheme(case, tmp_path, small_pieces):
    def stored(tensors, place):
        checkpoint = folded(write(tmp_path / place, tensors, config))
        return Weights(checkpoint)[next(iter(checkpoint.tensors))]

    tensors, config, _ = recorded(case)
    assert (count_nonfinite(stored(tensors, "clean")), is_all_zero(stored(tensors, "again"))) == ((0, 0), False)
    for name, raw in tensors.items():
        if raw.dtype == "F8_E4M3" or ("scale" in name and "input" not in name):
            spoiled = stored(tensors | {name: raw._replace(data=raw.data[:-2] + b"\xff\xff")}, name)
            assert count_nonfinite(spoiled) == counted(spoiled.decode(slice(None))) != (0, 0)


def test_all_zero_means_every_value(small_pieces):
    values = np.full((100, 32), -0.0, np.float32)
    assert is_all_zero(Blocks("F32", values.view(np.uint8), 32))
    assert is_all_zero(Blocks("Q4_0", gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0), 32))
    values[-1, -1] = 1e-30
    assert not is_all_zero(Blocks("F32", values.view(np.uint8), 32))
