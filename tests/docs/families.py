"""Writes docs/families.md from the registry and the fixtures: python -m tests.docs.families"""

from pathlib import Path

import enginecheck
from enginecheck.families import FAMILIES
from enginecheck.families.family import Wrapper
from enginecheck.families.registry import declaration
from enginecheck.lowering.target import shipped
from tests.support import fixture, fixture_names, read_config

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
INTRODUCTION = """\
# Families

<!-- Written by `python -m tests.docs.families`. -->

These {count} model types are known. Each has logits from transformers behind it, and each GGUF architecture logits from
llama.cpp. Of a multimodal wrapper (†), the text model is computed, to which the placeholder ids of images and audio are
ordinary tokens. The [vision transformers](vision.md) have their own page. Any other family is refused, with the nearest
known one named; see [adding-a-family.md](adding-a-family.md).

The verdicts are those on the family's tiny fixture. A published checkpoint may need more or less, as its config
switches features on and off. [refusals.md](refusals.md) explains the codes.
"""


def verdict(source, target):
    codes = sorted({each.code for each in enginecheck.check(source, target).refusals})
    return " ".join(f"`{code}`" for code in codes) or "admitted"


def page():
    names = {}
    for name in sorted(fixture_names(), key=lambda name: (not fixture(name, "gguf").exists(), len(name), name)):
        names.setdefault(read_config(name).get("model_type"), name)
    targets = shipped()
    rows = [["`model_type`", "GGUF", *(f"`{each}`" for each in targets)], ["---"] * (2 + len(targets))]
    for model_type in FAMILIES:
        name = model_type if model_type in fixture_names() else names[model_type]
        converted = fixture(names[model_type], "gguf")
        architecture = enginecheck.check(converted).model.family if converted.exists() else ""
        mark = " †" if isinstance(declaration(model_type), Wrapper) else ""
        rows.append([model_type + mark, architecture, *(verdict(fixture(name), each) for each in targets)])
    return INTRODUCTION.format(count=len(FAMILIES)) + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
