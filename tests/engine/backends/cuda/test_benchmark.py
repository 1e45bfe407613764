"""The benchmark runs, on the emulator and with transformers on the CPU. Its times mean nothing here."""

import re
from functools import partial
from math import prod

import pytest

import enginecheck
from benchmarks import cuda, sparse

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
TINY = cuda.LLAMA_8B | SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}


def test_it_counts_the_weights_that_a_token_reads(gpu, tmp_path):
    cuda.write_random(tmp_path, TINY)
    matrices = [shape for name, shape in sparse.shapes(TINY).items() if len(shape) == 2 and "embed" not in name]
    with enginecheck.load(tmp_path, "cuda") as engine:
        assert cuda.weight_bytes(engine) == 2 * sum(map(prod, matrices))


@pytest.mark.oracle
def test_both_sides_compute_the_same(gpu, tmp_path, capsys, monkeypatch):
    cuda.write_random(tmp_path, TINY)
    monkeypatch.setattr(cuda, "peak_bandwidth", lambda device: 1e9)
    cuda.report(tmp_path, 20, 2, partial(cuda.theirs, device="cpu"))
    printed = capsys.readouterr().out
    assert "| times as fast |" in printed
    assert float(re.search(r"differ by (\S+);", printed)[1]) < 0.02
