"""Logits from transformers, of any version. It runs in the engine's Python, under probing/worker.py."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path
from typing import Any


def start(options: dict[str, Any]) -> dict[str, str]:
    import_module("torch").set_grad_enabled(False)
    transformers = import_module("transformers")
    transformers.PreTrainedModel  # noqa: B018 (its import is lazy, and a broken one must show now)
    return {"version": transformers.__version__, "device": "cpu", "precision": "float32"}


def model_class(config: dict[str, Any]) -> Any:
    """The class that the config names, if this version has it and it gives logits."""
    transformers = import_module("transformers")
    name = str((config.get("architectures") or [""])[0])
    generates = name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    return (generates and getattr(transformers, name, None)) or transformers.AutoModelForCausalLM


def load(checkpoint: str, length: int) -> Any:
    chosen = model_class(json.loads(Path(checkpoint, "config.json").read_bytes()))
    options = {"torch_dtype": import_module("torch").float32, "attn_implementation": "eager"}
    if hasattr(import_module("transformers").PreTrainedModel, "set_experts_implementation"):
        options["experts_implementation"] = "eager"  # the default kernel takes only some widths
    return chosen.from_pretrained(checkpoint, trust_remote_code=False, use_safetensors=True, **options).eval()


def run(model: Any, ids: list[int], prefix: int) -> dict[str, Any]:
    tokens = import_module("torch").tensor([ids], device=model.device)
    # Decoding comes first, since dynamic rope remembers the longest input that it has seen.
    decoded = {"decoded": _decode(model, tokens, prefix).float().cpu()} if prefix < len(ids) else {}
    logits = model(input_ids=tokens, use_cache=False).logits[0]
    quantised = getattr(model, "is_quantized", False) or hasattr(model, "hf_quantizer")  # some decode into 16 bits
    facts = {"device": str(model.device), "precision": "quantised" if quantised else "float32"}
    return {"logits": logits.float().cpu(), **decoded, **facts}


def encode(checkpoint: str, task: str, ids: list[int], second: int) -> dict[str, Any]:
    """An embedder gives its token states, from the class that sentence-transformers loads."""
    torch, transformers = import_module("torch"), import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    chosen = transformers.AutoModel if task == "embed" else getattr(transformers, config.architectures[0])
    options = {"torch_dtype": torch.float32, "attn_implementation": "eager"}
    model = chosen.from_pretrained(checkpoint, trust_remote_code=False, use_safetensors=True, **options).eval()
    types = {"token_type_ids": (torch.arange(len(ids)) >= second).long()[None]} if second < len(ids) else {}
    output = model(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=torch.long), **types)
    if task == "answer":
        return {"logits": torch.stack([output[0][0], output[1][0]], -1)}
    return {"logits": output[0].reshape(1 if task == "classify" else len(ids), -1)}


def _decode(model: Any, tokens: Any, prefix: int) -> Any:
    """Through `generate`, which alone knows each family's cache, with its choice of tokens forced."""
    torch, transformers = import_module("torch"), import_module("transformers")
    rows = []

    def force(so_far: Any, scores: Any) -> Any:
        rows.append(scores[0].clone())
        wanted = tokens[:, min(so_far.shape[1], tokens.shape[1] - 1), None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0.0)

    model.generation_config = transformers.GenerationConfig()  # with no end token, and no penalties
    model.generate(
        input_ids=tokens[:, :prefix],
        attention_mask=torch.ones_like(tokens[:, :prefix]),
        max_new_tokens=tokens.shape[1] - prefix + 1,
        logits_processor=transformers.LogitsProcessorList([force]),
    )
    return torch.stack(rows[1:])
