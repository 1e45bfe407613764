"""The header reader against the gguf package and llama.cpp, and split files."""

import ctypes
import struct
from pathlib import Path

import gguf
import pytest

from enginecheck.loader import expand_source, open_checkpoint, open_config
from tests.loader.files import (
    LFS,
    assert_holds_arrays,
    error_of,
    key,
    put,
    raw_gguf,
    single,
    split_gguf,
    string,
    tensor,
    warnings_of,
    write_gguf,
)

SOUND = {
    "version 2": raw_gguf(tensors=[tensor()], size=32, version=2),
    "no padding at the end": raw_gguf(tensors=[tensor(sizes=(3,))], size=12),
    "bytes after the end": raw_gguf(tensors=[tensor()], size=99),
    "an empty tensor": raw_gguf(tensors=[tensor(sizes=(0,)), tensor("b")], size=32),
    "a merged split": raw_gguf([key("split.count", 2, "H", 0)], [tensor()], 32),
    "the longest name": raw_gguf(tensors=[tensor("n" * 63)], size=32),
}

DAMAGED = {
    "version 1": raw_gguf(version=1),
    "version 4": raw_gguf(version=4),
    "big-endian": raw_gguf(version=3 << 24),
    "tensor count of 1,152,921": raw_gguf(counts=(2**60, 0)),
    "key count": raw_gguf(counts=(0, 2**60)),
    "truncated: expected at least 24024": raw_gguf(counts=(1000, 0)),
    "string length of 4,611": raw_gguf([key("k", 8, "Q", 2**62)]),
    "array length of 1,099,511,627,776 in numbers": raw_gguf([key("numbers", 9, "IQ", 4, 2**40)]),
    "array length of 1,099,511,627,776 in words": raw_gguf([key("words", 9, "IQ", 8, 2**40)]),
    "a string length would": raw_gguf([key("k", 9, "IQQQ", 8, 2, 2**64 - 1, 0)]),
    "nested array": raw_gguf([key("k", 9, "IQIQ", 9, 1, 4, 0)]),
    "unknown value type 13": raw_gguf([key("k", 13, "I", 0)]),
    "duplicate key k": raw_gguf([key("k", 4, "I", 0)] * 2),
    "key is empty": raw_gguf([key("", 4, "I", 0)]),
    "alignment is u32 0": raw_gguf([key("general.alignment", 4, "I", 0)]),
    "alignment is u32 24": raw_gguf([key("general.alignment", 4, "I", 24)]),
    "alignment is u64 32": raw_gguf([key("general.alignment", 10, "Q", 32)]),
    "duplicate tensor name a": raw_gguf(tensors=[tensor(), tensor(offset=32)], size=64),
    "a and b overlap": raw_gguf(tensors=[tensor(), tensor("b")], size=64),
    "not a multiple of the alignment": raw_gguf(tensors=[tensor(), tensor("b", offset=36)], size=96),
    "tensor b is 64, and must be 32": raw_gguf(tensors=[tensor(), tensor("b", offset=64)], size=96),
    "tensor a is 32, and must be 0": raw_gguf(tensors=[tensor(offset=32), tensor("b")], size=64),
    "Q8_0's block of 32": raw_gguf(tensors=[tensor(sizes=(8, 4), kind=8)], size=64),
    "5 dimensions": raw_gguf(tensors=[tensor(sizes=(1,) * 5)], size=32),
    "too large": raw_gguf(tensors=[tensor(sizes=(2**40, 2**40))]),
    "limit of 63": raw_gguf(tensors=[tensor("n" * 64)], size=32),
}


def add_every_type(writer):
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, -3 if kind.startswith("int") else 200)
    writer.add_bool("bool", True)
    writer.add_array("short", [1, 2, 3])
    writer.add_array("long", [0.5] * 1100)
    writer.add_array("words", ["", "é", "x" * 1_500_000, "last"])


def test_metadata_is_what_the_gguf_package_reads(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", add_every_type)
    expected = {name: f.contents() for name, f in gguf.GGUFReader(path).fields.items() if not name.startswith("GGUF.")}
    checkpoint = open_checkpoint(path)
    assert_holds_arrays(checkpoint)
    path.unlink()  # the lazy arrays must not need it
    assert checkpoint.config == expected
    assert type(checkpoint.config["short"]) is list
    assert (len(checkpoint.config["words"]), checkpoint.config["words"][-1]) == (4, "last")
    types = "str u32 u8 i8 u16 i16 u32 i32 u64 i64 f32 f64 bool array[i32] array[f32] array[str]"
    assert " ".join(checkpoint.types.values()) == types


@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_another_alignment_and_no_extension(tmp_path, alignment):
    assert_holds_arrays(open_checkpoint(write_gguf(tmp_path / "blob", lambda w: w.add_custom_alignment(alignment))))


@pytest.mark.parametrize("case", SOUND)
def test_unusual_but_sound(tmp_path, case):
    path = put(tmp_path, SOUND[case])
    want = [(each.name, each.data_offset, each.n_bytes) for each in gguf.GGUFReader(path).tensors]
    assert [(each.name, each.offset, each.nbytes) for each in open_checkpoint(path).tensors.values()] == want


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_gets_its_cause(tmp_path, cause):
    assert cause in error_of(put(tmp_path, DAMAGED[cause], "m.gguf"))


@pytest.mark.oracle
def test_llama_cpp_agrees_on_what_is_damaged(tmp_path):
    class Parameters(ctypes.Structure):
        _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))

    package = Path(pytest.importorskip("llama_cpp").__file__).parent
    read = ctypes.CDLL(str(next(package.glob("lib/libggml-base.*")))).gguf_init_from_file
    read.argtypes, read.restype = (ctypes.c_char_p, Parameters), ctypes.c_void_p
    accepted = [case for case, data in (SOUND | DAMAGED).items() if read(bytes(put(tmp_path, data)), Parameters(True))]
    assert accepted == list(SOUND)


def test_a_real_big_endian_file(tmp_path):
    assert "big-endian" in error_of(write_gguf(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG))


def test_every_cut_is_truncated(tmp_path):
    data = write_gguf(tmp_path / "m.gguf", lambda writer: writer.add_array("words", ["ab", "cd"])).read_bytes()
    for size in (*range(0, 400, 3), len(data) - 1):
        assert "truncated" in error_of(put(tmp_path, data[:size]))
    assert f"expected {len(data)} bytes, found {len(data) - 1}" in error_of(tmp_path / "model.safetensors")


def test_an_unknown_type_is_a_format_and_the_rest_is_checked(tmp_path):
    tensors = [tensor(kind=99), tensor("b", offset=64), tensor("c", kind=4, offset=96)]
    found = open_checkpoint(put(tmp_path, raw_gguf(tensors=tensors, size=100))).tensors.values()
    assert [(t.format, t.nbytes) for t in found] == [("ggml type 99", 64), ("F32", 32), ("ggml type 4", 4)]
    assert "truncated" in error_of(put(tmp_path, raw_gguf(tensors=tensors, size=80)))
    assert "overlap" in error_of(put(tmp_path, raw_gguf(tensors=[tensor(kind=99), tensor("b")], size=64)))


def test_tokens_need_not_be_utf8(tmp_path):
    config = open_checkpoint(put(tmp_path, raw_gguf([key("k", 9, "IQ", 8, 1) + string(b"\xff")]))).config
    assert config["k"][0].encode(errors="surrogateescape") == b"\xff"


def test_a_name_that_c_would_cut_short(tmp_path):
    assert "zero byte" in error_of(put(tmp_path, raw_gguf([key("llama.attention.causal\0", 7, "?", False)])))


def test_any_part_means_the_whole(tmp_path):
    parts = split_gguf(tmp_path)
    for source in (*parts, tmp_path):
        checkpoint = open_checkpoint(source)
        assert_holds_arrays(checkpoint)
        assert (checkpoint.name, checkpoint.config["llama.block_count"]) == ("m", 2)
        assert checkpoint.files == [part.name for part in parts]


@pytest.mark.parametrize("lost", [0, 1])
def test_an_absent_part_is_named(tmp_path, lost):
    parts = split_gguf(tmp_path)
    parts[lost].unlink()
    assert f"{parts[lost].name} is missing" in error_of(parts[1 - lost])
    parts[lost].write_bytes(LFS)
    assert f"{parts[lost].name} is a Git LFS pointer" in error_of(parts[1 - lost])


@pytest.mark.parametrize(
    ("part", "old", "new", "cause"),
    [
        (1, key("split.no", 2, "H", 1), key("split.no", 2, "H", 0), "split.no 0, not 1"),
        (1, key("split.no", 2, "H", 1), key("split.no", 3, "h", 1), "split.no as i16"),
        (1, key("split.count", 2, "H", 2), key("split.count", 2, "H", 3), "split.count 3, not 2"),
        (0, b"tensors.count" + struct.pack("<Ii", 5, 4), b"tensors.count" + struct.pack("<Ii", 5, 9), "count 9, not 4"),
    ],
)
def test_parts_must_be_of_one_split(tmp_path, part, old, new, cause):
    parts = split_gguf(tmp_path)
    parts[part].write_bytes(parts[part].read_bytes().replace(old, new))
    assert cause in error_of(parts[0])


def test_a_renamed_part(tmp_path):
    assert "-00001-of-00002.gguf" in error_of(split_gguf(tmp_path)[0].rename(tmp_path / "model.gguf"))


def test_a_folder_of_several_models(tmp_path):
    first = split_gguf(tmp_path)[0]
    for name in ("q4.gguf", "mmproj-f16.gguf", "._q4.gguf", "imatrix.gguf"):
        write_gguf(tmp_path / name)
    assert expand_source(tmp_path) == [str(first), str(tmp_path / "q4.gguf")]
    assert f"{first.name}, q4.gguf" in error_of(tmp_path)
    assert expand_source(first) == [str(first)]
    single(tmp_path)
    assert expand_source(tmp_path) == [str(tmp_path)]
    assert open_checkpoint(tmp_path).container == "safetensors"


def test_a_config_has_no_say(tmp_path):
    write_gguf(tmp_path / "m.gguf")
    (tmp_path / "config.json").write_text("{broken")
    assert_holds_arrays(open_checkpoint(tmp_path))
    assert_holds_arrays(open_config(tmp_path))
    assert warnings_of(open_checkpoint(tmp_path, config={})) == ["file.config-unused"]
