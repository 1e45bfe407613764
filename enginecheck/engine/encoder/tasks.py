"""Each task of a text encoder, from text to its result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from enginecheck.engine.calls import Floats
from enginecheck.engine.decoder.session import ContextFull
from enginecheck.engine.encoder.text import TextEncoder
from enginecheck.engine.inputs import Row
from enginecheck.refusals.words import listed
from enginecheck.text.errors import TextError
from enginecheck.text.pairs import PairTokens, chat_tokens, tokenize

LONGEST_ANSWER = 30  # tokens


class Tag(NamedTuple):
    """A token's likeliest class. `text` is `start:end` of the input."""

    text: str
    start: int
    end: int
    label: str
    probability: float


class Candidate(NamedTuple):
    """A token that may stand where a mask is."""

    text: str
    id: int
    probability: float


class Answer(NamedTuple):
    """The likeliest span, `start:end`, of the passage. The probability is its start's times its end's."""

    text: str
    start: int
    end: int
    probability: float


def softmax(logits: Floats) -> Floats:
    """Along the last axis."""
    weights: Floats = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def embed(model: TextEncoder, texts: str | Iterable[str], prompt: str | None, prompt_name: str | None) -> Floats:
    """[texts, size], as sentence-transformers gives them."""
    pipeline, codec, limit = model.pipeline, model.tokenizer, _length_limit(model)
    prompt, chat = _prompt(model, prompt, prompt_name), _embeds_chats(model)
    rows = list(_embedded_rows(model, texts, prompt, limit))
    skipped = 0
    if prompt and not chat and pipeline and not pipeline.of("Pooling").get("include_prompt", True):
        ids = tokenize(codec, prompt, None, limit, True).ids
        skipped = len(ids) - (bool(ids) and ids[-1] in codec.lexicon.control)
    return model.pooled(rows, skipped)[:, : pipeline.settings.get("truncate_dim") if pipeline else None]


def embedding_lengths(model: TextEncoder, texts: str | Iterable[str]) -> list[int]:
    """The tokens in each text's input. Raises ContextFull if that would be cut."""
    limit, lengths = min(_length_limit(model), model.context), list[int]()
    for row in _embedded_rows(model, texts, _prompt(model, None, None), limit + 1):
        if len(row.ids) > limit:
            raise ContextFull(f"text {len(lengths)} has more than the {limit:,} tokens that the model takes")
        lengths.append(len(row.ids))
    return lengths


def _embeds_chats(model: TextEncoder) -> bool:
    if model.pipeline:
        return "message" in (model.pipeline.of("Transformer").get("modality_config") or ())
    return bool(not model.is_gguf and model.tokenizer.chat_template)


def _embedded_rows(model: TextEncoder, texts: str | Iterable[str], prompt: str, limit: int) -> Iterator[Row]:
    codec, chat = model.tokenizer, _embeds_chats(model)
    for number, text in enumerate(_items(texts)):
        if not isinstance(text, str):
            raise TextError(f"text {number} must be a str, not {type(text).__name__}")
        if chat:
            yield _row(chat_tokens(codec, prompt, text, limit), number)
        else:
            yield _row(tokenize(codec, prompt + text, None, limit, not model.is_gguf), number)


def classify(model: TextEncoder, items: Any) -> Floats:
    """[items, labels], for texts or pairs of texts. Only a cross-encoder of sentence-transformers cuts them short."""
    cut = bool(
        model.pipeline or model.config.keys() & {"sentence_transformers", "sbert_ce_default_activation_function"}
    )
    limit, prompt = _length_limit(model) if cut else model.context, _prompt(model, None, None)
    rows = []
    for number, item in enumerate(_items(items)):
        pair = list(item) if isinstance(item, list | tuple | np.ndarray) else [item, None]
        if len(pair) != 2 or not isinstance(pair[0], str) or not isinstance(pair[1], str | None):
            raise TextError(f"item {number} must be a text or a pair of texts, not {item!r:.60}")
        rows.append(_row(tokenize(model.tokenizer, prompt + pair[0], pair[1], limit, cut), number))
    return model.pooled(rows)


def tag(model: TextEncoder, text: str) -> list[Tag]:
    """The likeliest class of each token of a text."""
    tokens = tokenize(model.tokenizer, text, None, model.context, spans=True)
    (logits,) = model.by_token([_row(tokens)])
    chances = softmax(logits) if model.width > 1 else softmax(np.pad(logits, ((0, 0), (0, 1))))[:, :1]
    return [
        Tag(text[start:end], start, end, model.labels[row.argmax()], float(row.max()))
        for row, (start, end) in zip(chances[tokens.last], tokens.spans, strict=True)
    ]


def fill(model: TextEncoder, text: str, top_k: int) -> list[list[Candidate]]:
    """For each mask in a text, the likeliest tokens."""
    if type(top_k) is not int or top_k < 1:
        raise ValueError(f"top_k must be a whole number from 1, not {top_k!r}")
    codec = model.tokenizer
    mask = codec.lexicon.names.get("mask_token")
    row = _row(tokenize(codec, text, None, model.context))
    masked = np.isin(row.ids, [token for token, added in codec.lexicon.added.items() if added == mask])
    if not masked.any():
        raise TextError(f"the text has no {mask} to fill" if mask else "the tokenizer names no mask token")
    (logits,) = model.by_token([row], lambda _, states: states[masked])
    return [
        [
            Candidate(codec.decode([at]).strip(), int(at), float(each[at]))
            for at in np.argsort(-each, kind="stable")[:top_k]
        ]
        for each in softmax(logits)
    ]


def answer(model: TextEncoder, question: str, passage: str) -> Answer:
    """The span of the passage, of up to LONGEST_ANSWER tokens, that best answers the question."""
    if not isinstance(passage, str):
        raise TextError(f"the passage must be a str, not {type(passage).__name__}")
    tokens = tokenize(model.tokenizer, question, passage, model.context, spans=True)
    if not tokens.spans:
        raise TextError("the passage is empty")
    (logits,) = model.by_token([_row(tokens)])
    # The first token stands for "no answer", and keeps its share of the probability.
    starts, ends = softmax(np.concatenate([logits[:1], logits[tokens.last]]).T)[:, 1:]
    spans = starts[:, None] * np.lib.stride_tricks.sliding_window_view(
        np.pad(ends, (0, LONGEST_ANSWER - 1)), LONGEST_ANSWER
    )
    first, more = map(int, np.unravel_index(spans.argmax(), spans.shape))
    start, end = tokens.spans[first][0], tokens.spans[first + more][1]
    return Answer(passage[start:end], start, end, float(spans[first, more]))


def _items(given: Any) -> Sequence[Any]:
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | dict) or not isinstance(given, Iterable):
        raise TextError(f"this model takes a list of texts, not {type(given).__name__}")
    return list(given)


def _row(tokens: PairTokens, number: int = 0) -> Row:
    if not tokens.ids:
        raise TextError(f"text {number} is empty, and the tokenizer adds no token to it")
    return Row(np.array(tokens.ids), np.array(tokens.types))


def _length_limit(model: TextEncoder) -> int:
    """The tokens to which sentence-transformers cuts a text. A shorter context is an error once a text passes it."""
    stated = model.pipeline.of("Transformer").get("max_seq_length") if model.pipeline else None
    return int(stated or min(model.tokenizer.lexicon.max_length or model.limit, model.limit))


def _prompt(model: TextEncoder, prompt: str | None, name: str | None) -> str:
    settings = model.pipeline.settings if model.pipeline else {}
    prompts = {"query": "", "document": "", **(settings.get("prompts") or {})}
    if prompt is not None:
        if name is not None or not isinstance(prompt, str):
            raise ValueError("give either a prompt, which is a str, or the name of one")
        return prompt
    if name is not None and name not in prompts:
        raise ValueError(f"the model has no prompt named {name!r:.60}; it has {listed(prompts, 20)}")
    return str(prompts.get(name or settings.get("default_prompt_name") or "") or "")
