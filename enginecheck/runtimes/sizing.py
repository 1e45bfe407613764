"""What the other engines' `Sizing` classes share."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from math import prod

from enginecheck.examine.examined import Examined
from enginecheck.examine.sizing import Sizing
from enginecheck.loader.formats.types import FLOATS
from enginecheck.lowering.caches import Attended, StateShape, attended, states
from enginecheck.program.shapes import volume

_TOWER = re.compile(r"(^|[._])(vision|visual|audio|projector)[._]|^(v|a|mm)\.")
_DTYPE = ("dtype", "torch_dtype")
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")

_ATTENTION = ("attend", "sparse_attend", "latent_attend", "compressed_attend")


def indexer_size(examined: Examined) -> int:
    """The size of the keys by which sparse attention picks tokens, and 0 without it. Each layer caches them."""
    return int(examined.setting("index_head_dim") or 128) if "index_head_dim" in examined.traced.keys else 0


def padded(count: int, multiple: int) -> int:
    """`count`, rounded up to a multiple."""
    return -(-count // multiple) * multiple


class EngineSizing(Sizing):
    """An engine whose cache is worked out by its own rules, and whose buffers have an allowance."""

    def bounds(self, devices: int) -> tuple[str, ...]:
        return ("working",)

    @cached_property
    def layers(self) -> list[Attended]:
        """They come from the trace, since the plan has lost the windows that its context does not reach."""
        return attended(self.examined.traced.graph or ())

    @cached_property
    def states(self) -> list[StateShape]:
        """Those of the recurrent layers."""
        return states(self.plan.units)

    @property
    def vocabulary(self) -> int:
        """The width of the output."""
        return self.plan.graph.output.size()

    @cached_property
    def heads(self) -> int:
        """The most query heads in a layer."""
        return max(
            (node.size(-2) for node in self.plan.graph if node.op in _ATTENTION),
            default=0,
        )

    @cached_property
    def float_type(self) -> str:
        """The type that the config states, or else that of the first float weight."""
        stated = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}.get(str(self.examined.setting(*_DTYPE)))
        formats = (info.format.lower() for info in (self.tensors or {}).values() if info.format in FLOATS[:3])
        return stated or next(formats, "bf16")

    def loaded(self, float_bytes: int) -> dict[str, int]:
        """The bytes of each weight, if floats are cast to this size and the rest stays as it is stored."""
        shapes = self.plan.graph.weights
        return {
            name: float_bytes * volume(shapes[name])[0] if self.is_float(name) else size
            for name, size in self.stored.items()
        }

    @property
    def guesses_towers(self) -> bool:
        """Whether the model has a tower, of which only the config was seen."""
        return not self.examined.checkpoint.tensors and self.towers(1) > 0

    def towers(self, float_bytes: int) -> int:
        """The encoders of images and sound beside the traced model. For a config alone, a generous guess."""
        checkpoint, traced = self.examined.checkpoint, self.plan.graph.weights
        if checkpoint.tensors:
            stored = checkpoint.stored.tensors if checkpoint.stored else self.examined.traced.tensors
            infos = [info for name, info in stored.items() if name not in traced]
            sizes = (
                float_bytes * prod(info.shape) if info.format in FLOATS else info.nbytes
                for info in infos
                if _TOWER.search(info.name)
            )
            return sum(sizes)
        configs = map((checkpoint.config or {}).get, ("vision_config", "audio_config"))
        return float_bytes * sum(_tower_values(each) for each in configs if isinstance(each, Mapping))


def by_layer(sizes: Mapping[str, int]) -> list[int]:
    """The bytes of each layer's weights, and of each weight outside the layers."""
    layers: Counter[str] = Counter()
    for name, size in sizes.items():
        layers[found[0] if (found := _LAYER.search(name)) else name] += size
    return list(layers.values())


def fullest(layers: list[int], devices: int) -> int:
    """The most that a device gets if each holds whole layers: its share, and one layer more."""
    return min(sum(layers), sum(layers) // devices + max(layers, default=0))


def _tower_values(config: Mapping[str, object]) -> int:
    def size(*keys: str) -> int:
        return next((value for key in keys if type(value := config.get(key)) is int and value > 0), 0)

    width, depth = size("embed_dim", "hidden_size"), size("num_hidden_layers", "depth")
    # Attention and a gated FFN in each layer, and four layers' worth for the patches and the projector.
    return (depth + 4) * width * (4 * width + 3 * (size("intermediate_size") or 4 * width))
