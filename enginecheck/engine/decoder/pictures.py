"""Pictures among a decoder's token ids: the rows that replace their embeddings, their positions and their spans."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import Backend
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.emitter import Fill
from enginecheck.engine.compile.splicing import SpliceBuffers

if TYPE_CHECKING:
    from enginecheck.engine.vision.vision import Tile
    from enginecheck.program.towers import Splice

Whole = NDArray[np.int64]


class Pictures(NamedTuple):
    """The first three fields have an entry for each id."""

    source: Whole  # its row, or -1 for text
    positions: Whole  # [ids, 3]: time, row and column, from 0 at the feed's first id
    ahead: Whole  # how many later ids it sees
    rows: Floats

    def cut(self, part: slice) -> "Pictures":
        """For some of the ids."""
        return Pictures(self.source[part], self.positions[part], self.ahead[part], self.rows)

    def rotations(self, fill: Fill, axes: Sequence[int], length: int) -> Floats:
        """A rope's table, in which each pair turns by the position on its own axis."""
        return np.asarray(np.choose([*axes, *axes], [fill(each, length) for each in self.positions.T]))

    def step(self, most: int) -> int:
        """The ids for a step of about `most`: those that see each other go through together."""
        if most >= len(self.ahead) or not self.ahead[most - 1]:
            return most
        ends = np.flatnonzero(self.ahead[:most] == 0)
        return int(ends[-1] if len(ends) else self.ahead[0]) + 1


def fill_rows(backend: Backend, buffers: SpliceBuffers, rows: slice, places: Whole, pictures: Pictures | None) -> None:
    """Write those `rows` of a step, whose ids take these `places` in the cache."""
    backend.array(buffers.is_text)[rows, 0] = pictures.source < 0 if pictures else 1
    for index, buffer in enumerate(buffers.rows):
        out = backend.array(buffer)[rows]
        out[:] = 0
        if pictures:
            own = pictures.source >= 0
            out[own] = pictures.rows[pictures.source[own], index * buffer.width : (index + 1) * buffer.width]
    if buffers.span:
        span = backend.array(buffers.span)[rows]
        span[:, 0], span[:, 1] = 0, places + (pictures.ahead if pictures else 0)


def share_out(
    splice: "Splice", sequences: Sequence[NDArray[np.integer]], tiles: Sequence["Tile"]
) -> "list[Sequence[Tile]]":
    """The tiles of each sequence of a batch."""
    ends = np.cumsum([0, *(tile.tokens for tile in tiles)])
    counts = np.cumsum([0, *((ids == splice.token).sum() for ids in sequences)])
    _require_tokens(splice, counts[-1], ends[-1])
    return [tiles[first:end] for first, end in pairwise(np.searchsorted(ends, counts))]


def _require_tokens(splice: "Splice", found: int, needed: int) -> None:
    if found != needed:
        raise ValueError(f"the ids hold {found:,} image tokens (id {splice.token}), and the pictures make {needed:,}")


def lay_out(
    splice: "Splice", ids: Whole, tiles: Sequence["Tile"], unmasked: NDArray[np.bool_] | None = None
) -> tuple[Whole, Whole, Whole]:
    """The first three fields of Pictures. By default every picture's tokens are `unmasked`, if the model's can be."""
    pictured = ids == splice.token
    places = np.flatnonzero(pictured)
    _require_tokens(splice, len(places), sum(tile.tokens for tile in tiles))
    source, positions = np.where(pictured, pictured.cumsum() - 1, -1), np.arange(len(ids))[:, None].repeat(3, axis=1)
    done = 0
    for tile in tiles if splice.axes else ():
        first, done = places[done], done + tile.tokens
        if places[done - 1] != first + tile.tokens - 1:
            raise ValueError(f"the {tile.tokens:,} image tokens of a picture must follow each other")
        positions[first : first + tile.tokens] = positions[first, 0] + np.indices((1, *tile.squares)).reshape(3, -1).T
        positions[first + tile.tokens :] -= tile.tokens - max(tile.squares)
    ahead = np.zeros(len(ids), np.int64)
    edges = np.flatnonzero(np.diff(pictured if unmasked is None else unmasked, prepend=False, append=False))
    for first, end in edges.reshape(-1, 2) if splice.unmasked else ():
        if end - first > splice.longest:
            raise ValueError(
                f"{end - first:,} image tokens follow each other, and a picture has at most {splice.longest:,}"
            )
        ahead[first:end] = np.arange(end - first)[::-1]
    return source, positions, ahead
