"""What a safetensors checkpoint has beside its float tensors: its tokenizer, and the parts of a quantisation scheme."""

import json
from collections.abc import Mapping
from typing import Any

from enginecheck.compare.sample import TEXT
from enginecheck.loader import Checkpoint, TensorInfo, open_checkpoint
from enginecheck.loader.pipeline import MODEL_SETTINGS, MODULES
from enginecheck.loader.weights import Weights
from enginecheck.repair import measuring
from enginecheck.text.classes import PLAIN, pick_class
from enginecheck.writer import tensors, writers
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import Tensor

_SETTINGS = "tokenizer_config.json"


def copied_files(draft: Draft, adapter: Checkpoint | None) -> dict[str, bytes]:
    """What an output folder holds beside its weights and its config."""
    source = draft.source.checkpoint
    files = writers.side_files(source.folder, adapter.folder if adapter else None, "auto_map" in draft.config)
    if pipeline := source.pipeline:  # without its modules, it would embed otherwise
        weights = [f"{module.path}/model.safetensors" for module in pipeline.modules if module.path]
        names = (MODULES, MODEL_SETTINGS, *(module.file for module in pipeline.modules), *weights)
        files |= {name: data for name in names if (data := source.folder.read(name)) is not None}
    return _with_same_tokenizer(files, source.config or {}, draft.config)


def _with_same_tokenizer(files: dict[str, bytes], old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, bytes]:
    """transformers picks a tokenizer's class by the model type too. Where that has changed, the class is stated."""
    try:
        settings = dict(json.loads(files.get(_SETTINGS, b"{}")))
    except (ValueError, TypeError, RecursionError):
        return files
    byte_level = b'"ByteLevel"' in files.get("tokenizer.json", b"")
    wanted = pick_class(old, settings, byte_level)
    if pick_class(new, settings, byte_level) == wanted or not files.keys() & {
        "tokenizer.json",
        "vocab.json",
        _SETTINGS,
    }:
        return files
    settings["tokenizer_class"] = "PreTrainedTokenizerFast" if wanted == PLAIN else wanted
    return files | {_SETTINGS: f"{json.dumps(settings, indent=2)}\n".encode()}


def readable_by_4(files: dict[str, bytes]) -> dict[str, bytes]:
    """The tokenizer's settings without the two spellings of transformers 5 at which version 4 stops."""
    try:
        old = dict(json.loads(files.get(_SETTINGS, b"{}")))
    except (ValueError, TypeError, RecursionError):
        return files
    new = dict(old)
    if isinstance(new.get("extra_special_tokens"), list):
        new["additional_special_tokens"] = new.pop("extra_special_tokens") or new.get("additional_special_tokens", [])
    if new.get("tokenizer_class") == "TokenizersBackend":
        new["tokenizer_class"] = "PreTrainedTokenizerFast"
    return files if new == old else files | {_SETTINGS: f"{json.dumps(new, indent=2)}\n".encode()}


def tokenize_alike(source: Draft, output: Draft) -> bool:
    """Whether the two tokenizers give the same ids for the built-in text."""
    old, new = (codec and codec.encode(TEXT) for codec in map(measuring.codec_of, (source, output)))
    return old is None or old == new


def _renamed_modules(tensors: Mapping[str, TensorInfo]) -> dict[str, str]:
    """The new name of each stored module, and of its parent, which may hold the scales of a cache."""
    found = {}
    for new, info in tensors.items():
        for depth in (1, 2):
            found[info.name.rsplit(".", depth)[0]] = new.rsplit(".", depth)[0]
    return found


def stored_tensors(draft: Draft) -> dict[str, Tensor]:
    """The tensors as the file will hold them. Those in a scheme are all unchanged, and their parts are copied."""
    modular = draft.source.checkpoint.pipeline  # its modules' own files are copied
    found = {name: each for name, each in draft.tensors.items() if each.raw and not (modular and "/" in name)}
    if all(each.raw for each in draft.tensors.values()):
        return found
    source = draft.source
    stored = source.checkpoint.stored_names
    found = {stored.get(name, name): each for name, each in found.items()}
    whole = {stored.get(info.name, info.name) for info in source.traced.tensors.values() if not info.parts}
    modules = _renamed_modules(source.traced.tensors)
    unfolded = open_checkpoint(source.checkpoint.source, config=source.checkpoint.config)
    weights = Weights(unfolded)
    for name, info in unfolded.tensors.items():
        if name not in whole:
            module, dot, part = name.rpartition(".")
            if ".weight." in name:  # bitsandbytes names its parts after the weight
                module, dot, part = name.rpartition(".weight.")
            found[modules.get(module, module) + dot + part] = tensors.stored(weights, name, info)
    return found
