"""Writes the lists in docs/families.md, and fixtures/models/README.md: python -m tests.docs.families"""

import textwrap
from pathlib import Path

import enginecheck
from enginecheck.families import FAMILIES
from enginecheck.families.family import Wrapper
from enginecheck.families.registry import declaration
from tests.support import fixture, fixture_names, read_config

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs" / "families.md"
VERDICTS = ROOT / "fixtures" / "models" / "README.md"
TARGETS = ("builtin", "llama.cpp", "minimal")
MARKER = "<!-- From here on, written by `python -m tests.docs.families`. -->\n"


def verdict(source, target):
    codes = sorted({each.code for each in enginecheck.check(source, target).refusals})
    return " ".join(f"`{code}`" for code in codes) or "admitted"


def rows():
    """Each model type, its GGUF architecture or "", and its fixture's verdict on each of TARGETS."""
    names = {}
    for name in sorted(fixture_names(), key=lambda name: (not fixture(name, "gguf").exists(), len(name), name)):
        names.setdefault(read_config(name).get("model_type"), name)
    for model_type in FAMILIES:
        name = model_type if model_type in fixture_names() else names[model_type]
        converted = fixture(names[model_type], "gguf")
        architecture = enginecheck.check(converted).model.family if converted.exists() else ""
        yield [model_type, architecture, *(verdict(fixture(name), each) for each in TARGETS)]


def lists(architectures):
    def listed(names):
        return textwrap.fill(", ".join(names) + ".", 120, break_on_hyphens=False)

    multimodal = [name for name in FAMILIES if isinstance(declaration(name), Wrapper)]
    blocks = [
        "## Language models",
        f"{len(FAMILIES)} values of `model_type` are known. These are text-only:",
        listed(name for name in FAMILIES if name not in multimodal),
        "These take [pictures](#towers) too, but for gemma4_unified:",
        listed(multimodal),
        "## GGUF architectures",
        listed(sorted(architectures)),
    ]
    return "\n\n".join(blocks) + "\n"


def pages():
    """The text of each page, with what follows its marker written anew."""
    found = list(rows())
    table = [["`model_type`", "GGUF", *(f"`{each}`" for each in TARGETS)], ["---"] * len(found[0]), *found]
    generated = {
        MANUAL: lists({row[1] for row in found if row[1]}),
        VERDICTS: "".join(f"| {' | '.join(row)} |\n" for row in table),
    }
    return {
        page: page.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n" + text
        for page, text in generated.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
