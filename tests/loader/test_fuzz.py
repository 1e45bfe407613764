"""Any bytes give a Checkpoint or a CheckpointError, in bounded memory."""

import json
import random
import re
import tracemalloc
from contextlib import suppress

import pytest
import safetensors

from enginecheck.loader import open_checkpoint, open_config
from enginecheck.refusals import CheckpointError
from tests.loader.files import INDEX, error_of, key, put, raw_gguf, raw_safetensors, sharded, single, write_gguf

ROUNDS = 1200
WORDS = [b"", b"0", b"-1", b"1e9", b"1.0", b"9" * 30, b"9" * 5000, b"true", b"null", b"NaN", b"[]", b"{}", b'""', b" "]
WORDS += [b'"', b"\\", b",", b":", b"[", b"}", b'"F16"', b'"up"', b'"__metadata__"', b'"\\ud800"', b"\xff", b"\0"]


def mutate_text(text, rng):
    tokens = re.findall(rb'"[^"]*"|\w+|.', text, re.DOTALL)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(tokens))
        tokens[at] = rng.choice([rng.choice(WORDS), rng.choice(tokens), tokens[at] + rng.choice(WORDS)])
    return b"".join(tokens)


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, width = rng.randrange(min(len(data), 450)), rng.choice([1, 1, 4, 8])
        number = rng.choice([0, 1, 8, 9, 2**31, 2**63, -1, rng.getrandbits(8), rng.getrandbits(64)])
        data[at : at + width] = (number % 256**width).to_bytes(width, "little")
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def outcome(source, opener=open_checkpoint):
    with suppress(CheckpointError):
        return opener(source)


def test_safetensors_headers_get_the_verdict_of_the_package(tmp_path):
    rng, data = random.Random(1), single(tmp_path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    spellings = data[8:start], json.dumps(json.loads(data[8:start]), sort_keys=True).encode()
    opened = 0
    for _ in range(ROUNDS):
        as_text = raw_safetensors(mutate_text(rng.choice(spellings), rng), len(data) - start)
        mutant = as_text if rng.random() < 0.8 else mutate_bytes(data, rng)
        checkpoint = outcome(put(tmp_path, mutant))
        try:
            expected = {name: tuple(each["shape"]) for name, each in safetensors.deserialize(mutant)}
        except safetensors.SafetensorError as error:
            assert checkpoint is None or "unknown variant" in str(error), mutant
        else:
            assert checkpoint or "twice" in error_of(tmp_path), mutant
            assert not checkpoint or {name: info.shape for name, info in checkpoint.tensors.items()} == expected
            opened += 1
    assert opened > 20


def test_gguf_headers(tmp_path):
    def add(writer):
        writer.add_array("words", ["a", "bc", ""])
        writer.add_array("numbers", [1, 2])
        writer.add_custom_alignment(32)

    rng, data = random.Random(2), write_gguf(tmp_path / "m.gguf", add).read_bytes()
    opened = 0
    for _ in range(2 * ROUNDS):
        mutant = mutate_bytes(data, rng)
        if checkpoint := outcome(put(tmp_path, mutant, "m.gguf")):
            end = 0
            for info in checkpoint.tensors.values():
                assert end <= info.offset <= (end := info.offset + info.nbytes) <= len(mutant)
            arrays = [checkpoint.config[name] for name, kind in checkpoint.types.items() if kind.startswith("array")]
            assert all(len(list(array)) == len(array) for array in arrays)
            opened += 1
    assert opened > 20


@pytest.mark.parametrize(("name", "opener"), [("config.json", open_config), (INDEX, open_checkpoint)])
def test_configs_and_indexes(tmp_path, name, opener):
    sharded(tmp_path)
    (tmp_path / "config.json").write_text('{"a": [1.5, {"__float__": "NaN"}], "rope": {"type": "yarn", "f": 2}}')
    rng, data = random.Random(3), (tmp_path / name).read_bytes()
    mutants = (rng.choice([mutate_text, mutate_text, mutate_bytes])(data, rng) for _ in range(ROUNDS // 2))
    opened = [(mutant, each) for mutant in mutants if (each := outcome(put(tmp_path, mutant, name), opener))]
    assert len(opened) > 10
    for mutant, checkpoint in opened:
        want = json.loads(mutant, object_hook=lambda each: float("nan") if each == {"__float__": "NaN"} else each)
        if name == INDEX:
            assert checkpoint.files == sorted(set(want["weight_map"].values()))
        else:
            assert repr(checkpoint.config) == repr(want)


@pytest.mark.parametrize(
    "start",
    [
        raw_gguf(counts=(10**8, 0)),
        raw_gguf([key("k", 8, "Q", 2**30)]),
        raw_gguf([key("k", 9, "IQ", 8, 2 * 10**7)]),
        raw_gguf([key("k", 9, "IQ", 0, 2**30)]),
        (2**30).to_bytes(8, "little") + b'{"a"',
        b'{"model_type": ',
    ],
    ids=range(6),
)
def test_a_huge_claim_in_a_huge_file_costs_nothing(tmp_path, start):
    with open(tmp_path / "huge", "wb") as file:
        file.write(start)
        file.truncate(2**31)
    tracemalloc.start()
    try:
        assert "over the limit" in error_of(tmp_path / "huge")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
        (tmp_path / "huge").unlink()
