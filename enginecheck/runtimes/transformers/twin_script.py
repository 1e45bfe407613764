"""transformers as the reference for a family that enginecheck does not know. It runs under probing/worker.py."""

from __future__ import annotations

import json
import re
import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

_plain = runpy.run_path(str(Path(__file__).with_name("script.py")))
start, load, run = (_plain[name] for name in ("start", "load", "run"))


def describe(config: dict[str, Any], folder: str) -> dict[str, Any]:
    """The module classes and the tensors' shapes of a model, which is built without memory."""
    try:
        with import_module("torch").device("meta"):
            model = _build(config, Path(folder))
            model.tie_weights()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    modules = {
        re.sub(r"\.\d+(?=\.|$)", ".N", name) + f" ({type(each).__name__})" for name, each in model.named_modules()
    }
    tensors = model.state_dict(keep_vars=True)
    return {
        "modules": sorted(modules),
        "shapes": {name: list(each.shape) for name, each in tensors.items()},
        "parameters": sum({id(each): each.numel() for each in tensors.values()}.values()),
    }


def write(config: dict[str, Any], folder: str) -> dict[str, Any]:
    """Seeded random weights, with gains and biases that are far from one and zero."""
    torch = import_module("torch")
    torch.manual_seed(0)
    try:
        model = _build(config, Path(folder)).float()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.ndim > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            elif tensor.is_floating_point():
                tensor.add_(0.2 * torch.randn_like(tensor))
        model.save_pretrained(folder)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    Path(folder, "config.json").write_text(json.dumps(config, indent=2))  # saving would change its spelling
    return {}


def _build(config: dict[str, Any], folder: Path) -> Any:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    loaded = import_module("transformers").AutoConfig.from_pretrained(folder, trust_remote_code=False)
    chosen = _plain["model_class"](config)
    return chosen.from_config(loaded, trust_remote_code=False) if hasattr(chosen, "from_config") else chosen(loaded)
