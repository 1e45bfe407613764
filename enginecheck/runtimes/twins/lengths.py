"""Shrinks windows, chunks and rope thresholds, so that a short input passes each one that the real context passes."""

from collections.abc import Collection
from typing import NamedTuple

from enginecheck.runtimes.twins.keys import Keys

TOKENS = 160  # more than one step of our engine, which is 128
_BEYOND = 32  # tokens past the last threshold
_PICKS = 32  # of an indexer: so few that it also leaves out some runs of four tokens
_SPARE = 2  # servers cut a prompt that leaves no room for an answer
_LONGEST_THRESHOLD = 512  # passing a longer one, which only `keep` leaves, would make a probe slow
_LONGEST_LIMIT = 131072  # engines tabulate rope for every position; Ollama tells Gemma 3's sizes apart at this one

LIMIT = r"max_position_embeddings|n_positions|n_ctx|max_seq_len|seq_length|context_length|model_max_length"
_ORIGINAL = r"original_max_position_embeddings|original_context_length"
_WINDOWS = r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|floor_scale"


class Lengths(NamedTuple):
    """`context` is the twin's counterpart of the real one, and `tokens` is the length of an input that tests it."""

    context: int
    tokens: int


def cut_lengths(keys: Keys, context: int, limit: int, used: Collection[int] | None) -> Lengths:
    """Record the changes of every length in `keys`. `context` is the one asked for, and `limit` the model's own.

    A length that `context` does not pass keeps its value. So does a default that is not among the `used` lengths.
    """
    if context <= TOKENS:
        return _lengths(context, limit, limit, 0)
    windows = [
        path
        for path in keys.paths(_WINDOWS)
        if type(real := keys.real[path]) is int
        and 0 < real < context
        and (keys.stated(path) or used is None or real in used)
    ]
    long = sorted({keys.real[path] for path in windows if keys.real[path] > TOKENS - _BEYOND})
    for path in windows:
        if keys.real[path] in long:  # multiples of 16, the page size of engines' caches
            keys.set(path, min(48 + 32 * long.index(keys.real[path]), TOKENS - _BEYOND), "length")
    passed = [keys.changes[path].twin if path in keys.changes else keys.real[path] for path in windows]
    keys.resize("index_topk", lambda top: min(top, _PICKS) if used is not None and top in used else top, "length")
    run = keys.first("indexer_compress_ratio") or 1
    if used is not None and keys.first("indexer_budget") // run in used:
        keys.resize("indexer_budget", lambda budget: min(budget, max(_PICKS // run, 1) * run), "length")
    threshold, own_limit = _cut_rope(keys, context, limit)
    longest = max((each for each in (*passed, threshold) if each <= _LONGEST_THRESHOLD), default=0)
    return _lengths(context, limit, own_limit, longest)


def _lengths(context: int, limit: int, own_limit: int, longest: int) -> Lengths:
    tokens = min(context, max(TOKENS, longest + _BEYOND))
    if context > limit:
        return Lengths(context, tokens)
    return Lengths(min(context, own_limit), max(min(tokens, own_limit - _SPARE), 1))


def _cut_rope(keys: Keys, context: int, limit: int) -> tuple[int, int]:
    """The twin's rope threshold, or 0, and its limit. Their ratio stays, since it is a factor in YaRN and LongRoPE."""
    kinds = {str(keys.real[path]) for path in keys.paths("rope_type|type")}
    real = keys.first(LIMIT) if "dynamic" in kinds else min(keys.numbers(_ORIGINAL), default=0)
    if not real and not kinds & {"yarn", "longrope"} and not keys.kept(LIMIT):
        keys.resize(LIMIT, lambda value: min(value, _LONGEST_LIMIT), "length")
        return 0, min(limit, _LONGEST_LIMIT)
    if not 0 < real < context:
        return 0, limit
    # Under 2 pi x beta_fast = 201 positions, YaRN's ramp starts at the first pair whatever beta_fast is.
    short = 256 if "yarn" in kinds else 64 if 64 * limit >= TOKENS * real else 128
    if real <= short or keys.kept(f"{LIMIT}|{_ORIGINAL}"):
        return real, limit
    keys.resize(f"{LIMIT}|{_ORIGINAL}", lambda value: max(value * short // real, 1), "length")
    return short, limit * short // real
