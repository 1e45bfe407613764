"""The class that a config names in `architectures`. The model is what that class computes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from enginecheck.families.registry import ENCODER_DECODERS, ENCODERS, FAMILIES
from enginecheck.refusals import Findings, Program
from enginecheck.refusals.words import listed

_CLASSIFIER = re.compile(r"For(Sequence|Token)Classification$|ForQuestionAnswering$|RewardModel$")
_ENDING = re.compile(
    r"(Text)?(ForCausalLM|LMHeadModel|ForConditionalGeneration|For(Image|Sequence|Token)Classification"
    r"|ForQuestionAnswering|ForMaskedLM|ForPreTraining|ForMultipleChoice|Model(WithProjection)?)$"
)


class Declared(NamedTuple):
    """The first class in `architectures`. With no `name`, AutoModelForCausalLM chooses."""

    name: str = ""

    @property
    def is_bare(self) -> bool:
        """Whether it has no head."""
        return self.name.endswith("Model") and not self.name.endswith(
            ("HeadModel", "HeadsModel", "RewardModel", "MTModel")
        )

    @property
    def is_text_only(self) -> bool:
        """Of a multimodal family's classes, whether it is one without the towers."""
        return self.name.endswith(("ForCausalLM", "TextModel"))

    def is_of(self, *starts: str) -> bool:
        """Whether it is a class of one of these model types, or starts of class names."""
        return _stem(self.name) in map(_normalized, starts)

    def renamed(self, model_type: str) -> list[str]:
        """`architectures` for the same head on another family. A head that is not known keeps the name."""
        ending = _ENDING.search(self.name)
        stem = re.sub(r"[_-]", "", model_type.removesuffix("_text").title())
        return [stem + ending[2] if ending else self.name] if self.name else []

    def other_family(self, model_type: str) -> str | None:
        """The known `model_type` that it belongs to, if that is not this one."""
        if not self.name or self.is_of(model_type):
            return None
        stem = _stem(self.name)
        known = FAMILIES | ENCODERS | ENCODER_DECODERS
        found = [each for each in known if _normalized(each) == stem]  # a wrapper, then its text model
        return found[-1 if self.is_text_only else 0] if found else None


def declared(config: Mapping[str, Any]) -> Declared:
    """The class that a config names."""
    named = config.get("architectures")
    return Declared(named[0][:80]) if isinstance(named, list) and named and isinstance(named[0], str) else Declared()


def is_classifier(config: Mapping[str, Any]) -> bool:
    """Whether the class that a config names gives scores."""
    return bool(_CLASSIFIER.search(declared(config).name))


def _normalized(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower()).removesuffix("text")


def _stem(name: str) -> str:
    return _normalized(_ENDING.sub("", name))


def mismatch(why: str) -> Program:
    """The refusal of a class that computes another model than `model_type` describes."""
    return Program(why, code="program.other-class", key="architectures")


def classifier(because: str, key: str) -> Program:
    """The refusal of a model that gives scores and no tokens."""
    return Program(
        "a classifier or reward model, not a language model", code="program.classifier", key=key, detail=because
    )


def refuse_classifiers(config: Mapping[str, Any], findings: Findings) -> None:
    """Refuse the classes that give scores, where a model is read as one that generates."""
    named = config.get("architectures")
    for name in named if isinstance(named, list) else ():
        if isinstance(name, str) and _CLASSIFIER.search(name):
            findings.refuse(classifier(f"its class is {name[:80]}", "architectures"))


def account(config: Mapping[str, Any], own: Iterable[str], findings: Findings) -> None:
    """The classes that a config names must be its family's. `own` has the starts of their names."""
    own = {_normalized(name) for name in own}
    named, mapped = config.get("architectures"), config.get("auto_map")
    paths = mapped.items() if isinstance(mapped, Mapping) else ()
    mapped = [str(path).rpartition(".")[2] for auto, path in paths if str(auto).startswith("AutoModel")]
    for name in named if isinstance(named, list) else ():
        if isinstance(name, str) and _stem(name) not in own and name not in mapped and not name.endswith("RewardModel"):
            message = f"architectures names {name[:80]}; transformers goes by model_type, and other engines do not"
            findings.warn("config.other-class", message, "architectures")
    if foreign := [name for name in mapped if _stem(name) not in own]:
        why = f"auto_map names the class {listed(dict.fromkeys(foreign), 3)}, whose code may compute anything"
        findings.refuse(Program(why, code="program.custom-code", key="auto_map"))
    elif mapped:
        findings.note("config.own-code", "auto_map names the family's own class; its code is not run", "auto_map")
