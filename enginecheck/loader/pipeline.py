"""What sentence-transformers does around a transformer, as its files state it. `families` checks the values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"


class Module(NamedTuple):
    """One entry of modules.json, with the settings that are in its `file`."""

    type: str
    path: str
    file: str
    settings: Mapping[str, Any]

    @property
    def kind(self) -> str:
        """The name of a class of sentence-transformers, whose package differs between releases; else the whole type."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class Pipeline(NamedTuple):
    """The modules in order, the settings of the whole, and why each damaged file cannot be read."""

    modules: tuple[Module, ...]
    settings: Mapping[str, Any]
    damaged: Mapping[str, str]

    @property
    def model_type(self) -> str:
        """The class that saved it, such as SentenceTransformer or CrossEncoder."""
        return str(self.settings.get("model_type", "SentenceTransformer"))

    @property
    def embeds(self) -> bool:
        """Whether it gives one dense vector for a text."""
        return self.model_type == "SentenceTransformer"

    def of(self, kind: str) -> Mapping[str, Any]:
        """The settings of the first module of a kind."""
        return next((module.settings for module in self.modules if module.kind == kind), {})
