"""The class that a checkpoint names in `architectures`, and the names under which it loads tensors."""

import itertools
import json
from unittest.mock import patch

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from fixtures import reference


def load(folder):
    """As `reference.load`, with the declared class. If the config names none that generates, the Auto class decides."""
    named = json.loads((folder / "config.json").read_text()).get("architectures")
    found = getattr(transformers, named[0], None) if isinstance(named, list) and named else None
    if not (found and found.can_generate()):
        return reference.load(folder)
    with patch.object(reference, "_auto_class", lambda _: found):
        return reference.load(folder)


def prefixes(model, longest):
    """Every run of the modules' names that wrappers and base models put before a tensor's own."""
    body = _path(model, model.get_input_embeddings()).split(".")[:-1]
    modules = sorted({"model", "language_model", model.base_model_prefix, *body})
    return [
        "".join(f"{each}." for each in run) for n in range(longest + 1) for run in itertools.product(modules, repeat=n)
    ]


def loaded_names(model, longest=5):
    """The text model's prefixes and the head's names that transformers' renaming rules accept."""
    state, rules = model.state_dict(), get_model_conversion_mapping(model)
    renamings, converters = (
        [each for each in rules if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )

    def reaches(name, path):
        return (
            rename_source_key(f"{name}.weight", renamings, converters, model.base_model_prefix, state)[0]
            == f"{path}.weight"
        )

    table, head = (_path(model, each) for each in (model.get_input_embeddings(), model.get_output_embeddings()))
    tried = prefixes(model, longest)
    bodies = [each for each in tried if reaches(each + table.rpartition(".")[2], table)]
    return bodies, [name for each in tried if reaches(name := each + head.rpartition(".")[2], head)]


def in_memory(model):
    """The tensors under the names and in the layout that the model has once it is loaded."""
    return {name: tensor.to(torch.float32).numpy() for name, tensor in model.state_dict().items()}


def _path(model, module):
    return next(name for name, each in model.named_modules() if each is module)
