"""The features that a unit can need and a target can list, and the refusal that stands for a missing one."""

from functools import cache

from enginecheck.refusals.catalogue import Entry, table
from enginecheck.refusals.kinds import Attention, EmbeddingScale, Ffn, LogitSoftcap, Mixer, Norm, Program, Refusal

_IN_LAYER = {kind.__name__: kind for kind in (Mixer, Ffn, Norm, Attention)}
_WITHOUT_FIELDS = {kind.__name__: kind for kind in (EmbeddingScale, LogitSoftcap)}


@cache
def features() -> dict[str, Entry]:
    """Every feature, by its code: "<unit>.<variant>", or "<unit>.unit" for the unit itself."""
    return table("features")


def in_layer(code: str, layer: int | None, what: str, key: str | None = None) -> Refusal:
    """A refusal of the kind that `code` belongs to."""
    kind = (features().get(code) or table("program")[code]).kind
    if kind in _IN_LAYER:
        return _IN_LAYER[kind](layer, what, code=code, key=key)
    if kind in _WITHOUT_FIELDS:
        return _WITHOUT_FIELDS[kind](code=code, key=key, detail=what)
    return Program(what, code=code, key=key)
