"""Our tokenizers, templates and sampler against the references themselves."""

import functools
import os
import random
from pathlib import Path

import numpy as np
import pytest

from enginecheck.engine.decoder.sampling import Sampler
from enginecheck.loader import open_checkpoint
from enginecheck.loader.vocabulary import PRE_TOKENIZERS
from enginecheck.refusals import Findings
from enginecheck.text.checks import check_text, check_text_headers
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from fixtures.text import cases, make

pytestmark = pytest.mark.oracle

VOCABULARIES = "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35"
SEPARATOR = "\n__ggml_vocab_test__\n"
ATOMS = [
    *"aZsſKéÉǅʰ中文あ한ㄅก\u0301\u200d\u093e19٣½.,!'/$+`~_(|—，。€🦙▁\t\r\n\v\x1c\x7f\x85\u00a0\u00ad\u2003\u3000\U00020000",
    *[" "] * 8,
    *["\n", "'s", "'LL", "'Re", "the", "The", "HTML", "2024", "    ", "\n\n", "<s>", "</s>", "<|im_end|>", "<|end|>"],
]


def hard_texts(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(ATOMS, k=draw.randint(1, 24))) for _ in range(count)]


@pytest.fixture
def llama_cpp_models():
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source folder")
    return Path(os.environ["LLAMA_CPP_SOURCE"], "models")


@pytest.mark.parametrize("name", [*VOCABULARIES.split(), "refact", "starcoder"])
def test_vocabulary_files_of_llama_cpp(name, llama_cpp_models):
    path = llama_cpp_models / f"ggml-vocab-{name}.gguf"
    codec = Codec(open_checkpoint(path))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    want = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [codec.encode(text, add_special=False) for text in texts] == want

    pytest.importorskip("llama_cpp")
    with make.LlamaCpp(path) as reference:
        for text in [*cases.TEXTS, *hard_texts(300), Path(__file__).read_text(encoding="utf-8")]:
            assert codec.encode(text) == reference.encode(text), repr(text)
        assert sorted(codec.stop_ids) == reference.stop_ids()
        ids = [*range(min(reference.size, 3000)), *range(reference.size - 1000, reference.size)]
        # llama.cpp prints a diagnostic for a token that is not spelled in bytes; we give the token's own text.
        ids = [token for token in ids if b"[UNK_BYTE_" not in reference.generated([token])]
        decoder = codec.decoder(codec.encode("a"))
        assert "".join(map(decoder.add, ids)) + decoder.finish() == reference.generated(ids).decode(errors="replace")


@pytest.mark.parametrize("name", ["bert-bge", "nomic-bert-moe"])
def test_word_piece_and_unigram_of_llama_cpp(name, llama_cpp_models):
    pytest.importorskip("llama_cpp")
    path = llama_cpp_models / f"ggml-vocab-{name}.gguf"
    codec = Codec(open_checkpoint(path))
    with make.LlamaCpp(path) as reference:
        for text in [*cases.TEXTS, *hard_texts(300), "ab" * 2000, Path(__file__).read_text(encoding="utf-8")]:
            assert codec.encode(text) == reference.encode(text), repr(text)


def test_every_pre_tokenizer_cuts_as_llama_cpp(tmp_path):
    pytest.importorskip("llama_cpp")
    texts = hard_texts(400)
    vocabularies = {raw: make.train(texts, 3000, raw=raw) for raw in (False, True)}
    for seed, (name, kind) in enumerate(PRE_TOKENIZERS.items()):
        metadata = cases.gguf_metadata("gpt2", name, vocabulary=vocabularies[kind.raw])
        path = cases.write_gguf(tmp_path / f"{seed}.gguf", metadata)
        codec = Codec(open_checkpoint(path))
        with make.LlamaCpp(path) as reference:
            for text in [*random.Random(seed).sample(texts, 120), " " * 700 + "a"]:
                assert codec.encode(text) == reference.encode(text), (name, text)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_stock_tokenizers(name):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    path = snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")
    checkpoint, findings, reference = open_checkpoint(path), Findings(), AutoTokenizer.from_pretrained(path)
    check_text_headers(checkpoint, checkpoint.config["vocab_size"], findings)
    codec = check_text(checkpoint, checkpoint.config["vocab_size"], findings)
    assert findings == Findings()
    for text in [*cases.TEXTS, *hard_texts(300)]:
        ids = reference.encode(text)
        assert codec.encode(text) == ids
        assert codec.decode(ids) == reference.decode(ids)
    if reference.chat_template:
        want = reference.apply_chat_template(cases.CHAT, add_generation_prompt=True, return_dict=False)
        assert codec.prompt_ids(cases.CHAT) == want


def test_every_class_on_hard_text(tmp_path):
    from transformers import AutoTokenizer

    unigram = {"tokenizer.model": make.train_sentencepiece(model_type="unigram", vocab_size=90, hard_vocab_limit=False)}
    for name, case in (cases.folder_cases() | {"unigram": ("mistral", {}, unigram)}).items():
        folder = cases.write_folder(tmp_path / name, *case)
        codec, reference = Codec(open_checkpoint(folder)), AutoTokenizer.from_pretrained(folder)
        for text in hard_texts(200):
            ids = reference.encode(text)
            assert codec.encode(text) == ids, (name, text)
            assert codec.decode(ids) == reference.decode(ids), (name, text)


def test_every_model_type_gets_its_class():
    from transformers.models.auto import tokenization_auto as auto
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from enginecheck.text import classes

    for model in sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *classes.CLASS_OF_MODEL}):
        want = auto.TOKENIZER_MAPPING_NAMES.get(model)
        if want in (None, classes.PLAIN, *classes.DEFAULT_TOKENS):
            assert classes.CLASS_OF_MODEL.get(model) == want, model
            assert (model in classes.OVERRULED) == (model in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS), model


def test_publishers_templates_render_as_in_transformers(llama_cpp_models):
    from transformers.utils.chat_template_utils import render_jinja_template

    from enginecheck.text.template import ChatTemplate

    names = {"bos_token": "<s>", "eos_token": "</s>"}
    long = [{"role": ("user", "assistant")[turn % 2], "content": "Some words. " * 400} for turn in range(41)]
    rendered = 0
    for path in sorted((llama_cpp_models / "templates").glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        compiled = functools.cache(functools.partial(ChatTemplate, source, names))
        for messages in (cases.CHAT, long):
            try:
                [want], _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **names)
            except Exception:
                with pytest.raises(TextError):
                    compiled().render(messages)
            else:
                assert compiled().render(messages) == want, path.name
                rendered += 1
    assert rendered > 100


@pytest.mark.parametrize("size", [7, 1000, 150_000])
def test_sampler_keeps_the_tokens_that_transformers_keeps(size):
    import torch
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = np.random.default_rng(size).normal(0, 4, size).astype(np.float32)
    for temperature, top_k, top_p in [(1.0, 5, 1.0), (0.7, 50, 0.9), (1.5, size, 0.5), (0.6, size + 1, 0.95)]:
        scores = torch.from_numpy(logits)[None].double()
        for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
            scores = warper(None, scores)
        want = scores[0].softmax(-1).numpy()
        ids, weights = Sampler(temperature, top_k, top_p).candidates(logits)
        assert ids.tolist() == np.flatnonzero(want).tolist()
        np.testing.assert_allclose(weights / weights.sum(), want[ids], rtol=1e-9)
