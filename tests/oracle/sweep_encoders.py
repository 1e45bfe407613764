"""Hold the encoders, and decoders with their heads, against transformers.

python -m tests.oracle.sweep_encoders [--keys] [MODEL_TYPE...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers

import enginecheck
from enginecheck.families.registry import ENCODERS, FAMILIES
from fixtures import reference
from fixtures.encoders import models
from tests.oracle.judge import Answer, Outcome, compare, describe, in_short, table, without_reference
from tests.oracle.mutants import mutants
from tests.support import RECURRENT_TOLERANCE, TOLERANCE, edited

_STRAYS = (
    *({"is_decoder": True}, {"is_decoder": True, "is_causal": False}, {"position_embedding_type": "absolute"}),
    *({"num_labels": 3}, {"num_labels": 4}, {"id2label": None}, {"embedding_size": 16}, {"sliding_window": 0}),
)
_DEBERTA = (
    *({"pos_att_type": each} for each in ("c2p", ["p2c"], "C2P | p2p")),
    *({"position_buckets": -1, "max_relative_positions": each} for each in (-1, 20)),
    *({"position_buckets": each, "max_relative_positions": -1} for each in (7, 256)),
    *({"conv_kernel_size": each, "conv_act": "gelu"} for each in (1, 3, 5)),
)


def judge(label, folder, name, lengths=(models.LONG, 7, 40), left=False, backend="numpy"):
    """One checkpoint on a padded batch."""
    try:
        model, missing = models.load(folder, name)
        longest = max(getattr(model.config, "max_position_embeddings", 64) - 6, 8)
        inputs = models.batch(model.config, [min(length, longest) for length in lengths], left)
        want = models.first_output(model, inputs)
    except Exception as error:
        return without_reference(label, _ours(folder, {"input_ids": [[3, 4]]}, backend), in_short(error))
    ours = _ours(folder, inputs, backend)
    if missing:
        return without_reference(label, ours, f"transformers lacks {missing[0]}", Outcome.WRONG)
    recurrent = any(key.endswith("A_log") for key in model.state_dict())
    return compare(label, ours, want, None, RECURRENT_TOLERANCE if recurrent else TOLERANCE)


def _ours(folder, inputs, backend):
    try:
        with enginecheck.load(folder, backend) as engine, np.errstate(all="ignore"):
            return Answer(engine.forward(**inputs))
    except enginecheck.Refused as refused:
        return Answer(reason=str(refused.refusals[0]))
    except Exception as error:
        return Answer(reason=in_short(error), crashed=not isinstance(error, ValueError))


def class_names(model_type):
    """The family's classes that do not generate."""
    heads = (*models.HEADS, "ForPreTraining") if model_type in ENCODERS else set(models.HEADS) - {"ForMaskedLM"}
    return [name for head in sorted(heads) if hasattr(transformers, name := models.class_name(model_type, head))]


def sweep_heads(model_type, scratch, backend="native"):
    """Each class, padded on the right and on the left. A decoder's are also tried with `is_causal` off."""
    for name in class_names(model_type):
        folder = models.save(model_type, name, scratch / name)
        yield judge(name, folder, name, backend=backend)
        if name.endswith("Model") or (model_type in FAMILIES and "Sequence" in name):
            yield judge(f"{name} padded on the left", folder, name, (40, 7, 30), True, backend)
        if model_type in FAMILIES and name.endswith("Model"):
            config = json.loads((folder / "config.json").read_text())
            edits = [{"is_causal": False}]
            if "use_bidirectional_attention" in config:
                edits.append({"use_bidirectional_attention": "all" if "gemma4" in model_type else True})
            for edit in edits:
                (folder / "config.json").write_text(json.dumps(config | edit))
                yield judge(f"{name} {describe(edit)}", folder, name, backend=backend)


def sweep_keys(model_type, head, scratch):
    """Each key of the config changed, null and removed. A mutant that needs other tensors is also built anew."""
    name = models.class_name(model_type, head)
    folder = models.save(model_type, name, scratch / name)
    config = json.loads((folder / "config.json").read_text())
    own, added = mutants(config, models.load(folder, name)[0])
    for edit in (*own, *added, *_STRAYS, *(_DEBERTA if model_type == "deberta-v2" else ())):
        if any("architectures" in key or "label2id" in key for key in edit):
            continue
        text = json.dumps(edited(config, edit))
        (folder / "config.json").write_text(text)
        result = judge(f"{name} {describe(edit)}", folder, name, (30, 7))._replace(added=edit not in own)
        yield result
        if result.outcome is Outcome.REJECTED:
            try:
                reference.build(transformers.AutoConfig.from_pretrained(folder), name).save_pretrained(scratch / "anew")
            except Exception:
                continue
            (scratch / "anew" / "config.json").write_text(text)
            yield judge(f"{result.label}, built anew", scratch / "anew", name, (30, 7))._replace(added=result.added)


def main(arguments):
    reference.quiet()
    keys = "--keys" in arguments
    for model_type in [each for each in arguments if each != "--keys"] or (ENCODERS if keys else ENCODERS | FAMILIES):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                heads = ("ForMaskedLM", "ForSequenceClassification")
                sweeps = [sweep_keys(model_type, head, Path(scratch)) for head in heads]
                results = [
                    each for sweep in (sweeps if keys else [sweep_heads(model_type, Path(scratch))]) for each in sweep
                ]
            except Exception as error:
                print(f"{model_type}: transformers does not build it: {in_short(error)}")
                continue
            print(table(model_type, results), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
