"""What transformers 4 takes in `generate`, loaded with dtype="auto"."""

from collections.abc import Sequence
from functools import cached_property

from enginecheck.runtimes.sizing import EngineSizing, by_layer, fullest

_RUNTIME = 1 << 30  # torch, and a CUDA context


class TransformersSizing(EngineSizing):
    """The sessions are one batch. A prompt is read in one step, and several devices hold whole layers."""

    engine = "transformers"
    most_devices = 16

    def bounds(self, devices: int) -> tuple[str, ...]:
        weights, cache = devices > 1 or self.guesses_towers, devices > 1 or bool(self.states)
        return ("weights",) * weights + ("cache",) * cache + ("working",)

    @property
    def kv_dtypes(self) -> Sequence[str]:
        return (self.float_type,)

    def weights(self, devices: int) -> int:
        return fullest(self._weights, devices)

    def cache(self, context: int, sessions: int, devices: int) -> int:
        """A window is a view of the whole prompt's keys, which stay allocated until the next token. So none counts."""
        size = self._float_size
        sizes = [size * context * layer.values(absorbed=False) for layer in self.layers]
        sizes += [3 * size * state.convolution + 4 * state.recurrent for state in self.states]
        return sessions * fullest(sizes, devices)

    def working(self, context: int, sessions: int, devices: int) -> int:
        """The whole prompt's buffers, with SDPA. A window needs a mask for each pair of tokens."""
        mask = context * any((layer.window or layer.chunk or context) < context for layer in self.layers)
        prompt = context * (self._float_size * (sum(self.widths) + mask) + mask)
        return _RUNTIME + self.tokenizer + sessions * (prompt + 8 * self.vocabulary)

    @property
    def _float_size(self) -> int:
        return 4 if self.float_type == "f32" else 2

    @cached_property
    def _weights(self) -> list[int]:
        return [*by_layer(self.loaded(self._float_size)), self.towers(self._float_size)]
