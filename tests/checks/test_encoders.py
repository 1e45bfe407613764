"""`check`, `diff` and `verify` on models that do not generate."""

import codecs
import json

import numpy as np
import pytest

import enginecheck
from fixtures.encoders.samples import TEXTS
from tests.encoders import ENCODERS, NAMES, copy, inputs, recorded
from tests.support import FIXTURES, REMOVE, TOLERANCE, GgufFile, relative_error

SETTINGS = "config_sentence_transformers.json"


def codes(source, target="builtin", **options):
    return {each.code for each in enginecheck.check(source, target, **options).refusals}


def with_module(kind):
    return lambda modules: [*modules, {"idx": 9, "name": "9", "path": "9_Other", "type": kind}]


@pytest.mark.parametrize(
    ("name", "edits", "code"),
    [
        ("bert", {"modules.json": with_module("sentence_transformers.models.LSTM")}, "module.unknown"),
        ("qwen3", {"modules.json": with_module("my_package.Normalize")}, "module.unknown"),
        ("bert", {"modules.json": lambda modules: modules[::-1]}, "module.unknown"),
        ("bert", {"modules.json": lambda modules: modules[:1]}, "module.unknown"),
        ("bert", {"modules.json": lambda modules: {}}, "module.damaged"),
        ("bert", {"modules.json": lambda modules: [{**each, "path": "../x"} for each in modules]}, "module.damaged"),
        ("bert", {"1_Pooling/config.json": None}, "module.damaged"),
        ("bert", {"1_Pooling/config.json": {"pooling_mode": "median"}}, "program.config"),
        ("bert", {"sentence_bert_config.json": {"max_seq_length": "long"}}, "program.config"),
        ("bert", {"sentence_bert_config.json": {"config_args": {"num_hidden_layers": 1}}}, "module.unknown"),
        ("bert", {SETTINGS: {"default_prompt_name": "other"}}, "program.config"),
        ("bert", {SETTINGS: {"model_type": "SparseEncoder"}}, "module.unknown"),
        ("mpnet", {"2_Dense/model.safetensors": None}, "tensor.missing"),
        ("mpnet", {"2_Dense/config.json": {"activation_function": "torch.nn.Mish"}}, "module.unknown"),
        ("mpnet", {"2_Dense/config.json": {"use_residual": True}}, "module.unknown"),
        ("bert-tags", {"config.json": {"architectures": ["BertForSequenceClassification"]}}, "tensor.missing"),
        ("bert-tags", {"config.json": {"architectures": ["BertModel"]}}, "tensor.unread"),
        ("bert-pairs", {"config.json": {"architectures": ["BertForMultipleChoice"]}}, "task.unknown-class"),
        ("bert-pairs", {"config.json": {"num_labels": 4}}, "tensor.shape"),
        ("bert", {"config.json": {"position_embedding_type": "relative_key"}}, "attention.unknown"),
        ("bert", {"config.json": {"architectures": ["RobertaModel"]}}, "program.other-class"),
        ("llama-reward", {"config.json": {"architectures": ["LlamaRewardModel"]}}, "program.classifier"),
    ],
)
def test_what_would_change_the_output_is_refused(tmp_path, name, edits, code):
    assert code in codes(copy(name, tmp_path, edits))


def test_the_files_of_old_releases_give_the_same_embeddings(tmp_path):
    flags = {"word_embedding_dimension": 16, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    edits = {
        "modules.json": lambda old: [
            {**m, "type": f"sentence_transformers.models.{m['type'].split('.')[-1]}"} for m in old
        ],
        "1_Pooling/config.json": lambda _: flags,
        "sentence_bert_config.json": lambda _: {"max_seq_length": 24, "do_lower_case": True},
        "tokenizer_config.json": lambda _: {"do_lower_case": True, "model_max_length": 512},
    }
    folder = copy("bert", tmp_path, edits)
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes(codecs.BOM_UTF8 + "".join(f"{each}\r\n" for each in vocabulary).encode())
    (folder / "modules.json").write_bytes(codecs.BOM_UTF8 + (folder / "modules.json").read_bytes())
    data = (folder / "model.safetensors").read_bytes()  # the names that LayerNorm had in TensorFlow
    data = data.replace(b'LayerNorm.weight"', b'LayerNorm.gamma" ').replace(b"LayerNorm.bias", b"LayerNorm.beta")
    (folder / "model.safetensors").write_bytes(data)
    with enginecheck.load(folder) as engine:
        assert relative_error(engine.embed(TEXTS), recorded("bert")["embeddings"]) <= TOLERANCE


@pytest.mark.parametrize("name", ["mpnet", "gemma3_text"])
def test_deep_reads_the_weights_of_modules(tmp_path, name):
    path = copy(name, tmp_path) / "2_Dense" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    assert (codes(path.parent.parent), codes(path.parent.parent, deep=True)) == (set(), {"tensor.values"})


def test_a_target_has_only_the_tasks_that_it_lists_or_inherits(tmp_path):
    def target(text):
        (path := tmp_path / "target.toml").write_text(f"schema = 2\n{text}")
        return path

    bert = ENCODERS / "bert"
    assert "task.unlisted" in codes(bert, "minimal") & codes(bert, target('extends = "minimal"'))
    assert codes(bert, target('extends = "builtin"')) == set()
    assert codes(bert, target('extends = "builtin"\ntasks = ["generate", "classify"]')) == {"task.unlisted"}
    assert codes(bert, target('extends = "builtin"\nruntime = "mlx"')) == {"task.unmeasured"}
    assert codes(bert, "llama.cpp") == set()
    report = enginecheck.check(ENCODERS / "qwen3", "minimal")
    assert (report.admitted, report.unchecked_parts) == (True, ("embedding",))


@pytest.mark.parametrize(
    ("name", "metadata", "tensors"),
    [
        ("bert", {"bert.attention.causal": REMOVE}, {}),
        ("bert", {"tokenizer.ggml.token_type_count": REMOVE}, {}),
        ("bert", {}, {"token_types.weight": np.zeros((2, 16), np.float16)}),
        ("modernbert", {}, {"blk.0.attn_qkv.bias": np.zeros(48, np.float32)}),
        ("nomic_bert", {}, {"blk.0.ffn_up.bias": np.zeros(24, np.float32)}),
    ],
)
def test_a_gguf_that_llama_cpp_reads_otherwise_is_refused(tmp_path, name, metadata, tensors):
    path = GgufFile(ENCODERS / name / "model.gguf").write(tmp_path / "model.gguf", metadata=metadata, tensors=tensors)
    assert codes(path, "llama.cpp")


def test_diff_finds_what_conversion_keeps_and_loses():
    assert enginecheck.diff(ENCODERS / "bert", ENCODERS / "bert" / "model.gguf", deep=True).differences == ()
    lost = enginecheck.diff(ENCODERS / "distilbert-classes", ENCODERS / "distilbert-classes" / "model.gguf")
    assert [(each.a, each.b) for each in lost.differences] == [("relu", "tanh")]


@pytest.mark.parametrize(
    ("name", "edits", "what"),
    [
        ("bert", {"1_Pooling/config.json": {"pooling_mode": "cls"}}, "pooling"),
        ("qwen3", {"1_Pooling/config.json": {"pooling_mode": "mean"}}, "pooling"),
        ("bert", {SETTINGS: {"prompts.query": "q: "}}, "prompts"),
        ("bert", {"tokenizer_config.json": {"model_max_length": 12}}, "length limit"),
        ("bert-pairs", {"config.json": {"id2label.0": "no"}}, "labels"),
        ("deberta-v2", {"config.json": {"max_relative_positions": 50}}, "distance"),
    ],
)
def test_diff_names_a_changed_setting(tmp_path, name, edits, what):
    assert [each.what for each in enginecheck.diff(ENCODERS / name, copy(name, tmp_path, edits)).differences] == [what]


def test_diff_reads_the_weights_of_modules(tmp_path):
    path = copy("mpnet", tmp_path) / "2_Dense" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\x00\x41" * 2)
    assert enginecheck.diff(ENCODERS / "mpnet", path.parent.parent, deep=True).differences
    assert enginecheck.verify(path.parent.parent, ENCODERS / "mpnet", max_error=1e-3).passed is False


@pytest.mark.parametrize(
    "source", [*(ENCODERS / name for name in NAMES), *sorted(FIXTURES.glob("vision/*/"))[:3]], ids=str
)
def test_the_engine_agrees_with_the_interpreter(source):
    found = enginecheck.verify(source, tokens=40)
    assert found.passed and found.judged and found.relative_error < TOLERANCE


@pytest.mark.parametrize("name", ["llama-reward", "bert-pairs"])
def test_a_wrong_score_fails_although_it_is_no_distribution(tmp_path, name):
    given, want = {key: value[0] for key, value in inputs(name).items()}, recorded(name)["output"][:1]
    for shift, passed in ((0, True), (1, False)):
        np.savez(tmp_path / "out.npz", **given, logits=want + shift)
        assert enginecheck.verify(ENCODERS / name, logits=tmp_path / "out.npz").passed is passed


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_fix_keeps_the_modules(tmp_path, name):
    (target := tmp_path / "target.toml").write_text('extends = "builtin"\n[formats]\nmatrix = ["F32"]')
    enginecheck.fix(ENCODERS / name, tmp_path / "out", target)
    with enginecheck.load(tmp_path / "out") as engine:
        assert relative_error(engine.embed(TEXTS), recorded(name)["embeddings"]) <= TOLERANCE
