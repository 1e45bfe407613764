"""T5 in GGUF, as llama.cpp's converter writes it and llama.cpp computes it."""

import numpy as np
import pytest

import enginecheck
from fixtures import llamacpp
from fixtures.encoder_decoders import samples
from fixtures.encoder_decoders.ggufs import CASES, FOLDER, LOGITS, SOURCE, TARGET
from tests.oracle import judge, sweep_gguf
from tests.support import BACKENDS, LLAMA_CPP_TOLERANCE, REMOVE, GgufFile, relative_error


def logits(path, backend="numpy", target="builtin", length=None):
    with enginecheck.load(path, backend, 1, target=target) as engine:
        return engine.forward(input_ids=[SOURCE[:length]], decoder_input_ids=[TARGET[:length]])[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_those_of_llama_cpp(name, backend):
    got = logits(FOLDER / f"{name}.gguf", backend, "llama.cpp")
    assert relative_error(got[samples.KEPT], np.load(LOGITS)[name]) < LLAMA_CPP_TOLERANCE


def test_only_llama_cpp_is_known_to_run_it_and_its_server_does_not():
    path = FOLDER / "t5.gguf"
    assert [each.code for each in enginecheck.check(path, target="llama.cpp").warnings] == ["llamacpp.no-server"]
    assert [each.code for each in enginecheck.check(path, target="ollama").refusals] == ["task.unmeasured"]


def test_llama_cpp_caches_as_many_layers_as_the_encoder_has():
    report = enginecheck.check(FOLDER / "t5.gguf", target="llama.cpp", context=65536)
    assert report.memory.cache == 9 << 20  # as llama.cpp logs it


@pytest.mark.parametrize(("name", "admitted"), [("enc.blk.0.attn_rel_b", True), ("enc.blk.0.attn_norm", False)])
def test_llama_cpp_takes_a_bias_in_float16_and_no_norm(name, admitted, tmp_path):
    source = GgufFile(FOLDER / "t5.gguf")
    halved = {f"{name}.weight": source.tensors[f"{name}.weight"].astype(np.float16)}
    assert enginecheck.check(source.write(tmp_path / "a.gguf", tensors=halved), "llama.cpp").admitted == admitted


@pytest.mark.parametrize("module", ["dec.blk.0.attn_q", "token_embd"])
def test_llama_cpp_loads_no_activation_scale_here(module, tmp_path):
    scale = {f"{module}.input_scale": np.ones(1, np.float32)}
    path = GgufFile(FOLDER / "t5.gguf").write(tmp_path / "a.gguf", tensors=scale)
    assert [each.code for each in enginecheck.check(path, target="llama.cpp").refusals] == ["tensor.unread"]


def test_generation_starts_and_stops_at_the_files_tokens(tmp_path):
    def text(**metadata):
        with enginecheck.load(GgufFile(FOLDER / "umt5.gguf").write(tmp_path / "a.gguf", metadata=metadata)) as engine:
            source = engine.tokenizer.encode(samples.TEXTS[0])
            first = engine.forward(input_ids=[source], decoder_input_ids=[[3]]).argmax()
            return int(first), engine.tokenizer.decode([int(first)]), "".join(engine.generate(samples.TEXTS[0], 1))

    start = {"t5.decoder_start_token_id": 3}
    first, want, got = text(**start)
    assert got == want != ""
    assert text(**{"t5.decoder_start_token_id": REMOVE, "tokenizer.ggml.bos_token_id": 3})[2] == want
    assert text(**start, **{"tokenizer.ggml.eos_token_id": first})[2] == ""


@pytest.mark.parametrize(
    ("metadata", "tensors", "code"),
    [
        ({"t5.decoder_block_count": 4}, {}, "program.config"),
        ({"t5.decoder_block_count": REMOVE}, {}, "tensor.missing-layers"),
        ({"t5.pooling_type": 3}, {}, "program.config"),
        ({"t5.attention.causal": False}, {}, "attention.unknown"),
        ({}, {"enc.blk.0.attn_rel_b.weight": REMOVE}, "tensor.missing"),
        ({}, {"dec.blk.0.attn_q.bias": np.ones(12, np.float32)}, "tensor.unread"),
    ],
)
def test_what_llama_cpp_does_not_compute_is_refused(metadata, tensors, code, tmp_path):
    path = GgufFile(FOLDER / "t5.gguf").write(tmp_path / "a.gguf", metadata=metadata, tensors=tensors)
    assert {each.code for each in enginecheck.check(path).refusals} == {code}


def other_buckets(source):
    random, names = np.random.RandomState(0), [name for name in source.tensors if "rel_b" in name]
    for count in (2, 4, 5, 6, 7, 8, 16, 24, 32, 33, 48, 64, 128, 254, 256):
        tables = {name: random.normal(0, 1, (count, 2)).astype(np.float32) for name in names}
        yield {"t5.attention.relative_buckets_count": count}, tables


@pytest.mark.oracle
@pytest.mark.parametrize("name", CASES)
def test_an_admitted_mutant_has_the_logits_of_llama_cpp(name, tmp_path):
    pytest.importorskip("llama_cpp")
    source, path, admitted, wrong = GgufFile(FOLDER / f"{name}.gguf"), tmp_path / "a.gguf", 0, []
    length = 200  # within half the context, and past the buckets' distance

    def reference():
        return llamacpp.logits(path, TARGET[:length], source=SOURCE[:length])

    source.write(path)
    tolerance = min(LLAMA_CPP_TOLERANCE, max(1e-4, 10 * relative_error(logits(path, length=length), reference())))
    unused = {"dec.blk.0.cross_attn_rel_b.weight": np.ones((12, 2), np.float32)}
    halved = [({}, {name: each.astype(np.float16)}) for name, each in source.tensors.items() if "rel_b" in name]
    for metadata, tensors in [({}, unused), *halved, *sweep_gguf.mutants(source), *other_buckets(source)]:
        source.write(path, metadata=metadata, tensors=tensors)
        verdicts = [enginecheck.check(path, target=target).admitted for target in ("builtin", "llama.cpp")]
        if not any(verdicts):
            continue
        admitted += 1
        try:
            want = reference()
            if verdicts[0] and not (error := relative_error(logits(path, length=length), want)) < tolerance:
                wrong.append(f"{judge.describe(metadata | tensors)}: {error}")
        except llamacpp.Failed as error:
            wrong += [f"{judge.describe(metadata | tensors)}: {error}"] * verdicts[1]
    assert not wrong and admitted > 20, "\n".join(wrong)
