"""Why an engine's logits differ: substitute values on the reference's side until it gives them too."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Literal

from enginecheck.runtimes.measured import effects
from enginecheck.runtimes.measured.drift import ENDLESS
from enginecheck.runtimes.measured.reading import Substitution, nearest
from enginecheck.runtimes.measured.settings import ABSENT, BLOCKS, CORE, TIE, Setting, Values, value_at, with_value
from enginecheck.runtimes.measuring.runs import TinyRun
from enginecheck.runtimes.measuring.tiny import TOKENS
from enginecheck.runtimes.probing.agreement import is_coarse
from enginecheck.runtimes.probing.edits import alternatives
from enginecheck.writer.drafts import REMOVE

_MOST_CAUSES = 4
_PROGRESS = 0.9  # a substitution is kept if it leaves less than this share of the difference
# Where ignoring one of these gives the right logits, the engine may well have the other key's value there.
FOLLOWS = {"query_pre_attn_scalar": "head_dim", "short_factor": "long_factor"}


def explain(
    run: TinyRun, config: Values, suspects: Sequence[Setting], usual: Values, most: int | None = None
) -> list[Substitution] | None:
    """The substitutions after which `config` gives the engine's logits.

    `usual` is a config that the engine gets right. `most` limits the guesses for each setting.
    """
    examined, made = run.tiny.examined, list[Substitution]()
    distance = run.distance(effects.graph_with(examined, config))
    while len(made) < _MOST_CAUSES:
        tried: dict[Hashable, tuple[float, Substitution]] = {}
        left = [
            each for each in suspects if not any(each.path[: len(old.setting.path)] == old.setting.path for old in made)
        ]
        for guess in (guess for each in left for guess in islice(_guesses(run, config, each, usual), most)):
            graph = effects.graph_with(examined, with_value(config, guess.setting.path, guess.value))
            if graph and (program := effects.program_of(graph)) not in tried:
                tried[program] = run.distance(graph), guess
                if tried[program][0] <= 1 and not is_coarse(run.tolerance):
                    break
        ranked = sorted(tried.values(), key=lambda each: each[0])
        if not ranked or ranked[0][0] >= _PROGRESS * distance:
            return None
        distance, best = ranked[0]
        made.append(best)
        config = with_value(config, best.setting.path, best.value)
        if distance <= 1:  # in 16 bits, a second value of the same key may fit as well
            rivals = [each for error, each in ranked[1:] if error <= 1.5 * distance and each.setting == best.setting]
            return None if rivals else made
    return None


def _guesses(run: TinyRun, config: Values, setting: Setting, usual: Values) -> Iterator[Substitution]:
    """Of guesses that give one program, the first counts, so the one that holds for other configs comes first."""
    path, value = setting.path, value_at(config, setting.path)
    if CORE.search(setting.key) or path[-1] in (TIE, "architectures", "vocab_size", "quantization_config"):
        return
    if run.tiny.task and setting.structural and path[0] not in BLOCKS:
        return
    how: Literal["defaults", "fixed"] = "defaults" if value is ABSENT else "fixed"
    if (other := FOLLOWS.get(path[-1])) and value is not ABSENT:
        yield Substitution(setting, "follows", nearest(config, path, other), other)
    if re.search(effects.WINDOW, path[-1]) and type(value) is int and value < TOKENS:
        yield Substitution(setting, how, ENDLESS)
    if value is not ABSENT:
        yield Substitution(setting, "ignores", ABSENT)
    if isinstance(value, dict):
        return
    default = effects.value_in_effect(run.tiny.examined.checkpoint, with_value(config, path, ABSENT), path)
    for edit in alternatives(path, config, usual, default):
        if edit.like and edit.like.rpartition(".")[2] != path[-1] and value is not ABSENT:
            yield Substitution(setting, "follows", edit.value, edit.like.rpartition(".")[2])
        elif not edit.like and edit.value is not REMOVE and not isinstance(edit.value, list | dict):
            yield Substitution(setting, how, edit.value)
