"""What an encoder-decoder's side files say of generation and of sound. Without them its output is another."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from enginecheck.families.config import Config, ConfigError
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import GENERATION, SideFiles, token_ids
from enginecheck.program.shapes import Dims
from enginecheck.refusals import Findings
from enginecheck.refusals.words import listed

PREPROCESSOR = "preprocessor_config.json"
# Keys that the engine does not follow, each with the value at which it does nothing.
_NOT_FOLLOWED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("do_sample", "condition_on_prev_tokens", "penalty_alpha", "sequence_bias", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "stop_strings", "max_time")),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")),
}
_MOST_SAMPLES = 1 << 24  # in a window


class Generation(NamedTuple):
    """The settings of transformers' `generate` that the engine follows. A count of 0 turns its rule off."""

    start: int
    stops: tuple[int, ...]
    forced_first: tuple[int, ...]
    forced_last: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    bad_words: tuple[tuple[int, ...], ...]
    min_length: int
    min_new_tokens: int
    no_repeat: int  # the length of the runs of tokens that may not come twice
    no_copy: int  # and of those that may not be taken from the input
    repetition_penalty: float


class Speech(NamedTuple):
    """Whisper's further settings. `forced` follows the start token, with None for a language that is to be detected."""

    forced: tuple[int | None, ...]
    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    language: str | None
    task: str | None
    no_timestamps: int | None  # the timestamps' ids follow it
    timestamps: bool  # a short sound is decoded with them too
    latest_start: int | None  # the highest first timestamp
    max_length: int | None
    max_new_tokens: int | None


class Framing(NamedTuple):
    """How samples become frames."""

    rate: int
    hop: int
    fft: int
    padding: float


def generation_config(checkpoint: Checkpoint) -> Config:
    """generation_config.json, or without that file config.json."""
    files = SideFiles(checkpoint.folder)
    values, name = files.table(GENERATION), GENERATION
    if files.damaged:
        raise ConfigError(GENERATION, files.damaged[GENERATION])
    if files.text(GENERATION) is None:
        values, name = dict(checkpoint.config or {}), "config.json"
    elif values.get("forced_decoder_ids") is None:
        values = values | {"forced_decoder_ids": (checkpoint.config or {}).get("forced_decoder_ids")}
    return Config({key: value for key, value in values.items() if value is not None}, {}, f"{name}: ")


def _ids(c: Config, key: str, vocabulary: int | None, value: Any = None) -> tuple[int, ...]:
    value = c.values.get(key, []) if value is None else value
    ids = token_ids(value)
    if ids != (value if isinstance(value, list) else [value]) or (vocabulary and max(ids, default=0) >= vocabulary):
        raise c.invalid(key, "token ids" + (f" below {vocabulary:,}" if vocabulary else ""))
    return tuple(ids)


def _count(c: Config, key: str) -> int | None:
    return c.count(key) if c.given(key) else None


def generation(c: Config, vocabulary: int) -> Generation:
    """Raises ConfigError. An id beyond the vocabulary needs no suppressing, and never stops."""

    def known(key: str) -> tuple[int, ...]:
        return tuple(token for token in _ids(c, key, None) if token < vocabulary)

    start = "bos_token_id" if c.given("bos_token_id") and not c.given("decoder_start_token_id") else ""
    if c.count(start := start or "decoder_start_token_id") >= vocabulary:
        raise c.invalid(start, f"below the vocabulary's {vocabulary:,}")
    stops, words = known("eos_token_id"), c.items("bad_words_ids") if c.given("bad_words_ids") else ()
    bad = [_ids(c, "bad_words_ids", vocabulary, word) for word in words]
    counts = ("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
    min_length, min_new_tokens, no_repeat, no_copy = (_count(c, key) or 0 for key in counts)
    return Generation(
        c.count(start),
        stops,
        _ids(c, "forced_bos_token_id", vocabulary),
        _ids(c, "forced_eos_token_id", vocabulary),
        known("suppress_tokens"),
        known("begin_suppress_tokens"),
        tuple(word for word in bad if word and not (len(word) == 1 and word[0] in stops)),
        0 if c.given("min_new_tokens") else min_length,
        min_new_tokens,
        no_repeat,
        no_copy,
        c.positive("repetition_penalty") if c.given("repetition_penalty") else 1.0,
    )


def speech(c: Config, vocabulary: int) -> Speech:
    """Raises ConfigError."""

    def table(key: str) -> dict[str, int]:
        names = c.block(key) if c.given(key) else {}
        return dict(zip(names, _ids(c, key, vocabulary, list(names.values())), strict=True))

    key = "forced_decoder_ids"
    pairs = c.items(key) if c.given(key) else ()
    if not all(isinstance(pair, list) and len(pair) == 2 and pair[0] == at for at, pair in enumerate(pairs, 1)):
        raise c.invalid(key, "pairs of a place and an id, for each place from 1")
    _ids(c, key, vocabulary, [token for _, token in pairs if token is not None])
    language, task = (c.text(key) if c.given(key) else None for key in ("language", "task"))
    return Speech(
        tuple(token for _, token in pairs),
        table("lang_to_id"),
        table("task_to_id"),
        language,
        task,
        next(iter(_ids(c, "no_timestamps_token_id", vocabulary)), None),
        c.given("return_timestamps") and c.flag("return_timestamps"),
        _count(c, "max_initial_timestamp_index"),
        _count(c, "max_length"),
        _count(c, "max_new_tokens"),
    )


def framing(checkpoint: Checkpoint, features: Dims) -> Framing:
    """The feature extractor's settings, which must give the encoder's [frames, bins]. Raises ConfigError."""
    files, name, (frames, bins) = SideFiles(checkpoint.folder), "processor_config.json", features
    if not isinstance(values := files.table(name).get("feature_extractor"), dict):
        values = files.table(name := PREPROCESSOR)
    if files.damaged:
        raise ConfigError(*next(iter(files.damaged.items())))
    defaults = {"sampling_rate": 16000, "hop_length": 160, "n_fft": 400, "chunk_length": 30, "padding_value": 0.0}
    c = Config(values, defaults | {"feature_size": 80 if values else bins}, f"{name}: ")
    rate, hop, fft = (c.size(key) for key in ("sampling_rate", "hop_length", "n_fft"))
    if c.size("feature_size") != bins:
        raise c.invalid("feature_size", f"the encoder's {bins} mel bins")
    if (samples := c.size("chunk_length") * rate) // hop != frames or samples > _MOST_SAMPLES:
        raise c.invalid("chunk_length", f"the seconds in the encoder's {frames} frames")
    if not 2 <= fft <= min(samples, 1 << 14):
        raise c.invalid("n_fft", "from 2 to the samples in a window, and at most 16,384")
    return Framing(rate, hop, fft, c.number("padding_value"))


def check_generation(checkpoint: Checkpoint, vocabulary: int, features: Dims | None, findings: Findings) -> None:
    """Warn of settings with which `generate` or `transcribe` raises, and note those that they do not follow."""
    try:
        c = generation_config(checkpoint)
        if keys := [key for key, idle in _NOT_FOLLOWED.items() if c.values.get(key, idle) not in (idle, False, [])]:
            message = f"the engine decodes one sequence, greedily by default, and does not follow {listed(keys, 8)}"
            findings.note("generation.not-followed", message, keys[0])
        generation(c, vocabulary)
        if features:
            speech(c, vocabulary), framing(checkpoint, features)
    except ConfigError as error:
        findings.warn("generation.unusable", str(error), error.key)
