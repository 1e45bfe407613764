"""Merges a LoRA adapter into its base, as peft's forward pass applies it."""

from functools import cache

import numpy as np

from enginecheck.examine.lora import Adapter, Update
from enginecheck.loader.weights import Weights
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import counted
from enginecheck.writer import tensors
from enginecheck.writer.drafts import Draft
from enginecheck.writer.tensors import Floats, Rows, Tensor


def merged(draft: Draft, adapter: Adapter, weights: Weights) -> Draft:
    """The sums are kept in F32, since a small update to a BF16 weight is mostly rounded away."""
    own = {name: tensors.stored(weights, name, info) for name, info in adapter.checkpoint.tensors.items()}
    found = draft
    if adapter.untied:
        head, table = adapter.untied
        found = found.with_tensors({head: draft.tensors[table]}).noting(
            "fix.untie", "store the head apart from the embedding"
        )
    found = found.with_tensors({base: own[name] for base, name in adapter.replaced.items()})
    if adapter.untied or any(
        name in (*adapter.updates, *adapter.replaced) for name in draft.examined.traced.tied_copy or ()
    ):
        found = found.untied()
    if adapter.vocabulary:
        found = found.edited({"vocab_size": adapter.vocabulary})
    changes = {}
    for name, update in adapter.updates.items():
        changes[name] = _updated(found.tensors[name], update, own)
        if update.bias:
            bias = f"{name.removesuffix('.weight')}.bias"
            changes[bias] = tensors.held(found[bias] + np.float32(update.scale) * own[update.bias].array())
    found = found.with_tensors(changes)
    words = [f"merge the adapter into {counted(len(changes))}, kept as F32"]
    words += [f"take {counted(len(adapter.replaced))} from it whole"] * bool(adapter.replaced)
    words += [f"resize the vocabulary to {adapter.vocabulary or 0:,}"] * bool(adapter.vocabulary)
    words += [f"{in_bytes(found.nbytes - draft.nbytes)} more"] if found.nbytes > draft.nbytes else []
    return found.noting("fix.adapter", "; ".join(words))


def _updated(base: Tensor, update: Update, own: dict[str, Tensor]) -> Tensor:
    def summed(rows: Rows) -> Floats:
        a, b = own[update.a].array(), own[update.b].array()
        delta = a.T[rows] @ b.T if update.transposed else b[rows] @ a
        return base.values(rows) + np.float32(update.scale) * delta

    @cache
    def gains(magnitude: str) -> Floats:
        """DoRA's factor for each output."""
        squares = [
            np.square(summed(rows), dtype=np.float64).sum(0 if update.transposed else 1) for rows in base.chunks()
        ]
        lengths = np.sqrt(np.sum(squares, 0) if update.transposed else np.concatenate(squares))
        return np.asarray(own[magnitude].array() / lengths, np.float32)

    def values(rows: Rows) -> Floats:
        if not update.magnitude:
            return summed(rows)
        return summed(rows) * (gains(update.magnitude) if update.transposed else gains(update.magnitude)[rows, None])

    return tensors.computed(base.shape, "F32", values)
