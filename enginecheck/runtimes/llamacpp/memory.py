"""What llama.cpp takes, with the defaults of llama-server: flash attention, and a cache of its own for each session."""

from collections.abc import Sequence
from functools import cached_property

from enginecheck.loader.formats.types import GGML_BY_NAME
from enginecheck.lowering.caches import Attended
from enginecheck.program.shapes import volume
from enginecheck.runtimes.sizing import EngineSizing, by_layer, fullest, padded

STEP = 512  # tokens in a micro-batch
CELLS = 256  # a cache's length is a multiple of this
_RUNTIME = 64 << 20
_BLOCKS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_NODES_A_TENSOR, _USUAL_NODES, _NODES_A_SESSION = 32, 8, 46  # of MiniMax-M3
_KEPT = ("MXFP4", "NVFP4")  # the converter repacks these, and widens every other scheme


class LlamaCppSizing(EngineSizing):
    """Several devices hold whole layers. Safetensors are sized as the 16-bit GGUF that the converter writes."""

    engine = "llama.cpp"
    most_devices = 16

    @property
    def most_sessions(self) -> int:
        """A graph has a limit of nodes, and MiniMax-M3's grows with each session in each layer with an indexer."""
        if not self._block_indexers:
            return 256
        spare = (_NODES_A_TENSOR - _USUAL_NODES) * len(self.plan.graph.weights)
        return min(256, max(1, spare // (_NODES_A_SESSION * self._block_indexers)))

    def bounds(self, devices: int) -> tuple[str, ...]:
        return ("weights", "cache", "working") if devices > 1 else ("working",)

    @cached_property
    def layers(self) -> list[Attended]:
        """An indexer's cache is that of one more layer with one head. It has values where the others do."""
        layers = super().layers
        for encoder in self.examined.traced.parts:  # the decoder's cache has as many layers as the encoder
            layers = layers + layers[:1] * (encoder.layers - len(layers))
        values = next((layer.value_size for layer in layers if not layer.rank), 0)
        return layers + [Attended(1, size, values) for size in self.examined.traced.indexers]

    @cached_property
    def kv_dtypes(self) -> Sequence[str]:
        """A block format needs heads of whole blocks, and FP8 a model without a latent's or an indexer's cache."""
        sizes = [size for layer in self.layers for size in self._head_sizes(layer)]
        fp8 = (
            ()
            if self.examined.traced.indexers or (self.absorbed and any(layer.rank for layer in self.layers))
            else ("fp8",)
        )
        return ("f16", "bf16", "f32", *fp8, *(() if any(size % 32 for size in sizes) else _BLOCKS))

    def weights(self, devices: int) -> int:
        return fullest(self._weights, devices) + self.parts[0]

    def cache(self, context: int, sessions: int, devices: int) -> int:
        kind = GGML_BY_NAME[self.kv_dtype.upper().replace("FP8", "F8_E4M3")]
        sizes = [
            self.cells(layer, context, sessions) * self.values(layer) // kind.block * kind.size for layer in self.layers
        ]
        sizes += [4 * sessions * self.state_copies() * (state.convolution + state.recurrent) for state in self.states]
        return fullest(sizes, devices)

    def cells(self, layer: Attended, context: int, sessions: int) -> int:
        """The positions in a layer's cache, for all the sessions."""
        window = layer.window or layer.chunk
        return sessions * padded(min(context, window + STEP) if window else context, CELLS)

    def values(self, layer: Attended) -> int:
        """In one position of a layer's cache."""
        return layer.values(self.absorbed)

    def state_copies(self) -> int:
        """Of a recurrent state, for each session."""
        return 1

    def working(self, context: int, sessions: int, devices: int) -> int:
        """A micro-batch's buffers and logits in float32, its mask in two types, and one layer's cache in float16."""
        masks = 6 * padded(context, CELLS) * len({layer.window or layer.chunk for layer in self.layers})
        if self._block_indexers:  # each KV head has a mask of its own, which is built in float32
            masks += 8 * padded(context, CELLS) * (1 + self.layers[0].heads)
        states = 4 * 4 * sessions * max((state.recurrent for state in self.states), default=0)
        layers = [self.cells(layer, context, sessions) * self.values(layer) for layer in self.layers]
        cast = 0 if self.kv_dtype == "f16" else 2 * max(layers, default=0)
        step = STEP * (4 * (sum(self.widths) + self.vocabulary) + masks)
        return _RUNTIME + self.tokenizer + self.parts[1] + step + states + cast + 4 * sessions * self.vocabulary

    @cached_property
    def absorbed(self) -> bool:
        """Whether latent attention caches the latent. Early GGUFs have one matrix for keys and values, and cannot."""
        return not any(name.endswith("attn_kv_b.weight") for name in self.plan.graph.weights)

    @cached_property
    def _block_indexers(self) -> int:
        """The layers whose indexer picks blocks of keys."""
        return 0 if any(layer.rank for layer in self.layers) else len(self.examined.traced.indexers)

    def _head_sizes(self, layer: Attended) -> tuple[int, int]:
        return (layer.values(), layer.rank) if layer.rank and self.absorbed else (layer.key_size, layer.value_size)

    @cached_property
    def _weights(self) -> list[int]:
        if self.examined.checkpoint.container == "gguf":
            return by_layer(self.stored)
        tensors, sizes = self.tensors or {}, {}
        for name, shape in self.plan.graph.weights.items():
            kept = name in tensors and tensors[name].format.endswith(_KEPT)
            sizes[name] = self.stored[name] if kept else (2 if len(shape) > 1 else 4) * volume(shape)[0]
        return by_layer(sizes)
