"""Text encoders against what transformers, sentence-transformers and llama.cpp recorded."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import enginecheck
from enginecheck.families.registry import ENCODERS as FAMILIES
from fixtures.encoders.samples import PAIRS, TEXTS
from tests.encoders import ENCODERS, NAMES, copy, having, inputs, matches_transformers, recorded
from tests.support import (
    BACKENDS,
    LLAMA_CPP_TOLERANCE,
    REMOVE,
    TOLERANCE,
    copy_gguf,
    copy_safetensors,
    fixture,
    read_tensors,
    relative_error,
)
from tests.support import recorded as recorded_logits


def load(name, backend="auto", **options):
    return enginecheck.load(ENCODERS / name, backend, **options)


def test_every_family_has_a_fixture():
    assert set(FAMILIES) <= {json.loads((ENCODERS / name / "config.json").read_text())["model_type"] for name in NAMES}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_matches_transformers(name, backend):
    with load(name, backend, deep=True) as engine:
        assert engine.report.warnings == ()
        assert matches_transformers(engine, name)


@pytest.mark.parametrize("name", having("embeddings"))
def test_embeddings_match_sentence_transformers(name):
    want = recorded(name)
    with load(name) as engine:
        got = engine.embed(TEXTS)
        assert (engine.task, got.dtype) == ("embed", np.float32)
        assert relative_error(got, want["embeddings"]) <= TOLERANCE
        assert relative_error(engine.embed(iter(TEXTS), prompt_name="query"), want["queries"]) <= TOLERANCE
        assert relative_error(engine.embed(TEXTS[0], prompt="query: "), want["queries"][:1]) <= TOLERANCE
        assert engine.embed([]).shape == (0, got.shape[1])


@pytest.mark.parametrize("name", having("pairs"))
def test_pairs_match_transformers(name):
    with load(name) as engine:
        assert relative_error(engine.classify(PAIRS), recorded(name)["pairs"]) <= TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", having("llama_cpp"))
def test_a_gguf_matches_llama_cpp(name, backend):
    with enginecheck.load(ENCODERS / name / "model.gguf", backend, target="llama.cpp") as engine:
        got = engine.forward(**{key: value[:1] for key, value in inputs(name).items()})[0]
    assert relative_error(got if engine.task == "classify" else got.mean(0), recorded(name)["llama_cpp"]) <= (
        LLAMA_CPP_TOLERANCE if name in ("bert", "distilbert-classes") else TOLERANCE  # their GELU is a float16 table
    )


def test_a_gguf_tokenizes_as_its_source():
    folder = ENCODERS / "nomic_bert"  # on NumPy, whose sums have one order in any format
    with (
        enginecheck.load(folder / "model.safetensors", "numpy") as source,
        enginecheck.load(folder / "model.gguf", "numpy") as converted,
    ):
        assert np.array_equal(source.embed(TEXTS), converted.embed(TEXTS))


def test_a_text_gives_the_same_bits_alone_in_many_steps_and_from_threads():
    texts = [" ".join(["cat dog"[: 3 + n % 5]] * (n % 37)) for n in range(150)]
    with load("nomic_bert", "native") as engine, ThreadPoolExecutor(3) as pool:
        assert np.array_equal(engine.embed(texts), np.concatenate(list(pool.map(engine.embed, texts))))


def test_a_sequence_longer_than_a_step_is_still_one_step():
    ids = np.random.default_rng(0).integers(5, 72, (1, 700))
    with load("gemma3_text", context=1000) as engine:
        first = engine.forward(input_ids=ids)[0, 0]
        ids[0, -1] ^= 1
        assert not np.array_equal(first, engine.forward(input_ids=ids)[0, 0])
        assert matches_transformers(engine, "gemma3_text")


def test_an_embedder_with_a_tied_head_still_generates():
    with load("qwen3") as engine:
        assert engine.tasks == ("generate", "embed")
        hidden, logits = engine.forward(input_ids=[[5, 6, 7]]), engine.logits([5, 6, 7])
        assert (hidden.shape, logits.shape) == ((1, 3, 16), (3, 72))
        assert "".join(engine.generate("the cat", max_tokens=2))


def test_a_bare_decoder_without_its_head_gives_hidden_states(tmp_path):
    bare = copy_safetensors(
        "llama", tmp_path, config={"architectures": ["LlamaModel"]}, tensors={"lm_head.weight": REMOVE}
    )
    want = recorded_logits("llama")
    with enginecheck.load(bare) as engine:
        logits = engine.forward(input_ids=[want.ids])[0] @ read_tensors("llama")["lm_head.weight"].T
        assert engine.task == "embed" and relative_error(logits, want.logits) <= TOLERANCE


def test_a_gguf_decoder_that_pools_also_embeds(tmp_path):
    with enginecheck.load(copy_gguf("llama-chat", tmp_path, metadata={"llama.pooling_type": 3})) as engine:
        hidden = engine.forward(input_ids=[engine.tokenizer.encode("Hello there")])
        assert np.array_equal(engine.embed(["Hello there"]), hidden[:, -1])


def test_tags_masks_and_answers_follow_the_logits():
    text = "The cat is in the garden"
    with load("bert-tags") as engine:
        logits = engine.forward(input_ids=[engine.tokenizer.encode(text)])[0, 1:-1]
        assert [(tag.text, tag.label) for tag in engine.tag(text)] == [
            (word, f"LABEL_{row.argmax()}") for word, row in zip(text.split(), logits, strict=True)
        ]
    with load("albert") as engine:
        logits = engine.forward(input_ids=[engine.tokenizer.encode("the [MASK] is [MASK]")])[0, [2, 4]]
        found = engine.fill("the [MASK] is [MASK]", top_k=3)
        assert [[each.id for each in mask] for mask in found] == np.argsort(-logits)[:, :3].tolist()
    with load("distilbert") as engine:
        span = engine.answer("where?", text)
        assert span.text == text[span.start : span.end] and span.text and 0 < span.probability < 1


@pytest.mark.parametrize(
    ("name", "call", "error", "words"),
    [
        ("bert", lambda e: e.generate("x"), TypeError, "use `embed`"),
        ("bert", lambda e: e.classify(["x"]), TypeError, "task is 'embed'"),
        ("bert", lambda e: e.embed([1]), ValueError, "text 0 must be a str"),
        ("bert", lambda e: e.embed(None), ValueError, "a list of texts"),
        ("bert", lambda e: e.embed("x", prompt_name="other"), ValueError, "no prompt named 'other'"),
        ("bert", lambda e: e.forward(input_ids=[[1] * 297]), ValueError, "297 tokens, and the model takes 296"),
        ("bert", lambda e: e.forward(input_ids=[[72]]), ValueError, "token id 72"),
        ("bert", lambda e: e.forward(input_ids=[[1]], token_type_ids=[[2]]), ValueError, "token type 2"),
        ("bert", lambda e: e.forward(input_ids=[[1, 2], [1]]), ValueError, "pad them"),
        ("bert", lambda e: e.forward(input_ids=[[1, 2, 3]], attention_mask=[[1, 0, 1]]), ValueError, "one run"),
        ("bert", lambda e: e.forward(input_ids=[[1]], pixel_values=[1]), TypeError, "not pixel_values"),
        ("roberta", lambda e: e.forward(input_ids=[[5] * 295]), ValueError, "takes 294"),
        ("bert-pairs", lambda e: e.classify(["cat " * 295]), ValueError, "297 tokens"),
        ("bert-pairs", lambda e: e.classify([("a", "b", "c")]), ValueError, "a text or a pair"),
        ("bert-pairs", lambda e: e.forward(input_ids=[[0, 1]], attention_mask=[[0, 1]]), ValueError, "on the right"),
        ("bert-tags", lambda e: e.tag("cat " * 10**6), ValueError, "296 tokens"),
        ("albert", lambda e: e.fill("no mask"), ValueError, r"no \[MASK\]"),
        ("distilbert", lambda e: e.answer("where?", " "), ValueError, "passage is empty"),
    ],
)
def test_bad_input_names_its_cause(name, call, error, words):
    with load(name) as engine, pytest.raises(error, match=words):
        call(engine)


def test_a_language_model_does_not_embed():
    with enginecheck.load(fixture("llama")) as engine, pytest.raises(TypeError, match="use `generate`"):
        engine.embed(["x"])


def test_only_a_cross_encoder_cuts_a_pair(tmp_path):
    edits = {
        "config.json": {"sbert_ce_default_activation_function": "x"},
        "tokenizer_config.json": {"model_max_length": 10},
    }
    with enginecheck.load(copy("bert-pairs", tmp_path, edits)) as engine, load("bert-pairs") as plain:
        got = engine.classify([("cat " * 9, "dog " * 10**5), ("cat", "dog " * 9), ("cat " * 9, "dog " * 4)])
        want = plain.classify([("cat " * 3, "dog " * 4), ("cat", "dog " * 6), ("cat " * 4, "dog " * 3)])
    assert np.array_equal(got, want)


def test_it_outlives_its_files_and_says_when_it_is_closed(tmp_path):
    engine = enginecheck.load(folder := copy("gemma3_text", tmp_path))
    shutil.rmtree(folder)
    assert relative_error(engine.embed(TEXTS), recorded("gemma3_text")["embeddings"]) <= TOLERANCE
    engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        engine.embed(TEXTS)
