"""Whether conversion keeps a safetensors model. llama.cpp reads it as the GGUF that the converter would write."""

import re

from enginecheck.examine.examined import Examined
from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import ABSENT, RANK_FILES, tokenizer_file
from enginecheck.lowering import Target
from enginecheck.refusals import Findings, Notice, Program, Refusal, UnreadTensor
from enginecheck.runtimes.llamacpp.converted_reading import ConvertedReading
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converter_tokenizer import judge_tokenizer
from enginecheck.runtimes.llamacpp.converters import CONVERTERS
from enginecheck.runtimes.llamacpp.pinned import converted_to
from enginecheck.runtimes.llamacpp.prediction import chosen_class, is_skipped, predict
from enginecheck.runtimes.llamacpp.quantised import require_dequantisable
from enginecheck.runtimes.llamacpp.tokenizer_losses import warn_of_losses
from enginecheck.runtimes.llamacpp.unused_tensors import unwaivable
from enginecheck.runtimes.runtime import OTHER_ENGINE, ReadError, Reading, Runtime
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Lexicon


class ConversionRuntime(Runtime):
    """convert_hf_to_gguf.py, and then llama.cpp."""

    classes = CONVERTERS.keys()

    def __init__(self, examined: Examined, target: Target) -> None:
        super().__init__(examined, target)
        self._checkpoint, self._config = examined.checkpoint, examined.checkpoint.config or {}
        self._class, self._class_key = chosen_class(self._config)
        # None where conversion cannot be predicted: a refusal then says why.
        self._converter = CONVERTERS.get(self._class or "") if examined.plan else None

    def tasks(self) -> frozenset[str]:
        """Those that its class's conversion is predicted for. `reads` refuses an encoder that has no conversion."""
        if converter := CONVERTERS.get(self._class or ""):
            return self.target.tasks & converter.tasks
        encodes = self.examined.traced.encodes
        return self.target.tasks - {"encoder-decoder"} if encodes else self.target.tasks & {"generate"}

    def answers(self, need: Refusal | Notice) -> Findings | None:
        """The converter needs a tokenizer, and keeps most tensors whether or not the model reads them."""
        if need.code == ABSENT and self._converter:
            return Findings()  # `rules` warns of it
        if isinstance(need, UnreadTensor) and self._keeps(need.tensor):
            return Findings([unwaivable(need, "safetensors files")])
        return None

    def reads(self) -> Reading | None:
        """The header that the converter would write."""
        if self._config and (self._class or "") not in CONVERTERS:
            raise ReadError(_no_converter(self._class, self._class_key))
        if not self._converter:
            return None
        config = ConverterConfig(self._config)
        _require_file_names(self._checkpoint)
        if self._converter.require_release:
            self._converter.require_release(self.examined, config)
        else:
            require_dequantisable(self._checkpoint, self._converter.architecture, config)
        header = predict(self.examined, self._converter, config)
        _, waived = self.examined.waivers.split(self.examined.findings.refusals)
        kept = [each.tensor for each in waived if isinstance(each, UnreadTensor) and self._keeps(each.tensor)]
        return ConvertedReading(self._checkpoint, header, kept)

    def rules(self) -> Findings:
        """Whether the tokenizer converts, and what it loses."""
        found = Findings()
        if not (self._converter and self._checkpoint.tensors):
            return found
        if not (source := tokenizer_file(self._checkpoint.folder)):  # no refusal: one can still be put there
            found.warn("llamacpp.no-tokenizer", "no tokenizer is beside the weights, and the converter needs one")
            return found
        if source in RANK_FILES:
            found.warn("llamacpp.no-tokenizer", f"the converter needs a tokenizer, and is not known to take {source}")
            return found
        lexicon, config = self._lexicon(), ConverterConfig(self._config)
        try:
            judge_tokenizer(self._checkpoint, self._converter.chosen(config), config, lexicon, found)
        except Unconvertible as error:
            found.refuse(error.refusal)
        if not isinstance(lexicon, TextError):
            warn_of_losses(self._checkpoint, lexicon, found)
        elif not found.refusals:
            found.warn("llamacpp.no-tokenizer", f"the converter needs a tokenizer, and this one is unusable: {lexicon}")
        return found

    def _keeps(self, tensor: str) -> bool:
        try:
            if not self._converter:
                return False
            config = ConverterConfig(self._config)
            return not is_skipped(tensor, self._converter.chosen(config), config)
        except Unconvertible:  # `reads` reports it
            return False

    def _lexicon(self) -> Lexicon | TextError:
        """The tokenizer as transformers builds it. A deep check has parsed it already."""
        from enginecheck.text.codec import Codec

        try:
            return (self.examined.codec or Codec(self._checkpoint)).lexicon
        except TextError as error:
            return error


def _no_converter(name: str | None, key: str) -> Program:
    if name and converted_to(name):
        why = f"llama.cpp's converter takes {name}, but enginecheck cannot read this family's GGUF to verify it"
        return Program(why, code="llamacpp.unverified", key=key)
    if not name:
        why = "llama.cpp's converter chooses by architectures, and config.json names no class there"
        return Program(why, code="llamacpp.unsupported", key=key, advice="Set `KEY` to the model's class.")
    advice = f"If the class was renamed, set `KEY` to the original one. {OTHER_ENGINE}"
    why = f"llama.cpp's converter does not know {name[:80]}"
    return Program(why, code="llamacpp.unsupported", key=key, advice=advice)


def _require_file_names(checkpoint: Checkpoint) -> None:
    names = [re.split(r"[/\\]", name)[-1] for name in checkpoint.files] if checkpoint.tensors else []
    others = [name for name in names if not (name.startswith("model") and name.endswith(".safetensors"))]
    if others and not checkpoint.folder.exists("model.safetensors.index.json"):
        why = "without an index, it reads only the files named model*.safetensors"
        raise Unconvertible(others[0], why, "Rename `KEY` to `model.safetensors`.")
