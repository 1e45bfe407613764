"""Logits from vLLM. It runs in the engine's Python, under probing/worker.py."""

from __future__ import annotations

import gc
import json
import os
import runpy
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

Forked = runpy.run_path(str(Path(__file__).parents[1] / "probing" / "forked.py"))["Forked"]

_CACHES = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_PLAIN_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 128,
}
_STARVED = ("out of memory", "allocate memory", "KV cache is needed")
_state: dict[str, Any] = {"child": None, "has_run": False}


def start(options: dict[str, Any]) -> dict[str, str]:
    os.environ.update({name: os.path.join(options["scratch"], name) for name in _CACHES})
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # it would overrule the small cache
    vllm = import_module("vllm")
    import_module("vllm.entrypoints.llm")
    if not (device := _device()):
        raise RuntimeError("vLLM finds no device that it was built for")
    if device == "cpu":  # once, not in every child. A GPU's worker would start CUDA, which no fork survives
        import_module("vllm.v1.worker.cpu_worker")
        _register_kernels_once()
    gc.freeze()  # vLLM collects garbage several times a model
    return {"version": vllm.__version__, "device": device, "precision": "float32" if device == "cpu" else "bfloat16"}


def load(checkpoint: str, length: int) -> None:
    """Float32 shows the smallest faults, but only a CPU has the same kernels for it, and not for every model."""
    if _device() == "cpu":
        with suppress(Exception):
            _call("load", checkpoint, length, "float32")
            return
    _blaming("load", checkpoint, length, "auto")


def run(model: None, ids: list[int], prefix: int) -> Any:
    result = _blaming("run", ids, prefix)
    _state["has_run"] = True
    return result


def encode(checkpoint: str, task: str, ids: list[int], second: int) -> Any:
    _blaming("load", checkpoint, len(ids), "float32" if _device() == "cpu" else "auto", "safetensors", True)
    result = _blaming("encode", task, ids, second)
    _state["has_run"] = True
    return result


def _register_kernels_once() -> None:
    """Only to save time: for each model, vLLM would search every module for the kernels that it replaces on a CPU."""
    platform = type(import_module("vllm.platforms").current_platform)
    with suppress(Exception):
        platform.register_triton_kernel_overrides()
        platform.register_triton_kernel_overrides = classmethod(lambda _: None)


def _import_ahead(names: list[str]) -> None:
    """Only to save time: what one child has imported, the next one then starts with."""
    for name in names:
        if name not in sys.modules:
            with suppress(Exception):
                import_module(name)
    gc.freeze()


def _device() -> str:
    return str(import_module("vllm.platforms").current_platform.device_type)


def _call(method: str, *arguments: Any) -> Any:
    """A failure ends the child. So does the next model, which frees all memory faster than a shutdown."""
    child, _state["child"] = _state["child"], None
    if child and method == "load":
        child.close()
        child = None
    child = child or Forked(_Engine)
    result = child.call(method, *arguments)
    _state["child"] = child
    if method == "load" and _device() == "cpu":
        _import_ahead(result)
    return result


def _blaming(method: str, *arguments: Any) -> Any:
    """`_call`, whose failure is ChildProcessError unless there was memory and a plain Llama runs."""
    try:
        return _call(method, *arguments)
    except ChildProcessError:
        raise
    except Exception as failure:
        if any(words in str(failure) for words in _STARVED):
            raise ChildProcessError(str(failure)) from None
        if not _state["has_run"]:
            _run_plain_llama()
        raise


def _run_plain_llama() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_PLAIN_LLAMA))
        try:
            _call("load", folder, 4, "auto", "dummy")
        except Exception as error:
            raise ChildProcessError(f"vLLM cannot run a plain Llama either: {error}") from None
    _state["has_run"] = True


def _stand_in_tokenizer() -> str:
    """vLLM starts no embedder without one, even for token ids. TMPDIR is removed with the engine."""
    tokenizers, folder = import_module("tokenizers"), tempfile.mkdtemp()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(256)}, "0"))
    import_module("transformers").PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


class _Engine:
    def __init__(self) -> None:
        self._vllm: Any = import_module("vllm")
        self._llm: Any = None

    def load(
        self, checkpoint: str, length: int, dtype: str, weights: str = "safetensors", pools: bool = False
    ) -> list[str]:
        """Also takes a step, since a kernel objects to a head size or a precision only then. Returns its modules."""
        registry, config = self._vllm.ModelRegistry, json.loads(Path(checkpoint, "config.json").read_bytes())
        for name in config.get("architectures") or ():
            with suppress(Exception):  # only to save time: vLLM inspects a class that is not imported in a subprocess
                registry.register_model(name, registry.models[name].load_model_cls())
        extra: dict[str, Any] = {"language_model_only": True} if "vision_config" in config else {}
        if pools:
            extra |= {"runner": "pooling", "tokenizer": _stand_in_tokenizer()}
        if _device() == "cpu":
            # A compiled model, which is the default, does not use this kernel. It is wrong for DeepSeek.
            extra["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
            if "attention_chunk_size" in (config.get("text_config") or config):
                extra["block_size"] = 32  # the least, since a chunk must be whole blocks
        # A token's keys and values take under 1/128 of the bytes of a twin's weights.
        stored = sum(file.stat().st_size for file in Path(checkpoint).glob("*.safetensors"))
        self._llm = self._vllm.LLM(
            checkpoint,
            dtype=dtype,
            load_format=weights,
            trust_remote_code=False,
            skip_tokenizer_init=not pools,
            enforce_eager=True,
            enable_prefix_caching=False,
            max_logprobs=-1,
            max_model_len=length + 1,
            max_num_batched_tokens=length + 1,
            max_num_seqs=1,
            kv_cache_memory_bytes=min((32 << 20) + stored * (length + 256) // 128, 1 << 30),
            gpu_memory_utilization=0.02,  # the share that must be free, so that a probe fits beside a server
            **extra,
        )
        if not pools:
            self._generate([0], max_tokens=1)
        return [name for name in sys.modules if name.startswith(("vllm.", "transformers."))]

    def run(self, ids: list[int], prefix: int) -> dict[str, Any]:
        whole = self._generate(ids, max_tokens=1, logprobs=-1, prompt_logprobs=-1)
        rows = [*whole.prompt_logprobs[1:], whole.outputs[0].logprobs[0]]
        config = self._llm.llm_engine.model_config
        precision = "quantised" if config.quantization else str(config.dtype).removeprefix("torch.")
        logits = [[row[token].logprob for token in range(len(row))] for row in rows]
        return {"logits": logits, "decoded": self._decode(ids, prefix), "precision": precision}

    def encode(self, task: str, ids: list[int], second: int) -> dict[str, Any]:
        """An embedding by the folder's modules, or a classifier's logits. A pair goes in as `score` sends it."""
        options: dict[str, Any] = {"use_activation": False} if task == "classify" else {}
        if second < len(ids):
            options["extra_kwargs"] = {"compressed_token_type_ids": second}
        pooling = self._vllm.PoolingParams(**options)
        (found,) = self._llm.encode([{"prompt_token_ids": ids}], pooling, pooling_task=task, use_tqdm=False)
        precision = str(self._llm.llm_engine.model_config.dtype).removeprefix("torch.")
        return {"logits": [found.outputs.data.float().tolist()], "precision": precision}

    def _decode(self, ids: list[int], prefix: int) -> list[list[float]]:
        """Make vLLM generate ids[prefix:]. Its model runners share no logits processor, so the head is wrapped."""
        rows: list[list[float]] = []
        wanted = [*ids[prefix:], 0]

        def steer(model: Any) -> None:
            compute = model.compute_logits

            def compute_and_choose(*arguments: Any, **options: Any) -> Any:
                logits = compute(*arguments, **options)
                choice = logits.new_zeros(logits.shape)
                choice[:, wanted[len(rows)]] = 1
                rows.append(logits[-1].tolist())
                return choice

            model.compute_logits = compute_and_choose

        self._llm.apply_model(steer)
        generated = self._generate(ids[:prefix], max_tokens=len(wanted)).outputs[0].token_ids
        if list(generated) != wanted:
            raise ChildProcessError("this vLLM cannot be made to decode given tokens")
        return rows[1:]

    def _generate(self, ids: list[int], **options: int) -> Any:
        sampling = self._vllm.SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        return self._llm.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)[0]
