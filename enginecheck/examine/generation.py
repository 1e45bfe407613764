"""What an encoder-decoder's side files say of generation and of sound. Without them its output is another."""

from collections.abc import Callable
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.families.config import Config, ConfigError
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import GENERATION, SideFiles, declared_stops, token_ids
from enginecheck.program.generation import Framing, Generation, GenerationSettings, Speech, T
from enginecheck.program.shapes import Dims
from enginecheck.program.task import FEATURES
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
_GGUF_BOS = "tokenizer.ggml.bos_token_id"
_T5_EOS = 1  # llama.cpp's, where a GGUF names none
_MOST_SAMPLES = 1 << 24  # in a window


def generation_config(checkpoint: Checkpoint) -> Config:
    """generation_config.json, or without that file config.json. A GGUF has only its first token and its stops."""
    files = SideFiles(checkpoint.folder)
    if checkpoint.container == "gguf":
        metadata = checkpoint.config or {}
        prefix = f"{metadata['general.architecture']}."
        starts = {"decoder_start_token_id": f"{prefix}decoder_start_token_id", "bos_token_id": _GGUF_BOS}
        ids = {name: metadata[key] for name, key in starts.items() if key in metadata}
        return Config(ids | {"eos_token_id": list(declared_stops(checkpoint, files)) or _T5_EOS}, {}, prefix)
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


def generation_settings(examined: Examined, findings: Findings | None = None) -> GenerationSettings:
    """With `findings`, warn of those with which `generate` or `transcribe` raises, and note what is not followed."""
    checkpoint, vocabulary = examined.checkpoint, examined.traced.vocabulary or 0
    found = Findings() if findings is None else findings

    def read(reader: Callable[[], T]) -> T | str:
        try:
            return reader()
        except ConfigError as error:
            found.warn("generation.unusable", str(error), error.key)
            return str(error)

    if isinstance(c := read(lambda: generation_config(checkpoint)), str):
        return GenerationSettings(c, c, c)
    if keys := [key for key, idle in _NOT_FOLLOWED.items() if c.values.get(key, idle) not in (idle, False, [])]:
        message = f"the engine decodes one sequence, greedily by default, and does not follow {listed(keys, 8)}"
        found.note("generation.not-followed", message, keys[0])
    rules = read(lambda: generation(c, vocabulary))
    if not (features := examined.traced.parts[0].graph.inputs.get(FEATURES)):
        return GenerationSettings(rules, "the model takes no sound", "the model takes no sound")
    return GenerationSettings(rules, read(lambda: speech(c, vocabulary)), read(lambda: framing(checkpoint, features)))
