"""What a decoder needs of its tower: token ids with pictures among them, from messages or from arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from enginecheck.engine.calls import Floats
from enginecheck.engine.vision.arrays import LAYOUTS, pictures_in
from enginecheck.engine.vision.messages import open_picture
from enginecheck.loader.weights import Weights
from enginecheck.lowering.towers import TowerProgram
from enginecheck.refusals.words import listed

if TYPE_CHECKING:
    from enginecheck.engine.vision.tower import TowerRunner
    from enginecheck.text.codec import Codec

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 1 marks a picture's tokens


class Tile(NamedTuple):
    """One step of a tower. Its pixels are made when their turn comes."""

    pixels: Callable[[], Floats]
    squares: tuple[int, int]  # its tokens down and across
    tokens: int


class Vision:
    """A tower with its processor. `template` is the processor's own chat template, if it has one."""

    def __init__(self, program: TowerProgram, weights: Weights, template: str | None = None) -> None:
        self.splice, self._program, self._template = program.splice, program, template
        self.inputs = ("pixel_values", *filter(None, [LAYOUTS.get(program.kind)]))
        self._weights = weights

    def runner(self, backend: str, threads: int | None, tapped: bool = False) -> "TowerRunner":
        """The tower on a backend."""
        from enginecheck.engine.vision.tower import TowerRunner

        return TowerRunner(self._program.plan, self._weights, backend, threads, tapped)

    def _tile(self, pixels: Callable[[], Floats], height: int, width: int) -> Tile:
        tower = self._program.geometry
        squares, step = tower.squares(height, width), tower.patch * tower.merge
        if 0 in squares or not tower.tokens(height, width):
            raise ValueError(f"a picture of {width} × {height} pixels is smaller than one token's {step} × {step}")
        if self._program.kind in ("gemma3", "llava", "llama4") and {height // tower.patch, width // tower.patch} != {
            tower.side
        }:
            side = tower.side * tower.patch
            raise ValueError(f"the picture has {width} × {height} pixels, and the model takes {side} × {side}")
        return Tile(pixels, squares, tower.tokens(height, width))

    def tiles(self, inputs: Mapping[str, Any]) -> list[Tile]:
        """Of the arrays that transformers' processor gives."""
        given = {name for name, value in inputs.items() if value is not None} - {"attention_mask", *TOKEN_TYPES}
        if given and (given.difference(self.inputs) or "pixel_values" not in given):
            raise TypeError(
                f"the model takes its pictures as {' and '.join(self.inputs)}, not as {listed(sorted(given), 4)}"
            )
        if not given:
            return []
        pictures = pictures_in(self._program.kind, self._program.geometry, inputs)
        return [self._tile(each.view, *each.shape[1:]) for each in pictures]

    def prompt(
        self, codec: "Codec", prompt: Any, pictures: Sequence[Any], chat: bool | None, room: int, **template: Any
    ) -> tuple[list[int], list[Tile]]:
        """The ids of a prompt that has a placeholder for each picture, and the pictures' tiles."""
        from enginecheck.engine.vision.preprocessing import expansion, pixels_of, placeholder, tiles_of

        kind, tower, processor = self._program.kind, self._program.geometry, self._program.processor
        if isinstance(processor, str):
            raise ValueError(f"the model cannot take a picture: {processor}")
        token, *marks = (_text_of(codec, each) for each in (self.splice.token, *self.splice.marks))
        tiles, texts = list[Tile](), []
        for picture in pictures:
            cut = tiles_of(processor, tower, open_picture(picture))
            tiles += [
                self._tile(partial(pixels_of, processor, tower, each), each.height, each.width) for each in cut.images
            ]
            texts.append(expansion(kind, tower, cut, token, marks))
            if (count := sum(tile.tokens for tile in tiles)) > room:
                raise ValueError(f"the pictures take at least {count:,} tokens, and the context has room for {room:,}")

        def expanded(text: str) -> str:
            first, *rest = text.split(mark := placeholder(kind, token, marks))
            if len(rest) != len(texts):
                raise ValueError(f"the prompt has {mark} in {len(rest)} places, and there are {len(texts)} pictures")
            return first + "".join(picture + after for picture, after in zip(texts, rest, strict=True))

        codec = codec.with_template(self._template) if self._template else codec
        return codec.prompt_ids(prompt, chat=chat, room=room, rewrite=expanded, **template), tiles


def _text_of(codec: "Codec", token: int) -> str:
    text = codec.decode([token])
    if codec.encode(text, add_special=False) != [token]:
        raise ValueError(f"the model cannot take a picture: its tokenizer has no special token with the id {token}")
    return text
