"""What `run` prints for a model that does not generate."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from enginecheck.cli.common import UsageError
from enginecheck.cli.output import show, width, write
from enginecheck.engine.calls import Floats
from enginecheck.engine.encoder.tasks import Tag, softmax
from enginecheck.refusals.formats.page import Page

if TYPE_CHECKING:
    from enginecheck.engine.engine import Engine

_OUTSIDE = "O"  # the tag of a token that is in no entity


def show_result(engine: "Engine", task: str, given: str, second: str | None, prompt_name: str | None, top: int) -> None:
    """Run the model on a text, a pair of texts or an image file, and print what it gives."""
    pictures = engine.vocabulary is None
    if second is not None and (pictures or task not in ("classify", "answer")):
        raise UsageError(f"--pair is for models that classify or answer texts, and this one's task is {task}")
    if prompt_name is not None and (pictures or task != "embed"):
        raise UsageError("--prompt-name is for models that embed texts")
    rows: Sequence[Sequence[str]]
    if task == "embed":
        vectors = (
            engine.encode(engine.preprocess(given))[0] if pictures else engine.embed(given, prompt_name=prompt_name)
        )
        write("".join(json.dumps([float(str(value)) for value in vector]) + "\n" for vector in vectors))
        return
    if task == "classify":
        items = engine.preprocess(given) if pictures else [given if second is None else (given, second)]
        rows = _classes(engine, engine.classify(items)[0], top)
    elif task == "tag":
        found = _entities(given, engine.tag(given))
        rows = [(f"{each.probability:.1%}", each.label, f"{each.start}:{each.end}", each.text) for each in found]
    elif task == "fill":
        masks = engine.fill(given, top)
        rows = [
            (*[f"mask {number}"] * (len(masks) > 1), f"{each.probability:.1%}", each.text)
            for number, candidates in enumerate(masks, 1)
            for each in candidates
        ]
    elif second is None:
        raise UsageError("this model finds the answer in a passage: give the question, and the passage with --pair")
    else:
        span = engine.answer(given, second)
        rows = [(f"{span.probability:.1%}", f"{span.start}:{span.end}", span.text)]
    page = Page(width())
    if rows:
        page.table(rows)
    show(page)


def _classes(engine: "Engine", logits: Floats, top: int) -> list[tuple[str, ...]]:
    """A lone logit, such as a reranker's or a reward, is a score, and so is a regression's."""
    if len(logits) == 1:
        return [(f"{logits[0]:.6g}",)]
    if engine.problem_type == "regression":
        return [(f"{logit:.6g}", label) for logit, label in zip(logits, engine.labels, strict=True)]
    independent = engine.problem_type == "multi_label_classification"
    probabilities = np.exp(-np.logaddexp(0, -logits)) if independent else softmax(logits)
    return [(f"{probabilities[at]:.1%}", engine.labels[at]) for at in np.argsort(-probabilities, kind="stable")[:top]]


def _entities(text: str, tags: Sequence[Tag]) -> list[Tag]:
    """The pieces of a word, and an entity's B- and I- tokens, as one, with the probability of the least certain."""
    found: list[Tag] = []
    for tag in tags:
        kind, last = tag.label[2:] if tag.label[:2] in ("B-", "I-") else tag.label, found[-1] if found else None
        in_word = last and last.end == tag.start and text[tag.start - 1 : tag.start + 1].isalnum()
        if last and (in_word or tag.label == f"I-{last.label}"):
            least = last.probability if in_word else min(last.probability, tag.probability)
            found[-1] = Tag(text[last.start : tag.end], last.start, tag.end, last.label, least)
        else:
            found.append(tag._replace(label=kind))
    return [each for each in found if each.label != _OUTSIDE]
