"""The header reader against the safetensors package."""

import json
import struct

import pytest
import safetensors

from enginecheck.loader import open_checkpoint
from tests.loader.files import assert_holds_arrays, entry, error_of, put, raw_safetensors, single

ONE = json.dumps(entry())

SOUND = {
    "null metadata": raw_safetensors({"__metadata__": None, "a": entry()}),
    "metadata last": raw_safetensors({"a": entry(), "__metadata__": {"x": "y"}}),
    "metadata between": raw_safetensors({"a": entry(), "__metadata__": {}, "b": entry(8, 16)}, 16),
    "an entry quoted in metadata": raw_safetensors({"__metadata__": {"x": f'{{"b": {ONE}}}'}, "a": entry()}),
    "indented": raw_safetensors(json.dumps({"a": entry()}, indent=1)),
    "sorted keys": raw_safetensors(json.dumps({"a": entry(8, 24, (4,)), "b": entry()}, sort_keys=True), 24),
    "padded": raw_safetensors(f' {{"a":{ONE}}}   '),
    "out of order": raw_safetensors({"b": entry(8, 16), "a": entry()}, 16),
    "scalar and empty": raw_safetensors({"a": entry(0, 4, ()), "b": entry(4, 4, (0, 3)), "c": entry(4, 8, (1,))}),
    "escaped names": raw_safetensors({'é"\\': entry(), 'x"b': entry(8, 16)}, 16),
    "half bytes": raw_safetensors({"a": entry(shape=(16,), dtype="F4")}),
    "an extra field": raw_safetensors({"a": entry() | {"x": 1.5}}),
    "no tensors": raw_safetensors({}, 0),
    "a length that starts like a pickle": raw_safetensors(f'{{"a":{ONE}}}'.ljust(0x280)),
    "a length that starts like JSON": raw_safetensors(f'{{"a":{ONE}}}'.ljust(0x7B)),
    "a long header": raw_safetensors({f"t{i}": entry(8 * i, 8 * i + 8) for i in range(2000)}, 16000),
}

DAMAGED = {
    "a and b overlap": raw_safetensors({"a": entry(), "b": entry(4, 12)}, 12),
    "b and c overlap": raw_safetensors({"b": entry(8, 16), "c": entry(8, 16)}, 16),
    "a and empty overlap": raw_safetensors({"a": entry(), "empty": entry(4, 4, (0,))}),
    "tensor b has a hole of 4": raw_safetensors({"a": entry(), "b": entry(12, 20)}, 20),
    "tensor a has a hole of 8": raw_safetensors({"a": entry(8, 16)}, 16),
    "3 trailing bytes": raw_safetensors({"a": entry()}, 11),
    "truncated: expected 77 bytes, found 74": raw_safetensors({"a": entry()}, 5),
    "truncated: expected at least 69 bytes, found 30": raw_safetensors({"a": entry()})[:30],
    "F32 of shape [3] needs 12": raw_safetensors({"a": entry(shape=(3,))}),
    "does not fill whole bytes": raw_safetensors({"a": entry(shape=(17,), dtype="F4")}),
    "before it begins": raw_safetensors({"a": entry(8, 0)}),
    "tensor negative has a shape": raw_safetensors({"negative": entry(shape=(-1, -2))}),
    "tensor real has a shape": raw_safetensors({"real": entry(shape=(2.0,))}),
    "tensor truth has a shape": raw_safetensors({"truth": entry(shape=(2, True))}),
    "too large": raw_safetensors({"a": entry(shape=(2**40, 2**40))}),
    "data_offsets": raw_safetensors({"a": entry() | {"data_offsets": [0, 8, 8]}}),
    "no dtype": raw_safetensors({"a": 7}),
    "not a map of strings": raw_safetensors({"__metadata__": {"epoch": 3}, "a": entry()}),
    "has __metadata__": raw_safetensors({"__metadata__": {"a": entry()}}),
    "dtype is in its header twice": raw_safetensors('{"a":{"dtype":"F32",' + ONE[1:] + "}"),
    "a is in its header twice": raw_safetensors(f'{{"a":{ONE},"a":{json.dumps(entry(8, 16))}}}', 16),
    "a header that is not valid JSON": raw_safetensors(f'{{"a":{ONE},}}'),
    "is not valid JSON": raw_safetensors(f'{{"a":{ONE}}}\0\0'),
    "not valid JSON: 'utf-8'": raw_safetensors(b'{"\xff":' + ONE.encode() + b"}"),
    "holds NaN": raw_safetensors({"a": entry() | {"x": float("nan")}}),
    "not Unicode": raw_safetensors({"\ud800": entry()}),
    "not an object": raw_safetensors("[1]"),
    "nested deeper": raw_safetensors('{"a":' + "[" * 100_000 + "]" * 100_000 + "}"),
    "over the limit of 100,000,000": struct.pack("<Q", 2**62) + b'{"a":1}',
}


def test_a_saved_file_is_read_back(tmp_path):
    assert_holds_arrays(open_checkpoint(single(tmp_path)))


@pytest.mark.parametrize("case", SOUND)
def test_what_the_package_reads_we_read(tmp_path, case):
    expected = {
        name: (t["dtype"], tuple(t["shape"]), len(t["data"])) for name, t in safetensors.deserialize(SOUND[case])
    }
    tensors = open_checkpoint(put(tmp_path, SOUND[case])).tensors
    assert {name: (t.format, t.shape, t.nbytes) for name, t in tensors.items()} == expected


@pytest.mark.parametrize("cause", DAMAGED)
def test_what_the_package_rejects_gets_its_cause(tmp_path, cause):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(DAMAGED[cause])
    path = put(tmp_path, DAMAGED[cause])
    message = error_of(path)
    assert message.startswith(str(path))
    assert cause in message


@pytest.mark.parametrize("second", ["a", r"\u0061"])
def test_a_name_twice_with_one_range(tmp_path, second):
    assert "a is in its header twice" in error_of(put(tmp_path, raw_safetensors(f'{{"a":{ONE},"{second}":{ONE}}}')))


def test_an_unknown_dtype_is_a_format(tmp_path):
    path = put(tmp_path, raw_safetensors({"a": entry(dtype="F3_NEW"), "b": entry(8, 16)}, 16))
    assert [(t.format, t.nbytes) for t in open_checkpoint(path).tensors.values()] == [("F3_NEW", 8), ("F32", 8)]


def test_a_name_cannot_drive_the_terminal(tmp_path):
    message = error_of(put(tmp_path, raw_safetensors({"\x1b[2J\n" + "x" * 9999: entry(shape=(3,))})))
    assert message.isprintable()
    assert len(message) < 600
