"""Sweep config.json against live transformers: `python -m tests.oracle.sweep [--make] [NAME...]`."""

import argparse
import gc
import itertools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

import enginecheck
from fixtures import make, reference
from fixtures.recipe import Recipe, read_recipe, recipe_names
from fixtures.shrink import VOCABULARY
from tests import faults, support
from tests.oracle import declared, judge
from tests.oracle.combinations import combinations, misplaced
from tests.oracle.judge import Outcome, Result
from tests.oracle.mutants import THRESHOLD, mutants

# Three single tokens reach, cross and leave the length at which a rope changes.
PREFIX = THRESHOLD - 1
DECODED = PREFIX + 3
IDS = reference.token_ids(VOCABULARY)

_TABLE = re.compile(
    r"(embed_tokens|wte|(word_)?embeddings|embed_in|tokens_embed|embeddings\.tok_embeddings|(?<=\.)w)\.weight$"
)
_HEAD = re.compile(r"(lm_head|embed_out|output_projection|^decoder)\.(weight|bias)$")


def causal_model_types():
    """Every model type that AutoModelForCausalLM knows."""
    return list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def sweep_model_type(model_type, backend="numpy"):
    """Sweep 1 for one type: its result, or None if transformers cannot build it tiny."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            _checkpoint(model_type, folder, seed=1)
        except Exception:  # whatever a constructor raises over sizes that do not fit together
            return None
        ours = judge.answer(folder, IDS, IDS[:DECODED], PREFIX, backend)
        model, loading = _load(folder)
        return _judge(model_type, ours, model, loading)


def sweep_config(name, backend="numpy", only=""):
    """Sweep 2 for one fixture, or for a model type that has none: a result for each mutant.

    For a variant such as llama-yarn, only the keys in which it differs from its family's fixture are changed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        recipe = _checkpoint(name, folder)
        config = json.loads((folder / "config.json").read_text())
        model, loading = declared.load(folder)
        seen, results = set(), []
        own, added = mutants(config, model)
        for edit in [{}, *_own_edits(name, config, own + added)]:
            text = json.dumps(support.edited(config, edit))
            label = judge.describe(edit) or "unchanged"
            if text not in seen and only in label:
                seen.add(text)
                (folder / "config.json").write_text(text)
                tried = _try_mutant(label, folder, recipe, loading["unexpected_keys"], backend)
                results += [each._replace(added=bool(edit) and edit not in own) for each in tried]
                if not edit and results[0].outcome is not Outcome.MATCH:
                    break  # the mutants would only repeat it
        return results


def sweep_combinations(name, count, seed=0, backend="numpy", every_level=True):
    """Sweep 4 for one fixture: `count` seeded edits of several keys, and each rope key at `every_level`."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        recipe, config = _checkpoint(name, folder), support.read_config(name)
        model, loading = declared.load(folder)

        def is_admitted(edit):
            return enginecheck.check(folder, config=support.edited(config, edit)).admitted

        results = []
        drawn = combinations(name, config, model, count, seed, is_admitted)
        for edit in itertools.chain(misplaced(config) if every_level else (), drawn):
            (folder / "config.json").write_text(json.dumps(support.edited(config, edit)))
            tried = _try_mutant(judge.describe(edit), folder, recipe, loading["unexpected_keys"], backend)
            results += [each._replace(added=True) for each in tried]
        return results


def sweep_names(name, backend="numpy"):
    """A fixture under other names, for each class that its config may declare.

    Every run of up to three prefixes is checked. Those that are admitted, or that transformers' renaming rules accept,
    are then loaded by it.
    """
    config, results = support.read_config(name), []
    whole, *_ = config["architectures"]
    text = whole.replace("ForConditionalGeneration", "ForCausalLM")
    classes = [[whole], *([[text], None] if text != whole and hasattr(transformers, text) else [])]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for architectures in classes:
            named = {"architectures": architectures}
            for label, loads, edit in _spellings(name, support.copy_safetensors(name, folder, config=named)):
                support.copy_safetensors(name, folder, **edit | {"config": named | edit.get("config", {})})
                if loads or enginecheck.check(folder).admitted:
                    ours = judge.answer(folder, IDS, IDS[:DECODED], PREFIX, backend)
                    results.append(_judge(f"{architectures} {label}", ours, *_load(folder)))
    return results


def _spellings(name, folder):
    """(a label, whether transformers may load it, the arguments of `copy_safetensors`)."""
    model, stored = declared.load(folder)[0], support.read_tensors(name)
    bodies, heads = declared.loaded_names(model)
    table = next(key for key in stored if _TABLE.search(key) and not faults.LEFT_OUT.search(key))
    body = table[: _TABLE.search(table).start()]
    head = next((key for key in stored if _HEAD.search(key)), None)
    inside = [
        key for key in stored if key.startswith(body) and not _HEAD.search(key) and not faults.LEFT_OUT.search(key)
    ]

    def names(new_body, new_head=heads[0]):
        moved = {key: new_body + key[len(body) :] for key in inside}
        return moved | {key: f"{new_head}.{key.rpartition('.')[2]}" for key in stored if _HEAD.search(key)}

    usual = body if body in bodies else bodies[0]
    for each in dict.fromkeys([*bodies, *declared.prefixes(model, 3)]):
        yield f"under {each!r}", each in bodies, {"rename": names(each)}
    for each in dict.fromkeys([*heads, *(f"{prefix}lm_head" for prefix in declared.prefixes(model, 2))]):
        alone = {} if head else {table: f"{each}.weight"}  # of a tied pair, the head may be the one that is stored
        yield f"head as {each}", each in heads, {"rename": names(usual, each) | alone}
    other = next((each for each in bodies if each != usual), usual)
    mixed = {key: new for key, new in names(other).items() if key == table or re.search(r"^\D*\.1\.", key)}
    yield f"partly under {other!r}", True, {"rename": names(usual) | mixed}
    levels = ["", "text_config."] if "text_config" in support.read_config(name) else [""]
    for flags in itertools.product([True, False], repeat=len(levels)):
        ties = {f"{level}tie_word_embeddings": flag for level, flag in zip(levels, flags, strict=True)}
        edit = {"config": ties, "tensors": {head: support.REMOVE} if head else {}, "rename": names(usual)}
        yield f"no head, {judge.describe(ties)}", any(flags), edit
    if usual == body:
        yield "as in memory", True, {"tensors": dict.fromkeys(stored, support.REMOVE) | declared.in_memory(model)}


def _own_edits(name, config, edits):
    family = name.rpartition("-")[0]
    if not support.fixture(family).exists():
        return edits
    base = support.read_config(family)
    base, own = (each.get("text_config") or each for each in (base, config))
    differing = {key for key in own if own[key] != base.get(key)}
    return [edit for edit in edits if len(edit) == 1 and differing & set(next(iter(edit)).split("."))]


def _checkpoint(name, folder, seed=None):
    """Put the fixture of this name in `folder`, or a checkpoint made for the occasion, and return its recipe."""
    recipe = read_recipe(name) if name in recipe_names() else Recipe(name, name)
    if seed is None and support.fixture(name).exists():
        support.copy_safetensors(name, folder)
    else:
        make.save_checkpoint(Recipe(**vars(recipe) | {"seed": seed or 0}), folder)
    return recipe


def _try_mutant(label, folder, recipe, always_unexpected, backend):
    """The mutant over the fixture's tensors, and where it needs other tensors, over those as well."""
    ours = judge.answer(folder, IDS, IDS[:DECODED], PREFIX, backend)
    model, loading = _load(folder)
    result = _judge(label, ours, model, loading)
    if model is None or not (_lost(loading) or loading["unexpected_keys"] - always_unexpected):
        return [result]
    stale = [result._replace(label=f"{label} (old tensors)")] if judge.defects([result]) else []
    with tempfile.TemporaryDirectory() as scratch:
        rebuilt = Path(scratch)
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
            reference.build(config, recipe.architecture, recipe.seed, recipe.scales).save_pretrained(rebuilt)
        except Exception as error:
            return stale or [Result(label, Outcome.REJECTED, judge.in_short(error))]
        shutil.copyfile(folder / "config.json", rebuilt / "config.json")
        ours = judge.answer(rebuilt, IDS, IDS[:DECODED], PREFIX, backend)
        return [*stale, _judge(label, ours, *_load(rebuilt))]


def _load(folder):
    """As `reference.load`, or None and the error."""
    try:
        # The model is laid out on the meta device, where drawing initial values is slow and has no effect.
        with (
            patch.object(torch.nn.Linear, "reset_parameters", lambda _: None),
            patch.object(torch.nn.Embedding, "reset_parameters", lambda _: None),
        ):
            return declared.load(folder)
    except Exception as error:
        return None, error.with_traceback(None)


def _lost(loading):
    """The tensors that transformers had to make up. Text never passes through a wrapper's towers."""
    lost = reference.missing(loading) + sorted(key for key, *_ in loading["mismatched_keys"])
    return [key for key in lost if not faults.LEFT_OUT.search(key)]


def _judge(label, ours, model, loading):
    if model is None:
        # The tensors on disk are tiny, so a model that is not cannot be theirs.
        admitted = Outcome.WRONG if isinstance(loading, reference.TooLarge) else Outcome.LENIENT
        return judge.without_reference(label, ours, judge.in_short(loading), admitted)
    if lost := _lost(loading):
        return judge.without_reference(label, ours, f"transformers lacks or cannot use {lost[0]}", Outcome.WRONG)
    try:
        decoded = reference.decoded(model, IDS[:DECODED], PREFIX)
    except Exception as error:
        if ours.logits is None:
            return judge.without_reference(label, ours, judge.in_short(error))
        decoded = None  # what is admitted although generate() fails must still match the single pass
    try:
        logits = reference.single_pass(model, IDS)
    except Exception as error:
        return judge.without_reference(label, ours, judge.in_short(error))
    if not np.isfinite(logits).all():
        return judge.without_reference(label, ours, "transformers' logits are not finite")
    return judge.compare(label, ours, logits, decoded, support.tolerance(model.state_dict()))


def prepare():
    """Set the process up for sweeping."""
    reference.quiet()
    gc.freeze()  # the collector would otherwise walk all of torch and transformers again and again


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="fixtures or model types (default: every fixture)")
    parser.add_argument("--make", action="store_true", help="first make the fixtures from their recipes")
    parser.add_argument("--types", action="store_true", help="run sweep 1, by default over every causal model type")
    parser.add_argument("--tensors", action="store_true", help="run sweep 3 too")
    parser.add_argument("--names", action="store_true", dest="spellings", help="run only the sweep of tensors' names")
    parser.add_argument("--several", type=int, metavar="N", help="run sweep 4 instead, with N edits for each fixture")
    parser.add_argument("--seed", type=int, default=0, help="for sweep 4")
    parser.add_argument("--only", default="", metavar="TEXT", help="try only the mutants whose label holds this")
    parser.add_argument("--lenient", action="store_true", help="also list what is admitted but fails in transformers")
    parser.add_argument("--backend", default="numpy", choices=support.BACKENDS)
    return parser.parse_args()


def main():
    """The command line. It exits 1 on a false admit or a crash."""
    options = _arguments()
    prepare()
    shown = [Outcome.CRASH, Outcome.WRONG, Outcome.REFUSED, *([Outcome.LENIENT] if options.lenient else [])]
    if options.types:
        results = {name: sweep_model_type(name, options.backend) for name in options.names or causal_model_types()}
        print("not built tiny:", *(name for name, result in results.items() if result is None))
        results = [result for result in results.values() if result]
        print(judge.table("model types", results, shown, width=120))
        return 1 if judge.defects(results) else 0
    names = options.names or support.fixture_names()
    failed = make.make_all(names) if options.make else []
    for name in [name for name in names if name not in failed]:
        if options.several:
            results = sweep_combinations(name, options.several, options.seed, options.backend)
        elif options.spellings:
            results = sweep_names(name, options.backend)
        else:
            results = sweep_config(name, options.backend, options.only)
        if options.tensors:
            results += _tensor_faults(name) + sweep_names(name, options.backend)
        print(judge.table(name, results, shown, width=500), flush=True)
        failed += judge.defects(results)
    return 1 if failed else 0


def _tensor_faults(name):
    with tempfile.TemporaryDirectory() as scratch:
        return [
            Result(spelling, Outcome.WRONG, fault)
            for spelling in support.SPELLINGS
            if support.fixture(name, spelling).exists()
            for fault in faults.unnamed(name, spelling, Path(scratch), every_pattern=True)
        ]


if __name__ == "__main__":
    sys.exit(main())
