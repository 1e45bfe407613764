"""What vLLM takes on each GPU, with the defaults of `vllm serve`."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from enginecheck.lowering.caches import Attended
from enginecheck.lowering.units.ffn import Experts
from enginecheck.refusals import Refusal
from enginecheck.runtimes.sizing import EngineSizing, padded
from enginecheck.runtimes.vllm.model import VllmModel
from enginecheck.runtimes.vllm.parallel import MOST_DEVICES, obstacles

_GIB = 1 << 30
_BLOCK = 16  # tokens
_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "fp8": 1, "fp8_e5m2": 1}
_FLASHINFER_HEADS = (64, 128, 256)
_UNSPLIT = ("biogpt", "gpt_bigcode", "persimmon")  # run through transformers, which has no plan to split them
_GRAPHS = _GIB  # an allowance for CUDA graphs, workspaces and what is allocated outside torch
_SAMPLER = 36  # bytes for each logit while it is sorted and sampled


class _Page(NamedTuple):
    """One layer's share of a block: `size` bytes for `tokens` tokens. A recurrent state has no tokens."""

    size: int
    tokens: int = 0
    window: int | None = None
    chunk: int | None = None
    shape: tuple[int, ...] = ()


class VllmSizing(EngineSizing):
    """The cache is what vLLM asks for a request of the whole context, for each session, and its one spare block."""

    engine = "vllm"
    most_devices = MOST_DEVICES
    budget = 92  # --gpu-memory-utilization

    @cached_property
    def model(self) -> VllmModel:
        """The model as vLLM sets it up."""
        return VllmModel(self.examined, self.plan)

    @cached_property
    def kv_dtypes(self) -> Sequence[str]:
        """A checkpoint that has scales for an FP8 cache gets one unasked."""
        model, block = self.model, self.model.block[1]
        sizes = {size for layer in self.layers for size in (layer.key_size, layer.value_size)}
        sinks = any(node.op == "attend" and node.inputs[3] for node in self.plan.graph)
        # Below 8.9, only FlashInfer reads FP8.
        if model.lacks(80 if sizes.issubset(_FLASHINFER_HEADS) and not (sinks or model.is_latent) else 89):
            return (model.dtype,)
        scheme = block.get("kv_cache_scheme") or block.get("kv_cache_quant_algo")
        is_fp8 = (isinstance(scheme, dict) and scheme.get("num_bits") == 8) or str(scheme).lower() == "fp8"
        if is_fp8 and model.method in ("modelopt", "compressed-tensors"):
            return ("fp8", model.dtype)
        return (model.dtype, "fp8", *(() if model.method in ("fp8", "modelopt") or model.is_latent else ("fp8_e5m2",)))

    def towers(self, float_bytes: int) -> int:
        """It leaves them out with --language-model-only."""
        return 0 if self.examined.options.text_only else super().towers(float_bytes)

    def bounds(self, devices: int) -> tuple[str, ...]:
        inexact = self.model.method == "mxfp4" or self.guesses_towers or (devices > 1 and self.model.family in _UNSPLIT)
        return ("weights",) * inexact + ("working",)

    @property
    def longest(self) -> int:
        return min(super().longest, self.model.longest[0]) if self.model.longest else super().longest

    def unsplittable(self, devices: int) -> list[Refusal]:
        return super().unsplittable(devices) or (obstacles(self.model, devices) if devices > 1 else [])

    def weights(self, devices: int) -> int:
        """Each device has its share of everything, and more of what has fewer pieces than there are devices."""
        total, copied = self._weights
        more = sum(size // min(count, devices) - size // devices for count, size in copied.items())
        return total // devices + more + self._padding(devices)

    def cache(self, context: int, sessions: int, devices: int) -> int:
        """Layers of one kind form groups of equal size, and each block holds a page for every layer of a group."""
        pages = self._pages(devices)
        if not pages:
            return 0
        if len({(bool(page.tokens), page.window, page.chunk) for page in pages}) == 1:
            return sum(page.size for page in pages) * (1 + sessions * self._blocks(pages[0], context))
        size = max(page.size for page in pages)
        kinds = Counter(page._replace(size=size, tokens=page.tokens * _times(size, page.size)) for page in pages)
        fewest, most = min(kinds.values()), max(kinds.values())
        group = most if most < 1.5 * fewest else fewest
        blocks = sum(-(-count // group) * self._blocks(page, context) for page, count in kinds.items())
        return group * size * (1 + sessions * blocks)

    def working(self, context: int, sessions: int, devices: int) -> int:
        """vLLM measures this at start, on a full step and with a full batch in the sampler."""
        tokens, sequences = self._batch
        step = tokens * _BYTES[self.model.dtype] * sum(self.widths)
        sampler = _SAMPLER * max(sequences, sessions) * self.vocabulary if self.examined.traced.generates else 0
        return _GRAPHS + max(step, sampler)

    def _padding(self, devices: int) -> int:
        """The kernels for MXFP4 pad both sides of an expert's matrices, by at most this."""
        if self.model.method != "mxfp4":
            return 0
        sizes = []
        for unit in self.plan.units:
            if isinstance(unit, Experts):
                count, width, hidden = map(unit.banks[1].size, range(3))
                sizes.append(
                    3 * count * (padded(width // devices, 128) * padded(hidden, 256) - width // devices * hidden)
                )
        return sum(sizes) * 17 // 32

    @cached_property
    def _batch(self) -> tuple[int, int]:
        """The most tokens and sequences in a step. They follow the GPU's memory; without a limit, a small GPU's."""
        memory, gpu = self.limit or 0, str(self.examined.options.gpu).lower()
        if memory >= 160 * _GIB:
            return 16384, 1024
        return (8192, 1024) if memory >= 70 * _GIB and "a100" not in gpu else (2048, 256)

    def _blocks(self, page: _Page, context: int) -> int:
        """For one request. Two steps are in flight, whose tokens a window must keep too."""
        in_flight = 2 * self._batch[0]
        if not page.tokens:
            # The running state and the one that prefix caching keeps. Mamba-2 saves a third during a prompt.
            return 1 if self.model.family == "mamba2" else 2 + any(state.grouped for state in self.states)
        if page.window:
            return -(-min(page.window - 1 + in_flight, context) // page.tokens) + 1
        return -(-min(page.chunk + in_flight if page.chunk else context, context) // page.tokens)

    def _pages(self, devices: int) -> list[_Page]:
        """Beside recurrent layers, a block has as many tokens as make its page no smaller than a state."""
        states, shapes = self._state_sizes(devices), [self._shape(layer, devices) for layer in self.layers]
        sizes = [prod(shape) * _BYTES[self.kv_dtype] for shape in shapes]
        wide_fp8 = self.kv_dtype == "fp8" and any(layer.key_size == 512 for layer in self.layers)
        tokens = 64 if self.model.indexer or (wide_fp8 and self.model.capability == 90) else _BLOCK  # by their kernels
        if states and sizes:
            tokens = padded(-(-max(states) // sizes[0]), tokens)
        attention = zip(self.layers, shapes, sizes, strict=True)
        pages = [_Page(size * tokens, tokens, layer.window, layer.chunk, shape) for layer, shape, size in attention]
        if self.model.indexer:
            kinds = self.model.text.get("indexer_types")  # a layer may use an earlier one's indexer
            count = kinds.count("full") if isinstance(kinds, list) else len(pages)
            pages += [_Page((self.model.indexer + 4) * tokens, tokens)] * count  # a key in FP8, and its scale
        return pages + [_Page(size) for size in states]

    def _shape(self, layer: Attended, devices: int) -> tuple[int, int]:
        """A device's heads, and the values of each."""
        if layer.rank and self.model.is_latent:
            packed = (
                self.model.indexer and self.kv_dtype == "fp8"
            )  # with float32 scales, and the rotated part in 16 bits
            return 1, layer.values() + (layer.rank // 32 + layer.rope if packed else 0)
        value_size = layer.key_size if layer.rank else layer.value_size  # padded
        return max(layer.heads // devices, 1), layer.key_size + value_size

    def _state_sizes(self, devices: int) -> list[int]:
        usual = _BYTES[self.model.dtype]
        stated = self.model.text.get("mamba_ssm_dtype") if self.model.family.startswith("qwen3_5") else None
        if self.model.family == "nemotron_h":
            stated = self.model.text.get("mamba_ssm_cache_dtype", "float32")
        recurrent = {"float32": 4, "float16": 2, "bfloat16": 2}.get(str(stated), usual)
        return [
            usual * ((state.convolution - state.grouped) // devices + state.grouped // min(state.groups, devices))
            + recurrent * state.recurrent // devices
            for state in self.states
        ]

    @cached_property
    def _weights(self) -> tuple[int, Counter[int]]:
        """All the bytes, and those that can be cut into only so many pieces."""
        float_bytes, shapes = _BYTES[self.model.dtype], self.plan.graph.weights
        sizes = self.loaded(float_bytes)
        copied = Counter({1: sum(size for name, size in sizes.items() if len(shapes[name]) == 1)})
        unsplit = self.model.family in _UNSPLIT
        for split in (split for fused in self.model.splits for split in fused if split.copies or unsplit):
            name = split.names[0]
            copied[1 if unsplit else split.pieces] += (
                sizes[name] * prod(map(int, split.weight.shape)) // prod(map(int, shapes[name]))
            )
        return sum(sizes.values()) + self.towers(float_bytes), copied


def _times(size: int, page: int) -> int:
    """A page that divides the largest one takes more tokens. Any other is padded."""
    return 1 if size % page else size // page
