"""What Ollama 0.24's Go engine computes from a GGUF, where that is not the file's model."""

import math
from collections.abc import Callable, Iterator

from enginecheck.examine.examined import Examined
from enginecheck.families.ollama.editing import EditedHeader
from enginecheck.loader.vocabulary import PRE_KEY
from enginecheck.lowering import Plan
from enginecheck.refusals import Notice, Program, Refusal
from enginecheck.refusals.comparison import Difference
from enginecheck.runtimes.measured.drift import StoredValues
from enginecheck.runtimes.runtime import Reading

_TYPE, _FACTOR, _ORIGINAL = (f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length"))
_PATTERN = "attention.sliding_window_pattern"


def _scaling(stored: EditedHeader, read: EditedHeader, yarn: bool, magnitude: bool = True) -> None:
    """It applies the factor whatever the type says. Without `magnitude`, it cancels YaRN's."""
    factor = stored.number(_FACTOR, 1.0)
    read.drop("rope.scaling.attn_factor", "rope.scale_linear")
    read.set(_TYPE, "yarn" if yarn else "linear")
    read.set(_FACTOR, float(factor))
    if yarn:
        read.set(_ORIGINAL, stored.number(_ORIGINAL) or 131072)
        if not magnitude and factor > 1:
            read.set("rope.scaling.attn_factor", 1 / (1 + 0.1 * math.log(factor)))


def _gemma3(stored: EditedHeader, read: EditedHeader) -> None:
    read.set("rope.freq_base", float(stored.number("rope.freq_base", 1e6)))
    read.set("rope.freq_base_swa", float(stored.number("rope.local.freq_base", 1e4)))
    read.drop(_PATTERN, "rope.dimension_count")  # every sixth layer has no window, and whole heads are rotated
    for key in ("attention.key_length", "attention.value_length"):
        read.default(key, 256)
    _scaling(stored, read, stored.get(_TYPE) == "yarn", magnitude=False)
    windowed = stored.number("attention.sliding_window") < stored.number("context_length")
    if windowed and stored.get("block_count") in (34, 48, 62):
        read.set(_FACTOR, 8.0)
    if windowed and stored.get("block_count") == 26:
        read.drop("final_logit_softcapping")


def _gemma4(stored: EditedHeader, read: EditedHeader) -> None:
    _unscaled(stored, read)
    read.default("rope.freq_base", 1e6)
    read.default("final_logit_softcapping", 0.0)
    read.set("rope.dimension_count_swa", stored.number("attention.key_length_swa", 256))


def _gptoss(stored: EditedHeader, read: EditedHeader) -> None:
    read.drop(_PATTERN, "rope.freq_base_swa")
    _scaling(stored, read, yarn=True)


def _olmo3(stored: EditedHeader, read: EditedHeader) -> None:
    read.drop("attention.key_length", "attention.value_length")
    _scaling(stored, read, yarn=stored.number(_ORIGINAL) > 0)


def _mistral3(stored: EditedHeader, read: EditedHeader) -> None:
    _scaling(stored, read, stored.get(_TYPE) == "yarn")
    cancelled = stored.number("rope.scaling.mscale") and stored.number("rope.scaling.mscale_all_dim")
    read.set("rope.scaling.yarn_log_multiplier", 1.0 if cancelled else 0.0)
    for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
        read.set(f"rope.scaling.yarn_{key}", float(stored.number(f"rope.scaling.{key}") or usual))
    beta = stored.number("rope.scaling_beta", 0.1) if stored.number(_ORIGINAL) else 0
    read.set("attention.temperature_scale", float(beta))


def _as_named(stored: EditedHeader, read: EditedHeader) -> None:
    _scaling(stored, read, stored.get(_TYPE) == "yarn", magnitude=False)


def _linear(stored: EditedHeader, read: EditedHeader) -> None:
    _scaling(stored, read, yarn=False)


def _qwen3vl(stored: EditedHeader, read: EditedHeader) -> None:
    _scaling(stored, read, yarn=False)
    read.set(_FACTOR, math.sqrt(abs(stored.number(_FACTOR, 1.0))))


def _unscaled(stored: EditedHeader, read: EditedHeader) -> None:
    read.drop(_TYPE, _FACTOR, "rope.scaling.attn_factor", "rope.scale_linear")


_READINGS: dict[str, Callable[[EditedHeader, EditedHeader], None]] = {
    "gemma3": _gemma3,
    **dict.fromkeys(("gptoss", "gpt-oss"), _gptoss),
    "olmo3": _olmo3,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next", "lfm2"), _as_named),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen3vl),
    **dict.fromkeys(("qwen25vl", "llama4"), _linear),
    "gemma4": _gemma4,
    "glm4moelite": _unscaled,
}


# Keys for which llama.cpp has a default, and the Go engine takes 0.
_HEADS, _BASE = "attention.head_count_kv", "rope.freq_base"
_NO_DEFAULT = {
    **dict.fromkeys(_READINGS, (_HEADS, _BASE)),
    **dict.fromkeys(("gemma3", "gemma4", "olmo3"), (_HEADS,)),
    "mistral3": (_HEADS, _BASE, "rope.dimension_count"),
}


class GoReading(Reading):
    """The respelled checkpoint, with the values that the Go engine has in the place of its own."""

    def __init__(self, examined: Examined, engine: str) -> None:
        self._examined, self._engine = examined, engine
        self._stored, self._read = (
            EditedHeader(examined.checkpoint.stored or examined.checkpoint),
            EditedHeader(examined.checkpoint),
        )
        _READINGS[self._stored.architecture](self._stored, self._read)
        super().__init__(self._read.checkpoint(), StoredValues(examined))

    def faults(self, theirs: Examined) -> list[Refusal]:
        """The file's own faults are reported as they are."""
        own = set(self._examined.findings.refusals)
        found = [each for each in theirs.traced.findings.refusals if each not in own]
        return found + [
            Program(f"{self._engine} stops at {what}", code="ollama.unloadable", key=self._stored.path(key))
            for key, what in self._obstacles()
        ]

    def unloadable(self, fault: Refusal) -> Refusal:
        """`ollama.unloadable`."""
        if fault.code == "ollama.unloadable" or fault in self._examined.findings.refusals:
            return fault
        return Program(f"{self._engine} cannot run it: {fault.message}", code="ollama.unloadable", key=fault.key)

    def drift(self, difference: Difference) -> Refusal:
        """`ollama.drift`."""
        why = f"{self._engine} changes the {difference.what} from {difference.a} to {difference.b}"
        return Program(why, code="ollama.drift", key=next(iter(difference.keys), None), layers=difference.layers)

    def near(self, difference: Difference) -> Notice:
        """`target.near`."""
        return Notice("target.near", f"{self._engine} differs by less than 16 bits round: {difference}")

    def hidden_drifts(self, plan: Plan) -> list[Refusal]:
        """What no value of a key describes."""
        stored, read = self._stored, self._read
        if stored.architecture == "llama4":
            return [self._drift("has LayerNorm in the place of Llama 4's RMSNorm")]
        grouped = 1 < read.number("ssm.group_count") < read.number("ssm.time_step_rank")
        tiled = stored.get("ssm.v_head_reordered", stored.architecture != "qwen3next")
        if read.architecture == "qwen3next" and tiled and grouped:
            return [self._drift(f"converts Qwen3-Next as {stored.architecture}, and mixes up its value heads")]
        if stored.architecture in ("gemma3", "olmo3") and not stored.number("attention.sliding_window"):
            return [self._drift("gives some layers the rope of a window, which this file does not have")]
        if read.get("attention.causal") is False:
            return [self._drift("has causal attention only")]
        ignored = (name for name in plan.graph.weights if _is_ignored(name, stored.architecture))
        if name := next(ignored, None):
            return [self._drift(f"ignores the tensor {name}")]
        if read.number("expert_group_used_count") < read.number("expert_group_count"):
            return [self._drift("chooses experts without regard to their groups")]
        return []

    def _drift(self, what: str) -> Refusal:
        return Program(f"{self._engine} {what}", code="ollama.drift", key="general.architecture")

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        stored = self._stored
        heads, width = stored.number("attention.head_count") or 1, stored.number("embedding_length")
        size, name = stored.number("attention.key_length") or width // heads, stored.architecture
        if stored.get(_FACTOR) == 0 and name not in ("gemma4", "glm4moelite"):
            yield _FACTOR, "a rope factor of 0, by which it divides"
        if name == "olmo3" and len(stored.items(_PATTERN)) < stored.number("block_count"):
            yield _PATTERN, f"a file without {stored.path(_PATTERN)}"
        if name == "qwen25vl" and stored.number("rope.dimension_count", 128) != size:
            yield "attention.head_count", f"heads of {size}, where it assumes 128"
        if name.startswith("qwen3vl") and sum(stored.items("mrope_sections") or [64]) > size:
            yield "attention.key_length", f"heads of {size}, which are too small for its rope's sections"
        if stored.number("ssm.inner_size") != stored.number("ssm.state_size") * stored.number("ssm.time_step_rank"):
            yield "ssm.state_size", "keys and values of different sizes in a DeltaNet"
        if name == "glm4moelite" and stored.get(PRE_KEY) != "glm4":
            yield PRE_KEY, "a pre-tokenizer other than glm4"
        for key in _NO_DEFAULT.get(name, ()):
            if stored.get(key) is None:
                yield key, f"a file without {stored.path(key)}"


def _is_ignored(tensor: str, architecture: str) -> bool:
    """Only Gemma 4 has stored scales and rope factors in the Go engine."""
    if architecture == "gemma4":
        return tensor.endswith(".scale") and not tensor.endswith(("ffn_gate_inp.scale", "ffn_down_exps.scale"))
    return tensor.endswith(".scale") or tensor.startswith("rope_")
