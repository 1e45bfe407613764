"""Each key of a tower's config changed and removed, and its tensors renamed: `python -m tests.oracle.sweep_towers`.

A checkpoint that is admitted with its tower must compute what transformers does. One that transformers loads whole and
runs on pictures should be admitted. Only the exceptions are printed.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import enginecheck
from fixtures import reference
from fixtures.towers import make
from fixtures.towers.cases import CASES, picture
from tests.engine.vision.support import TOWERS, copied, in_tower, with_tensors
from tests.support import relative_error

_REMOVED = object()
_UNREAD = ("architectures", "dtype", "text_config", "transformers_version", "initializer_range", "vision_config")
_UNREAD += ("video_token_id", "audio_token_id")  # their placeholders are ordinary tokens here
_STRAY = {
    "is_causal": True,
    "head_dim": 4,
    "rope_theta": 7.0,
    "rope_scaling": {"rope_type": "default", "rope_theta": 9.0},
}
_STRAY |= {"num_key_value_heads": 1, "sliding_window": 2, "attention_bias": True, "partial_rotary_factor": 0.5}
_WORDS = {"hidden_act": "relu", "hidden_activation": "silu", "projector_hidden_act": "silu", "rope_type": "default"}


def _others(key, value):
    yield from (_REMOVED, None)
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from {value + 1, value - 1, value * 2, value // 2} - {value}
    elif isinstance(value, float):
        yield value * 3 + 0.05
    elif isinstance(value, list):
        yield from (value[::-1], value[:1], [])
    elif isinstance(value, dict):
        yield from (
            value | {inner: other} for inner in value for other in _others(inner, value[inner]) if other is not _REMOVED
        )
    elif value in ("default", "full"):
        yield "full" if value == "default" else "default"
    elif key in _WORDS:
        yield _WORDS[key]


def _mutants(config):
    """A label, and the changed config or a renaming of the tensors."""
    for block in ("", "vision_config"):
        own = config[block] if block else config
        changes = [
            (key, other)
            for key in own
            if key not in _UNREAD and key != "model_type"
            for other in _others(key, own[key])
        ]
        for key, other in changes + list(_STRAY.items() if block else ()):
            new = {name: value for name, value in (own | {key: other}).items() if value is not _REMOVED}
            yield f"{block}.{key} = {'absent' if other is _REMOVED else other}", config | {block: new} if block else new
    for prefix in ("", "model.", "model.model.", "model.model.model."):
        yield f"the tower under {prefix!r}", lambda name, prefix=prefix: prefix + name.removeprefix("model.")
    yield "vision_model inside", lambda name: name.replace("vision_tower.", "vision_tower.vision_model.")


def _outcome(folder, inputs):
    want = got = None
    try:
        with reference._size_guard(), torch.inference_mode():
            model, loading = make.load(folder)
            if not (loading["missing_keys"] or loading["unexpected_keys"]):
                want = model(**inputs).logits.numpy()
    except Exception:
        want = None
    try:
        with enginecheck.load(folder, threads=1) as engine:
            if engine.report.unchecked_parts:
                return "rejected" if want is None else f"not checked: {engine.report.unchecked[-1]}"
            got = engine.forward(**inputs)
    except (enginecheck.Refused, ValueError) as error:
        return "rejected" if want is None else f"refused: {str(error).splitlines()[-1]}"
    return "lenient" if want is None else "match" if relative_error(got, want) < 3e-4 else "WRONG"


def sweep(name):
    """The count of each outcome."""
    parts = [
        {"type": "text", "text": "a cat"},
        {"type": "image", "image": picture(21, 30)},
        {"type": "text", "text": "a hat"},
    ]
    inputs = make.inputs_for(make.processor_for(CASES[name]), [[{"role": "user", "content": parts}]])
    counts = Counter()
    for label, change in _mutants(json.loads((TOWERS / name / "config.json").read_text())):
        with tempfile.TemporaryDirectory() as scratch:
            folder = copied(name, Path(scratch))
            if callable(change):
                with_tensors(
                    folder, lambda all, new=change: {new(key) if in_tower(key) else key: all[key] for key in all}
                )
            else:
                (folder / "config.json").write_text(json.dumps(change))
            outcome = _outcome(folder, inputs)
        counts[outcome.partition(":")[0]] += 1
        if outcome not in ("match", "rejected"):
            print(f"  {label}: {outcome}", flush=True)
    return counts


if __name__ == "__main__":
    reference.quiet()
    total = Counter()
    for each in sys.argv[1:] or CASES:
        print(each, flush=True)
        total += sweep(each)
    print(dict(total))
    sys.exit(1 if total["WRONG"] else 0)
