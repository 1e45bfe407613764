"""The runtime `ollama`: the measured tables, and Ollama's own rules for a conversion, a GGUF and a manifest."""

from enginecheck.examine.examined import Examined
from enginecheck.loader.vocabulary import MODEL_KEY, PRE_KEY, PRE_TOKENIZERS, TEMPLATE_KEY
from enginecheck.lowering import Target
from enginecheck.refusals import Findings, Notice, Program, Refusal
from enginecheck.runtimes.measured.runtime import MeasuredRuntime
from enginecheck.runtimes.ollama import conversion
from enginecheck.runtimes.ollama.engines import GO_SPLITS, LLAMA_CPP_PRE_TOKENIZERS, architecture_of, runs_in_go
from enginecheck.runtimes.runtime import Reading, Runtime

_WINDOWED = ("gemma3", "gemma4", "gpt-oss")
_LONG_WINDOW = 128  # the shortest of a published model


def create(examined: Examined, target: Target) -> Runtime:
    """Safetensors are judged as `ollama create` converts them, and a GGUF as Ollama loads it."""
    checkpoint = examined.checkpoint
    if checkpoint.container != "gguf":
        return OllamaCreateRuntime(examined, target)
    by_hand = runs_in_go(checkpoint) and (checkpoint.stored or architecture_of(checkpoint) in _WINDOWED)
    return (GoRuntime if by_hand else OllamaGgufRuntime)(examined, target)


class OllamaCreateRuntime(MeasuredRuntime):
    """`ollama create` from safetensors."""

    def rules(self) -> Findings:
        """And what becomes of the tokenizer and the chat template."""
        found = super().rules()
        if self.examined.traced.generates and not self.examined.options.config_only:
            conversion.check_conversion(self.examined.checkpoint, found)
        return found


class OllamaGgufRuntime(MeasuredRuntime):
    """A GGUF file, or a model in the store."""

    def answers(self, need: Refusal | Notice) -> Findings | None:
        """`rules` judges a manifest's adapter."""
        return Findings() if need.code == "file.ollama-adapter" else super().answers(need)

    def rules(self) -> Findings:
        """And the rules of the engine that Ollama picks, and those of the manifest."""
        found, checkpoint = self.measured_rules(), self.examined.checkpoint
        if not self.examined.plan:
            return found
        (self._check_go if runs_in_go(checkpoint) else self._check_llama_cpp)(found)
        if modelfile := checkpoint.modelfile:
            from enginecheck.runtimes.ollama.manifest import check_manifest

            check_manifest(checkpoint, modelfile, found)
            if runs_in_go(checkpoint) and modelfile.paths("projector") and not found.refusals:
                what = f"{architecture_of(checkpoint)} with a separate projector, which moves it to llama.cpp,"
                found.refuse(self.unmeasured(what, "PROJECTOR"))
        elif (checkpoint.config or {}).get(TEMPLATE_KEY):
            conversion.note_jinja(found)
        return found

    def unchecked(self) -> list[str]:
        """A template in Go is searched, and not run."""
        prompts = ["the prompts that Ollama builds"] * bool(self.examined.checkpoint.modelfile)
        return [*super().unchecked(), *prompts]

    def measured_rules(self) -> Findings:
        """What was not measured."""
        return super().rules()

    def _check_llama_cpp(self, found: Findings) -> None:
        from enginecheck.runtimes.llamacpp.gguf_file import GgufRuntime as LlamaCpp

        # Ollama's copy loads any pre-tokenizer.
        found.refusals += [
            each for each in LlamaCpp(self.examined, self.target).rules().refusals if each.key != PRE_KEY
        ]
        checkpoint = self.examined.checkpoint
        metadata = (checkpoint.stored or checkpoint).config or {}
        if metadata.get(MODEL_KEY) == "gpt2" and (pre := str(metadata.get(PRE_KEY))) not in LLAMA_CPP_PRE_TOKENIZERS:
            message = f"{self.engine} does not know the pre-tokenizer {pre:.60}, and uses its default"
            found.warn("ollama.pre-tokenizer", message, PRE_KEY)
        elif metadata.get(MODEL_KEY) == "gpt2" and pre == "default" and "tokenizer.ggml.scores" in metadata:
            message = "Ollama's converter did not know the model's pre-tokenizer, and wrote its default"
            found.warn("ollama.pre-tokenizer", message, PRE_KEY)

    def _check_go(self, found: Findings) -> None:
        metadata, architecture = self.examined.checkpoint.config or {}, architecture_of(self.examined.checkpoint)
        pre, own = PRE_TOKENIZERS.get(str(metadata.get(PRE_KEY))), GO_SPLITS[architecture]
        same = (own, "default", "qwen35" * (own == "qwen2"))  # Qwen3.5's differs only in combining marks
        if metadata.get(MODEL_KEY) == "gpt2" and pre and own and pre.split not in same:
            message = f"{self.engine} cuts the text of {architecture} as {own} does, and not as {metadata[PRE_KEY]}"
            found.warn("ollama.pre-tokenizer", message, PRE_KEY)
        if architecture == "deepseek2":  # the twins' tokenizer sends this architecture to llama.cpp
            found.refuse(
                self.unmeasured("deepseek2 with DeepSeek-V3's tokenizer, which runs in the Go engine,", PRE_KEY)
            )
        _check_window(self.examined, str(self.engine), found)


class GoRuntime(OllamaGgufRuntime):
    """A GGUF in the Go engine that no table can describe: in Ollama's spelling, or with windows, which it widens."""

    def reads(self) -> Reading | None:
        """The file with the values that the Go engine has built in."""
        from enginecheck.runtimes.ollama.go_engine import GoReading

        return GoReading(self.examined, str(self.engine)) if self.examined.plan else None

    def measured_rules(self) -> Findings:
        """Only the formats."""
        return Findings(self.unmeasured_storage(), notes=super().measured_rules().notes)


def _check_window(examined: Examined, engine: str, found: Findings) -> None:
    """The Go engine's mask lets one more token through than a window holds."""
    masks = {node.attrs["mask"] for node in examined.plan.graph if "mask" in node.attrs} if examined.plan else set()
    if window := min((mask.window for mask in masks if mask.window), default=None):
        message = f"{engine} attends to {window + 1:,} tokens in a window of {window:,}"
        if window < _LONG_WINDOW:
            found.refuse(Program(message, code="ollama.short-window").with_placeholders(N=window))
        else:
            found.warn("ollama.window", message)
