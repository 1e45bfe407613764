"""Runs the written output beside the source in the interpreter, which holds only the tensors that it is using."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from enginecheck.compare.metrics import divergence, relative_error
from enginecheck.compare.sample import TEXT
from enginecheck.loader import Progress
from enginecheck.program.interpreter import interpret
from enginecheck.repair.result import Measurement
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.writer.drafts import Draft
from enginecheck.writer.records import FixError
from enginecheck.writer.tensors import Floats

WINDOW = 512
_MOST_TOKENS = 2048
_EXACT_TOKENS = 32


class Sample(NamedTuple):
    """Sequences of ids, and in words where they come from."""

    sequences: Sequence[Sequence[int]]
    name: str


def codec_of(draft: Draft) -> Codec | None:
    """The source's tokenizer, if it has a usable one."""
    try:
        return Codec(draft.source.checkpoint)
    except TextError:
        return None


def window(draft: Draft) -> int:
    """The most tokens that are run at once."""
    return min(WINDOW, (draft.examined.plan and draft.examined.plan.context) or WINDOW)


def random_ids(draft: Draft, count: int = _EXACT_TOKENS) -> Sample:
    """Equal functions agree on any ids, so that exact rewrites need no tokenizer."""
    ids = np.random.default_rng(0).integers(draft.examined.traced.vocabulary or 1, size=min(count, window(draft)))
    return Sample([ids.tolist()], "random ids")


def held_out(draft: Draft, text: str | None = None, name: str = "built-in text") -> Sample:
    """The start of a text, or the built-in one. A model without a tokenizer gets random ids."""
    codec, vocabulary = codec_of(draft), draft.examined.traced.vocabulary or 0
    ids = codec.encode((TEXT if text is None else text)[: 64 * _MOST_TOKENS], add_special=False) if codec else []
    if not (codec and ids and max(ids) < vocabulary):
        if text is not None:
            raise FixError(f"{name} gives no tokens: it is empty, or the source has no usable tokenizer")
        return random_ids(draft, WINDOW)
    prefix = list(codec.lexicon.prefix)[: window(draft) - 1]
    size = window(draft) - len(prefix)
    return Sample([prefix + ids[at : at + size] for at in range(0, min(len(ids), _MOST_TOKENS), size)], name)


class _Values(NamedTuple):
    draft: Draft
    ids: Sequence[int]
    told: Progress
    seen: set[str]

    def __getitem__(self, name: str) -> Floats:  # type: ignore[override]
        if name == "ids":
            return np.array(self.ids)
        self.seen.add(name)
        self.told("Verifying", len(self.seen), len(self.draft.tensors) + 1)
        return self.draft[name]


def _logits(draft: Draft, ids: Sequence[int], progress: Progress) -> Floats:
    if not draft.examined.plan:
        raise FixError("a model without a program cannot be run")
    with np.errstate(all="ignore"):
        return interpret(draft.examined.plan.graph, _Values(draft, ids, progress, set()))


def measure(source: Draft, output: Draft, sample: Sample, progress: Progress) -> Measurement:
    """Means over all positions."""
    if not source.examined.traced.generates:  # a vision model keeps its program, so equal weights suffice
        errors = [relative_error(source[name], output[name]) for name in _weights(source)]
        return Measurement(max(errors), None, None, 0, "its weights")
    parts = []
    for ids in sample.sequences:
        want = _logits(source, ids, progress)
        if not np.isfinite(want).all():
            raise FixError("the source's own logits are not finite; a check with --deep names the tensors")
        parts.append(divergence(want, _logits(output, ids, progress)))
    progress("Verifying", 1, 1)
    lengths = [len(ids) for ids in sample.sequences]
    kl, top1, error = map(float, np.average(parts, 0, lengths))
    return Measurement(error, kl, top1, sum(lengths), sample.name)


def _weights(draft: Draft) -> list[str]:
    return list(draft.examined.plan.graph.weights) if draft.examined.plan else []
