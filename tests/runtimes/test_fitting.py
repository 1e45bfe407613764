"""Each engine's cache against what that engine allocated, and what fits against the check itself."""

import json
from dataclasses import replace

import pytest

import enginecheck
from enginecheck.refusals.formats.memory import memory_in_words
from tests.released.interface import run
from tests.support import MODELS, copy_gguf

LLAMA_70B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 8192, "vocab_size": 128256}
LLAMA_70B |= {"intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"max_position_embeddings": 131072}
LLAMA_1B = LLAMA_70B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
BUILTIN = enginecheck.load_target("builtin")
ENGINES = ("builtin", "llama.cpp", "ollama", "vllm", "mlx", "transformers-4")


def recorded(engine):
    cases = map(json.loads, (MODELS.parent / "memory" / f"{engine}.jsonl").read_text().splitlines())
    return [pytest.param(engine, case, id=f"{engine}-{case['model']}-{at}") for at, case in enumerate(cases)]


def checked(config, target, **options):
    return enginecheck.check(MODELS / "llama", target, config=config, config_only=True, **options)


def limits(report):
    return [each.code for each in report.refusals if each.code.startswith(("limit.", "vllm.split"))]


@pytest.mark.parametrize(
    ("engine", "case"), [case for engine in ENGINES[1:3] + ENGINES[4:] for case in recorded(engine)]
)
def test_the_cache_is_what_the_engine_allocates(engine, case, tmp_path):
    source = MODELS / case["model"] / ("model.gguf" if engine in ENGINES[1:3] else "model.safetensors")
    if "metadata" in case:
        source = copy_gguf(case["model"], tmp_path, metadata=case["metadata"])
    options = {key: case[key] for key in ("context", "sessions", "kv_dtype") if key in case}
    report = enginecheck.check(source, replace(BUILTIN, runtime=engine.removesuffix("-4")), **options)
    if "cache" not in case:
        code = "limit.sessions" if case["kv_dtype"] in ("f16", "f32") else "limit.kv-dtype"
        assert (report.memory, code in limits(report)) == (None, True)
        return
    memory, rounding = report.memory, case.get("rounding", 0)  # of the engine's log
    most = 1.5 * case["cache"] if "cache" in memory.bounds else case["cache"]
    assert case["cache"] - rounding <= memory.cache <= most + rounding
    assert memory.working - (64 << 20) >= case.get("working", 0)


def test_minimax_m3_gets_no_more_sessions_than_the_graph_of_llama_cpp_holds():
    """llama.cpp takes 19 with this file, and aborts at 20."""
    model = MODELS / "minimax_m3_vl-gguf" / "model.gguf"
    assert [limits(enginecheck.check(model, "llama.cpp", sessions=n)) for n in (12, 20)] == [[], ["limit.sessions"]]


@pytest.mark.parametrize("target", ENGINES)
def test_what_is_said_to_fit_does_and_one_more_does_not(target):
    def fits(**changes):
        return not limits(checked(LLAMA_1B, target, **{"memory": "6GiB", "context": 8192, "sessions": 8} | changes))

    memory = checked(LLAMA_1B, target, memory="6GiB", context=8192, sessions=8).memory
    assert [fits(sessions=memory.most_sessions + more) for more in (0, 1)] == [True, False]
    assert [fits(context=memory.longest_context + more) for more in (0, 1)] == [True, False]


@pytest.mark.parametrize(("target", "devices"), [("vllm", 4), ("llama.cpp", 3)])
def test_the_fewest_devices(target, devices):
    """132 GiB of weights and 40 of cache. vLLM cannot share 64 heads among three."""
    report = checked(LLAMA_70B, target, memory="80GiB")
    assert (limits(report), report.memory.fewest_devices) == (["limit.memory"], devices)
    assert f"`--tensor-parallel {devices}`" in report.refusals[-1].remedy
    verdicts = [
        not limits(checked(LLAMA_70B, target, memory="80GiB", tensor_parallel=n)) for n in (devices - 1, devices)
    ]
    assert verdicts == [False, True]


@pytest.mark.parametrize("target", ENGINES)
def test_the_longest_context_is_never_beyond_the_models(target):
    assert checked(LLAMA_1B, target, memory="1TiB", context=64).memory.longest_context == 131072


def test_a_window_counts_beyond_the_context_that_was_checked():
    config = LLAMA_1B | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4096}
    short, long = (checked(config, "vllm", memory="8GiB", sessions=32, context=n).memory for n in (100, 100000))
    assert short.longest_context == long.longest_context == 131072


def test_vllm_leaves_eight_percent_unused():
    memory = checked(LLAMA_1B, "vllm").memory
    assert memory.weights + memory.cache + memory.working == pytest.approx(0.92 * memory.total, abs=1)


def test_a_target_without_a_runtime_keeps_the_builtin_estimate():
    one = enginecheck.check(MODELS / "llama").memory
    assert enginecheck.check(MODELS / "llama", "minimal", sessions=3).memory == replace(
        one, sessions=3, cache=3 * one.cache
    )


@pytest.mark.parametrize(
    ("target", "options", "code"),
    [
        *((target, {"tensor_parallel": 2}, "limit.devices") for target in ("builtin", "minimal", "mlx")),
        *((target, {"kv_dtype": "fp8"}, "limit.kv-dtype") for target in ("builtin", "ollama", "mlx", "transformers-4")),
        ("vllm", {"kv_dtype": "q8_0"}, "limit.kv-dtype"),
        ("vllm", {"tensor_parallel": 1 << 30}, "limit.devices"),
        ("llama.cpp", {"sessions": 257}, "limit.sessions"),
    ],
)
def test_an_option_that_cannot_be_honoured_refuses_without_a_limit(target, options, code):
    report = checked(LLAMA_1B, target, **options)
    assert (limits(report), report.memory, "memory" in report.unchecked) == ([code], None, True)


def test_a_gpu_that_no_rule_asks_about_is_a_warning():
    assert [each.code for each in enginecheck.check(MODELS / "llama", gpu="H100").warnings] == ["limit.gpu-unchecked"]


def test_a_tower_counts_from_its_config():
    text = {key: value for key, value in LLAMA_1B.items() if key != "architectures"} | {"model_type": "gemma3_text"}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    with_tower, without = (checked(config | {"vision_config": tower}, each).memory for each in ("vllm", "mlx"))
    assert 417e6 < (with_tower.weights - without.weights) / 2 < 700e6  # SigLIP has 417M parameters
    assert "weights" in with_tower.bounds
    assert checked(config | {"vision_config": tower}, "vllm", text_only=True).memory.weights == without.weights


def test_the_words():
    report = checked(LLAMA_70B, "vllm", memory="80GiB", tensor_parallel=4, sessions=2, kv_dtype="FP8_E4M3")
    words = memory_in_words(report)
    assert "on each of 4 devices for 2 sessions at a context of 131,072" in words
    assert "cache 10.00 GiB in fp8, working up to" in words
    assert f"room for {report.memory.most_sessions} sessions of 131,072. It needs 4 devices." in words


def test_the_flags_and_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_1B))
    settings = 'target = "vllm"\nconfig-only = true\nsessions = 4\ntensor-parallel = 2\nkv-dtype = "fp8"\ngpu = 9.0\n'
    (tmp_path / "pyproject.toml").write_text(f"[tool.enginecheck]\n{settings}")
    for flags, wanted in (
        ((), [4, 2, "fp8"]),
        (("--sessions", "5.0", "--tensor-parallel", "1", "--kv-dtype", "auto"), [5, 1, "bf16"]),
    ):
        report = json.loads(run(".", "--format", "json", *flags)[1])
        assert [report["memory"][key] for key in ("sessions", "devices", "kv_dtype")] == wanted
        assert not any("capability" in what for what in report["unchecked"])


@pytest.mark.parametrize("options", [{"sessions": 0}, {"tensor_parallel": 2.5}, {"kv_dtype": "fp7"}, {"gpu": "MI300X"}])
def test_a_bad_option_raises_before_any_source_is_read(options):
    with pytest.raises(ValueError, match=f"{next(iter(options.values()))}"):
        enginecheck.check_many(["nowhere"], **options)
