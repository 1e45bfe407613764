"""What Ollama takes. It runs some families in llama.cpp and others in an engine of its own."""

from collections.abc import Sequence
from functools import cached_property

from enginecheck.lowering.caches import Attended
from enginecheck.runtimes.llamacpp.memory import CELLS, STEP, LlamaCppSizing
from enginecheck.runtimes.sizing import padded

# Each is the start of a family's name, in safetensors or in GGUF.
_KEPT = {"gemma3": 0, "gemma4": 4096, "gpt_oss": 4096, "gpt-oss": 4096}  # its own engine keeps a window, or this many
_OWN_STATES = ("lfm2", "nemotron_h", "qwen3_5", "qwen35", "qwen3_next", "qwen3next")
_ONE_SESSION = (*_OWN_STATES, "qwen3_vl", "qwen3vl")
_NO_FLASH_ATTENTION = ("deepseek", "gemma2", "llama4", "qwen2_5_vl", "qwen25vl")
_CHECKPOINTS = 32  # earlier copies of a recurrent state


class OllamaSizing(LlamaCppSizing):
    """The sessions are OLLAMA_NUM_PARALLEL. Its llama.cpp keeps the whole context for a window too."""

    engine = "ollama"

    def bounds(self, devices: int) -> tuple[str, ...]:
        inexact = devices > 1 or self._is(_OWN_STATES) or any(layer.rank for layer in self.layers)
        return ("weights",) * (devices > 1 or self.guesses_towers) + ("cache",) * inexact + ("working",)

    @property
    def most_sessions(self) -> int:
        return 1 if self._is(_ONE_SESSION) else super().most_sessions

    @cached_property
    def kv_dtypes(self) -> Sequence[str]:
        """Those of OLLAMA_KV_CACHE_TYPE."""
        return [each for each in super().kv_dtypes if each in ("f16", "q8_0", "q4_0")]

    def weights(self, devices: int) -> int:
        return super().weights(devices) + self._towers

    def cells(self, layer: Attended, context: int, sessions: int) -> int:
        kept = next((count for start, count in _KEPT.items() if self._is((start,))), None)
        if kept is None:
            return sessions * padded(context, CELLS)
        kept = max(kept, layer.window) if layer.window else context + 1
        return padded(sessions * context if context < kept else sessions * kept + STEP, CELLS)

    def values(self, layer: Attended) -> int:
        """Its llama.cpp also keeps the latent as values."""
        return super().values(layer) + layer.rank * self.absorbed

    def state_copies(self) -> int:
        return 1 + _CHECKPOINTS * self._is(_OWN_STATES)

    def working(self, context: int, sessions: int, devices: int) -> int:
        scores = 4 * STEP * self.heads * context * sessions * self._is(_NO_FLASH_ATTENTION)
        return super().working(context, sessions, devices) + scores

    @cached_property
    def _towers(self) -> int:
        return max(self.towers(2) - self.parts[0], 0)

    def _is(self, starts: tuple[str, ...]) -> bool:
        return str(self.examined.traced.family).startswith(starts)
