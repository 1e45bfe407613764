"""Hold the encoder-decoders against transformers.

python -m tests.oracle.sweep_encoder_decoders [--keys] [MODEL_TYPE...]
"""

import json
import sys
import tempfile
from pathlib import Path

import transformers
from safetensors.torch import load_file, save_file

from fixtures import reference
from fixtures.encoder_decoders import models, samples
from tests.oracle.judge import Outcome, compare, describe, in_short, table, without_reference
from tests.oracle.mutants import mutants
from tests.oracle.sweep_encoders import _ours
from tests.support import TOLERANCE, edited

_SHORT = {"sources": (30, 7), "targets": (6, 28)}
_STRAYS = ({"is_decoder": True}, {"is_causal": True}, {"tie_word_embeddings": False}, {"num_hidden_layers": 1})
_TABLES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")


def judge(label, folder, name, backend="numpy", **batch):
    """One checkpoint on a padded batch."""
    try:
        model, missing = models.load(folder, name)
        if name.startswith("Whisper"):
            batch["window"] = model.config.num_mel_bins, 2 * model.config.max_source_positions
        want = models.first_output(model, samples.batch(name, **batch))
    except Exception as error:
        return without_reference(label, _ours(folder, samples.batch(name, **_SHORT), backend), in_short(error))
    ours = _ours(folder, samples.batch(name, **batch), backend)
    if missing:
        return without_reference(label, ours, f"transformers lacks {missing[0]}", Outcome.WRONG)
    return compare(label, ours, want, None, TOLERANCE)


def sweep_classes(model_type, scratch):
    """Each class, padded on the right and on the left."""
    for name in models.CLASSES[model_type]:
        folder = models.save(model_type, name, scratch / name)
        yield judge(name, folder, name, "native")
        yield judge(f"{name} padded on the left", folder, name, "native", left=True, **_SHORT)


def sweep_tables(model_type, scratch):
    """Each set of the tied tables stored, all with different values."""
    name = models.CLASSES[model_type][0]
    folder = models.save(model_type, name, scratch / "tables")
    tensors = load_file(folder / "model.safetensors")
    body, head = "" if "t5" in model_type else "model.", "proj_out" if model_type == "whisper" else "lm_head"
    names = [f"{each}.weight" for each in (*(body + table for table in _TABLES), head)][2 * (head == "proj_out") :]
    words, *_ = [tensors.pop(each) for each in names if each in tensors]
    for chosen in range(1, 1 << len(names)):
        stored = {each: words.roll(at, 0) for at, each in enumerate(names) if chosen >> at & 1}
        save_file(tensors | stored, folder / "model.safetensors", {"format": "pt"})
        yield judge(f"{name} with {', '.join(stored)}", folder, name, **_SHORT)


def sweep_keys(model_type, name, scratch):
    """Each key of the config changed, null and removed. A mutant that needs other tensors is also built anew."""
    folder = models.save(model_type, name, scratch / name)
    config = json.loads((folder / "config.json").read_text())
    own, added = mutants(config, models.load(folder, name)[0])
    for edit in (*own, *added, *_STRAYS):
        if any("architectures" in key or "label2id" in key for key in edit):
            continue
        text = json.dumps(edited(config, edit))
        (folder / "config.json").write_text(text)
        result = judge(f"{name} {describe(edit)}", folder, name, **_SHORT)._replace(added=edit not in own)
        yield result
        if result.outcome is Outcome.REJECTED:
            try:
                reference.build(transformers.AutoConfig.from_pretrained(folder), name).save_pretrained(scratch / "anew")
            except Exception:
                continue
            (scratch / "anew" / "config.json").write_text(text)
            yield judge(f"{result.label}, built anew", scratch / "anew", name, **_SHORT)._replace(added=result.added)


def main(arguments):
    reference.quiet()
    for model_type in [each for each in arguments if each != "--keys"] or models.CLASSES:
        with tempfile.TemporaryDirectory() as scratch:
            sweeps = [sweep(model_type, Path(scratch)) for sweep in (sweep_classes, sweep_tables)]
            if "--keys" in arguments:
                sweeps = [sweep_keys(model_type, name, Path(scratch)) for name in models.CLASSES[model_type][::2]]
            print(table(model_type, [each for sweep in sweeps for each in sweep]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
