"""Remedies that were tried: keys to add that leave the model as it is, and with which the engine computes it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from enginecheck.runtimes.probing.edits import Edit, KeyPath, Values, value_at
from enginecheck.runtimes.probing.experiments import Guess
from enginecheck.runtimes.probing.subjects import Subject
from enginecheck.runtimes.probing.trials import Trial
from enginecheck.writer.drafts import REMOVE

_OUTSIDE = ("rope_theta", "partial_rotary_factor")  # the keys of a rope block that transformers 4 has beside it
_SYNONYMS = {"hidden_act": "hidden_activation", "hidden_activation": "hidden_act"}


def working_respelling(trial: Trial, cause: Guess = ()) -> str | None:
    """A sentence with the keys to add, if the engine agrees on a twin that has them."""
    subject = trial.subject
    if not subject.path.is_dir():
        return None
    start = ("text_config",) if isinstance(subject.config.get("text_config"), Mapping) else ()
    twin, real = (dict(_additions(subject, start, each, cause)) for each in (subject.config, subject.real))
    edits = [Edit((*start, key), twin[key], real[key]) for key in twin if key in real]
    if subject.matters_from(edits) is not None:  # a rope_scaling block keeps the model only together with its theta
        edits = [each for each in edits if subject.matters_from([each]) is None]
    if not edits or not Trial(trial.engine, subject, subject.variant(edits)).agrees():
        return None
    return added({each.path: each.real for each in edits}) + " With that, the twin agrees."


def added(values: Mapping[KeyPath, Any]) -> str:
    """The sentence that asks for keys, which must lie in one block."""
    text = json.dumps({path[-1]: value for path, value in values.items()})[1:-1].replace("`", r"\u0060")
    block = ".".join(next(iter(values))[:-1])
    return f"Set `{text}` in {f'the {block} of ' if block else ''}config.json."


def _additions(subject: Subject, start: KeyPath, config: Values, cause: Guess) -> Iterator[tuple[str, Any]]:
    section, names = value_at(config, start), {each.path[-1] for each in cause}
    about_rope = not cause or any("rope" in each.key for each in cause)
    wanted = dict(_older_rope(section)) if about_rope else {}
    for name in names:
        if name in _SYNONYMS and name in section:
            wanted[_SYNONYMS[name]] = section[name]
        if name not in section and not about_rope:
            wanted[name] = subject.defaults().get((*start, name), REMOVE)
    if about_rope and "rope_theta" not in {**section, **wanted} and not section.get("rope_parameters"):
        wanted["rope_theta"] = subject.defaults().get((*start, "rope_theta"), REMOVE)
    if "sliding_window" in names and not section.get("layer_types") and "num_hidden_layers" in section:
        wanted["layer_types"] = ["sliding_attention"] * section["num_hidden_layers"]
    yield from ((key, value) for key, value in wanted.items() if value not in (REMOVE, section.get(key, REMOVE)))


def _older_rope(section: Values) -> Iterator[tuple[str, Any]]:
    """transformers 4's spelling, with both names for the kind of scaling."""
    block = section.get("rope_parameters") or {}
    if isinstance(local := block.get("sliding_attention"), Mapping) and "rope_theta" in local:
        yield "rope_local_base_freq", local["rope_theta"]
    block = section.get("rope_scaling") or block.get("full_attention") or block
    yield from ((key, block[key]) for key in _OUTSIDE if key in block)
    if (kind := block.get("rope_type", block.get("type", "default"))) != "default":
        yield (
            "rope_scaling",
            {key: block[key] for key in block if key not in _OUTSIDE} | {"rope_type": kind, "type": kind},
        )
