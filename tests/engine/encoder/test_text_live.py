"""Text encoders against transformers and sentence-transformers themselves: tiny ones, and real ones from text."""

import json
import shutil

import numpy as np
import pytest

import enginecheck
from enginecheck.compare.sample import TEXT
from enginecheck.families.registry import ENCODERS
from enginecheck.loader import open_config
from enginecheck.program import Buckets
from enginecheck.program.positional import bucket_table
from enginecheck.text.codec import Codec
from enginecheck.text.pairs import tokenize
from tests.support import TOLERANCE, copy_safetensors, relative_error

pytestmark = pytest.mark.oracle

TEXTS = [
    "Wolfgang lives in Berlin.",
    "",
    "  Größe, naïve ``café''\t你好世界 🙂 ﬁn ",
    "a <mask> [MASK] [SEP] </s> b",
    TEXT,
]
PAIRS = [("Where is Berlin?", "Berlin is the capital of Germany."), ("Why?", TEXT), (TEXT[:1700], TEXT[:1500])]
_IN_T5 = {"cls_token": "<pad>", "sep_token": "</s>"}


def download(name, *patterns):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", *patterns])


@pytest.mark.parametrize("model_type", [*ENCODERS, "llama", "gpt2", "opt", "gemma3_text", "qwen3_next"])
def test_every_head(model_type, tmp_path):
    from fixtures.reference import quiet
    from tests.oracle.judge import Outcome
    from tests.oracle.sweep_encoders import sweep_heads

    quiet()
    results = list(sweep_heads(model_type, tmp_path))
    assert len(results) >= 5 and [str(each) for each in results if each.outcome is not Outcome.MATCH] == []


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_real_embeddings(name):
    from sentence_transformers import SentenceTransformer

    folder = download(f"sentence-transformers/{name}", "model.safetensors")
    with enginecheck.load(folder, deep=True) as engine:
        assert engine.report.warnings == ()
        assert relative_error(engine.embed(TEXTS), SentenceTransformer(folder).encode(TEXTS, batch_size=1)) <= TOLERANCE


@pytest.mark.parametrize("saved", [False, True])
def test_a_chat_template_goes_around_the_text(saved, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer

    folder = copy_safetensors("llama-chat", tmp_path / "bare", config={"architectures": ["LlamaModel"]})
    model = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
    model.tokenizer.pad_token = model.tokenizer.eos_token
    if saved:
        model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    with enginecheck.load(folder, ignore=["lm_head.weight"]) as engine:
        for prompt in (None, "Be brief."):
            assert relative_error(engine.embed(TEXTS, prompt=prompt), model.encode(TEXTS, prompt=prompt)) <= TOLERANCE


def test_a_real_reranker():
    from sentence_transformers import CrossEncoder

    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2", "model.safetensors")
    with enginecheck.load(folder) as engine:
        assert relative_error(engine.classify(PAIRS)[:, 0], CrossEncoder(folder).predict(PAIRS)) <= TOLERANCE


def test_a_real_tagger():
    from transformers import pipeline

    folder, text = download("dslim/bert-base-NER", "model.safetensors"), "Angela Merkel met Sundar Pichai in Köln."
    want = pipeline("token-classification", folder, ignore_labels=[])(text)
    with enginecheck.load(folder) as engine:
        got = engine.tag(text)
    assert [tag[1:4] for tag in got] == [(each["start"], each["end"], each["entity"]) for each in want]
    assert relative_error([tag.probability for tag in got], [each["score"] for each in want]) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "without", "named"),
    [
        ("dslim/bert-base-NER", None, None),
        ("sentence-transformers/all-mpnet-base-v2", "tokenizer.json", None),
        ("FacebookAI/roberta-base", None, None),
        ("FacebookAI/roberta-base", "tokenizer.json", None),
        ("FacebookAI/xlm-roberta-base", None, None),
        ("google-t5/t5-small", None, "AlbertTokenizer"),  # a small Unigram vocabulary, under each class
        ("google-t5/t5-small", None, "DebertaV2Tokenizer"),
        ("google-t5/t5-small", "tokenizer.json", "DebertaV2Tokenizer"),
        ("google-t5/t5-small", "tokenizer.json", "XLMRobertaTokenizer"),
    ],
)
def test_real_tokenizers(name, without, named, tmp_path):
    import transformers

    ignored = shutil.ignore_patterns("*.safetensors", "onnx", without or "")
    folder = shutil.copytree(download(name), tmp_path / "copy", ignore=ignored)
    if named:
        (folder / "config.json").write_text('{"model_type": "bert"}')
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named, **_IN_T5}))
        vocabulary = getattr(transformers, named).vocab_files_names["vocab_file"]
        (folder / "spiece.model").rename(folder / vocabulary)
    theirs, codec = transformers.AutoTokenizer.from_pretrained(folder), Codec(open_config(folder))
    for first, second in [*((text, None) for text in TEXTS), *PAIRS]:
        want, got = (
            theirs(first, second, truncation=True, max_length=101),
            tokenize(codec, first, second, 101, cut=True),
        )
        assert (got.ids, got.types) == (want["input_ids"], want.get("token_type_ids", [0] * len(got.ids)))


def test_buckets_at_every_distance():
    import torch
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = torch.arange(-5000, 5001)
    wanted = {
        Buckets("t5", 32, 128): T5Attention._relative_position_bucket(offsets, True, 32, 128),
        Buckets("t5-causal", 32, 128): T5Attention._relative_position_bucket(offsets, False, 32, 128),
        Buckets("deberta", 512, 512): (make_log_bucket_position(-offsets, 256, 512).long() + 256).clamp(0, 511),
    }
    for buckets, want in wanted.items():
        table = bucket_table(buckets)
        assert np.array_equal(table.take(offsets.numpy() + len(table) // 2, mode="clip"), want)
