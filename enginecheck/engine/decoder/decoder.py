"""A language model on its backend: it cuts token ids into steps, and runs them over the sessions' caches."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Backend, Keep, Segment, SessionMemory
from enginecheck.engine.calls import Buffer
from enginecheck.engine.compile.compiler import compile_plan
from enginecheck.engine.compile.views import Views
from enginecheck.engine.decoder.history import Chunk, Feed, rope_thresholds
from enginecheck.engine.decoder.pictures import Pictures, fill_rows, lay_out, share_out
from enginecheck.engine.decoder.session import Batch, Ids, Logits, Session, require_room
from enginecheck.engine.executor import Executor
from enginecheck.engine.inputs import padded, unpadded
from enginecheck.engine.tokenizing import HasTokenizer
from enginecheck.examine.footprint import native_step_tokens, step_tokens
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program.task import GENERATE

if TYPE_CHECKING:
    from enginecheck.engine.vision.tower import TowerRunner
    from enginecheck.engine.vision.vision import Tile, Vision
    from enginecheck.text.codec import Codec


class Decoder(Executor, HasTokenizer):
    """If it is `tapped`, a step also keeps the residual stream after each unit.

    `vision` is its tower, or the reason why it takes no picture.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        codec: Callable[[], "Codec"],
        backend: str,
        threads: int | None,
        tapped: bool,
        vision: "Vision | str" = "it has no vision tower",
    ) -> None:
        context, splice = plan.context or 0, None if isinstance(vision, str) else vision.splice
        most = max(step_tokens(context), min(splice.longest, context) if splice else 0)
        compiled = compile_plan(plan, Views(weights), most, tapped, splice)
        super().__init__(GENERATE, plan.context or 0, choice.create(backend, compiled.routine, threads))
        self.vocabulary, self.ropes = plan.graph.output.size(), rope_thresholds(plan)
        self.table_rows = plan.steps[0].unit.sizes()["vocabulary"]  # it may take tokens that the head cannot give
        self.recurrent = bool(compiled.routine.states)  # then a cache cannot be rewound
        self.window = max((cache.window for cache in compiled.routine.caches), default=0)  # of its sliding caches
        self._ids, self._positional, self._results = compiled.ids, compiled.positional, compiled.outputs
        self.step_tokens, self.most_tokens = step_tokens(context), most  # a step's usual length, and its limit
        if self.backend.name == "native":
            self.step_tokens = min(self.step_tokens, native_step_tokens(plan.graph))
        self._codec, self._hidden = codec, compiled.hidden
        # OPT and BioGPT, whose learned positions have an offset, number the tokens by the attention mask.
        self._skips_padding = any(node.op == "positions" and node.attrs["offset"] for node in plan.graph)
        self._vision, self._spliced, self._axes = vision, compiled.spliced, splice.axes if splice else ()
        self.tower = None if isinstance(vision, str) else vision.runner(self.backend.name, threads, tapped)

    @property
    def vision(self) -> "Vision":
        """Raises ValueError if the model takes no picture."""
        if isinstance(self._vision, str):
            raise ValueError(f"the model cannot take a picture: {self._vision}")
        return self._vision

    def _release(self, backend: Backend | None) -> None:
        super()._release(backend)
        if tower := getattr(self, "tower", None):
            tower.close()

    def prepared(self, ids: Ids, inputs: Mapping[str, Any], length: int) -> Feed:
        """One sequence's ids, with the pictures in the other arrays of transformers' processor."""
        return self.with_tiles(ids, self.vision.tiles(inputs), length)

    def with_tiles(
        self, ids: Ids, tiles: "Sequence[Tile]", length: int = 0, unmasked: NDArray[np.bool_] | None = None
    ) -> Feed:
        """Check the ids, and run the tower on each tile. `unmasked` is as in `lay_out`."""
        feed, first = self.laid_out(ids, tiles, length, unmasked), 0
        if pictures := feed.pictures:
            for tile in tiles:
                rows = pictures.rows[first : (first := first + tile.tokens)]
                self.locked(partial(self.run_tower, tile=tile, out=rows))
        return feed

    def laid_out(
        self, ids: Ids, tiles: "Sequence[Tile]", length: int = 0, unmasked: NDArray[np.bool_] | None = None
    ) -> Feed:
        """As `with_tiles`, but the pictures' rows are yet to be filled by `run_tower`."""
        if not tiles or not self._spliced:
            return Feed(self._checked(ids, length))
        splice, given = self.vision.splice, np.array(ids)
        # The image token may lie beyond the vocabulary.
        tokens = self._checked(np.where(given == splice.token, splice.stand_in, given), length)
        layout = lay_out(splice, given, tiles, unmasked)
        shape = sum(tile.tokens for tile in tiles), sum(buffer.width for buffer in self._spliced.rows)
        return Feed(tokens, Pictures(*layout, np.empty(shape, np.float32)))

    def run_tower(self, _: Backend, tile: "Tile", out: Logits) -> None:
        """Write a tile's rows. Call it under the lock."""
        out[:] = cast("TowerRunner", self.tower)(tile.pixels())[0]

    def forward(self, inputs: Mapping[str, Any], hidden: bool = False) -> Logits:
        """[batch, tokens, vocabulary], or the `hidden` states before the head. Pictures go to the rows in turn."""
        given = {name: value for name, value in inputs.items() if value is not None}
        if "mm_token_type_ids" in given:
            given["token_type_ids"] = given.pop("mm_token_type_ids")
        pictured = "pixel_values" in given
        tiles = self.vision.tiles({name: given.pop(name, None) for name in self.vision.inputs}) if pictured else []
        rows, length = unpadded(given)
        shares = share_out(self.vision.splice, [row.ids for row in rows], tiles) if pictured else [[]] * len(rows)
        results = []
        for row, own in zip(rows, shares, strict=True):
            feed = self.with_tiles(row.ids, own, unmasked=row.types == 1)
            results.append(
                self.outputs(feed, 0 if self._skips_padding or (pictured and self._axes) else row.start, hidden)[0]
            )
        return padded(rows, length, results)

    def outputs(self, ids: Ids | Feed, first: int = 0, hidden: bool = False) -> list[Logits]:
        """The logits at each position of a new sequence, then any taps. Its positions count from `first`."""
        tokens, pictures = ids if isinstance(ids, Feed) else Feed(self._checked(ids, 0))
        shift = first + (int(pictures.positions.max()) + 1 - len(tokens) if pictures else 0)
        require_room(self.context, first, len(tokens))
        results = [self._hidden] if hidden else self._results
        memory, rest = self.backend.memory(), Chunk(0, tokens, len(tokens), shift, pictures)
        outs = [np.empty((len(tokens), buffer.width), np.float32) for buffer in results]
        while len(rest.ids):
            chunk = rest.step(self.step_tokens)
            kept = [out[chunk.start : chunk.end] for out in outs]
            self.locked(partial(self.step, chunks=[(memory, chunk)], keep="all", outs=kept, results=results))
            rest = rest.cut(slice(len(chunk.ids), None))
        return outs

    def feed_many(self, feeds: Sequence[tuple[Session, Ids | Feed]]) -> Logits:
        """Append ids to each session, and give the logits for the last of each."""
        if len({session for session, _ in feeds}) < len(feeds):
            raise ValueError("a session can be fed only once in one call")
        if any(session._decoder is not self for session, _ in feeds):
            raise ValueError("the session belongs to another engine")
        batch = Batch(
            [
                (session, ids if isinstance(ids, Feed) else Feed(self._checked(ids, session.length)))
                for session, ids in feeds
            ]
        )
        out = np.empty((len(feeds), self.vocabulary), np.float32)

        def step(backend: Backend) -> None:
            first = batch.done
            chunks, last = batch.next_step(backend, self.step_tokens)
            self.step(backend, chunks, "last" if last else "none", [out[first : batch.done]] if last else [])

        while batch.done < len(feeds):
            self.locked(step)
        return out

    def _checked(self, ids: Ids, length: int) -> NDArray[np.int32]:
        """The ids as an array, if they are in the vocabulary and fit after `length` tokens."""
        tokens = np.array(ids)  # a copy, which no other thread can change once it is checked
        if tokens.ndim != 1 or not len(tokens):
            raise ValueError(f"ids must be a flat list of at least one token id, not of shape {tokens.shape}")
        whole = tokens.dtype.kind in "iu" or all(type(token) is int for token in ids)
        if not whole:
            raise ValueError(f"token ids must be whole numbers, not {tokens.dtype}")
        if len(outside := tokens[(tokens < 0) | (tokens >= self.table_rows)]):
            raise ValueError(f"token id {outside[0]} is out of range: the vocabulary has 0 to {self.table_rows - 1}")
        require_room(self.context, length, len(tokens))
        return tokens.astype(np.int32)

    def step(
        self,
        backend: Backend,
        chunks: Sequence[tuple[SessionMemory, Chunk]],
        keep: Keep,
        outs: Sequence[Logits] = (),
        results: Sequence[Buffer] = (),
    ) -> None:
        """One step under the lock, with the kept rows of the logits and taps, or of other `results`, in `outs`."""
        row = 0
        for _, (start, ids, total, shift, pictures) in chunks:
            rows = slice(row, row := row + len(ids))
            backend.array(self._ids)[rows, 0] = ids
            positions = np.arange(start, start + len(ids))
            for buffer, fill in self._positional:
                if pictures and self._axes:
                    backend.array(buffer)[rows] = pictures.rotations(fill, self._axes, total + shift)
                else:
                    backend.array(buffer)[rows] = fill(positions + shift, total + shift)
            if self._spliced:
                fill_rows(backend, self._spliced, rows, positions, pictures)
        backend.step([Segment(memory, chunk.start, len(chunk.ids)) for memory, chunk in chunks], keep)
        for out, buffer in zip(outs, results or self._results, strict=False):
            out[:] = backend.array(buffer)[: len(out)]

    def kept_logits(self, backend: Backend) -> Logits:
        """Those of the last step where they lie, until the next one."""
        return backend.array(self._results[0])
