"""The parts beside two models' main streams, such as their towers, side by side."""

from collections.abc import Iterator
from dataclasses import replace

from enginecheck.compare.programs import Side, compare_programs
from enginecheck.examine.examined import Examined
from enginecheck.examine.towers import ExaminedTower
from enginecheck.families.parts import Part
from enginecheck.lowering import Plan
from enginecheck.refusals.comparison import Difference

_SPLICE = {
    "token": ("image token", ("image_token_id",)),
    "marks": ("tokens around a picture", ("boi_token_id", "eoi_token_id")),
    "axes": ("axes of the text's rope", ("mrope_section",)),
    "unmasked": ("layers in which a picture is not masked", ("use_bidirectional_attention", "layer_types")),
}
_PROCESSOR = {
    "resample": "resample",
    "rescale": "rescale_factor",
    "mean": "image_mean",
    "std": "image_std",
    "size": "size",
    "crop": "crop_size",
    "fill": "do_pad",
    "tile": "max_image_size",
    "split": "do_image_splitting",
    "most": "max_patches",
    "largest_canvas": "resize_to_max_canvas",
}


def compare_parts(a: list[tuple[Part, Plan]], b: list[tuple[Part, Plan]]) -> Iterator[Difference]:
    """The differences in the programs of the parts that both have."""
    for part, plan in a:
        for other, other_plan in b:
            if other.name == part.name and plan.steps and other_plan.steps:
                sides = Side(plan, False, part.given, lambda _: ()), Side(other_plan, False, other.given, lambda _: ())
                for each in compare_programs(*sides).differences:
                    yield replace(each, what=f"{each.what}, in the {part.name}")


def tower_pairs(a: Examined, b: Examined) -> Iterator[tuple[ExaminedTower, ExaminedTower]]:
    """The towers that both have and that can be computed."""
    for first in a.towers:
        for second in b.towers:
            if first.name == second.name and first.examined().program and second.examined().program:
                yield first.examined(), second.examined()


def compare_towers(a: ExaminedTower, b: ExaminedTower) -> Iterator[Difference]:
    """Their programs, how their rows enter the text, and their processors."""
    if not (a.part and b.part and (ours := a.program) and (theirs := b.program)):
        return
    yield from compare_parts([(a.part, ours.plan)], [(b.part, theirs.plan)])
    for field, (what, keys) in _SPLICE.items():
        if (first := getattr(ours.splice, field)) != (second := getattr(theirs.splice, field)):
            yield Difference("diff.pictures", what, _words(first), _words(second), keys=keys)
    if isinstance(ours.processor, str) or isinstance(theirs.processor, str):
        if isinstance(ours.processor, str) != isinstance(theirs.processor, str):
            first, second = (each if isinstance(each, str) else "usable" for each in (ours.processor, theirs.processor))
            yield Difference(
                "diff.pictures", "image processor", first, second, keys=("preprocessor_config.json",), certain=False
            )
        return
    for field, key in _PROCESSOR.items():
        if (first := _words(getattr(ours.processor, field))) != (second := _words(getattr(theirs.processor, field))):
            yield Difference("diff.pictures", f"image processor's {key}", first, second, keys=(key,))


def _words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {each}" for key, each in sorted(value.items())) or "none"
    if isinstance(value, tuple):
        return ", ".join(map(_words, value)) or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value).lower()
