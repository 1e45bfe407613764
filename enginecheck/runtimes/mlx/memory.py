"""What mlx-lm takes."""

from collections.abc import Sequence
from functools import cached_property

from enginecheck.lowering.caches import Attended
from enginecheck.runtimes.sizing import EngineSizing, padded

_STEP = 2048  # tokens of a prompt at a time
_GROWTH = 256  # a cache grows by this many positions
_GROUP = 64  # values of a quantised cache that share a scale and a bias
_RUNTIME = 256 << 20
_BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8, "int4": 4}
_EXPANDED = ("deepseek_v2", "minicpm3", "youtu")  # their latent attention caches every head
_ROTATING = (
    *("afmoe", "cohere2", "exaone4", "exaone_moe", "gemma3", "gemma4", "gpt_oss", "laguna", "llama4"),
    *("mimo_v2_flash", "olmo3"),
)
_OWN_STATES = ("mamba", "falcon_mamba", "jamba")  # their recurrent states are in the model's type, not float32


class MlxSizing(EngineSizing):
    """Only some families drop what has left a window. They keep a step more while they read a prompt."""

    engine = "mlx"

    def bounds(self, devices: int) -> tuple[str, ...]:
        return ("cache", "working") if any(map(self._window, self.layers)) else ("working",)

    @cached_property
    def kv_dtypes(self) -> Sequence[str]:
        """`--kv-bits` takes plain caches, with heads of whole groups."""
        sizes = [size for layer in self.layers for size in (layer.key_size, layer.value_size)]
        plain = not any(layer.rank or self._window(layer) for layer in self.layers)
        return (self.float_type, *(("int8", "int4") if plain and not any(size % _GROUP for size in sizes) else ()))

    def weights(self, devices: int) -> int:
        """It loads no tower."""
        return self.stored_bytes

    def cache(self, context: int, sessions: int, devices: int) -> int:
        own, bits = _BITS[self.float_type], _BITS[self.kv_dtype]
        group = (_GROUP * bits + (2 * own if bits < 16 else 0)) // 8
        family = self.examined.traced.family
        absorbed = family not in _EXPANDED
        values = sum(self._positions(layer, context) * layer.values(absorbed) for layer in self.layers)
        copies = 2 if any(layer.rank for layer in self.layers) else 1  # beside latent attention, an indexer has values
        values += copies * sum(self.examined.traced.indexers) * padded(context, _GROWTH)
        recurrent = own // 8 if family in _OWN_STATES else 4
        states = sum(own // 8 * state.convolution + recurrent * state.recurrent for state in self.states)
        return sessions * (values * group // _GROUP + states)

    def working(self, context: int, sessions: int, devices: int) -> int:
        """A step's buffers, and one layer's scores where no fused kernel takes the head size."""
        step, size = min(context, _STEP), _BITS[self.float_type] // 8
        fused = self.kv_dtype == self.float_type and all(layer.key_size in (64, 80, 128) for layer in self.layers)
        scores = 0 if fused else self.heads * context
        return _RUNTIME + self.tokenizer + step * size * (sum(self.widths) + scores) + 8 * sessions * self.vocabulary

    def _window(self, layer: Attended) -> int | None:
        return (layer.window or layer.chunk) if str(self.examined.traced.family).startswith(_ROTATING) else None

    def _positions(self, layer: Attended, context: int) -> int:
        window = self._window(layer)
        return padded(min(context, window + _STEP) if window else context, _GROWTH)
