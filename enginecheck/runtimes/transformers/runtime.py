"""The runtime `transformers`: the measured tables, and the tokenizer settings that version 4 stops at."""

import json
from contextlib import suppress

from enginecheck.refusals import Findings
from enginecheck.runtimes.measured.runtime import MeasuredRuntime

_SETTINGS = "tokenizer_config.json"


class TransformersRuntime(MeasuredRuntime):
    """A fault of the text is a warning, since the model can still be given token ids."""

    def rules(self) -> Findings:
        """And whether AutoTokenizer loads."""
        found = super().rules()
        if not (self.engine.version.startswith("4.") and self.read) or self.examined.options.config_only:
            return found
        with suppress(ValueError, TypeError, RecursionError):  # the tokenizer's own checks report a damaged file
            settings = dict(json.loads(self.examined.checkpoint.folder.read(_SETTINGS) or b"{}"))
            newer = {
                "extra_special_tokens": isinstance(settings.get("extra_special_tokens"), list),
                "tokenizer_class": settings.get("tokenizer_class") == "TokenizersBackend",
            }
            for key in filter(newer.get, newer):
                message = f"AutoTokenizer of {self.engine} stops at {key} as transformers 5 saves it in {_SETTINGS}"
                found.warn("target.tokenizer", message, key)
        return found

    def unchecked(self) -> list[str]:
        """transformers gives token states, and runs no module."""
        return [f"the pooling, which is left to the caller, and {each}" for each in super().unchecked()]


create = TransformersRuntime
