"""The prefixes under which a class of transformers finds its tensors, and names that it does not find."""

import re
from collections.abc import Mapping
from dataclasses import replace

from enginecheck.families.family import Family
from enginecheck.loader import TensorInfo
from enginecheck.refusals import Findings, Program

Tensors = Mapping[str, TensorInfo]

_WRAPPERS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "base_layer.")
_WRAPPER_PARTS = rf"(?:(?<=\.)|^)(?:{'|'.join(map(re.escape, _WRAPPERS))})"


def with_head(family: Family) -> Family:
    """The family with every prefix that its class with a head loads.

    transformers strips the base model's prefix from a name once, so by default that prefix may also come twice.
    """
    base = family.bodies[0].partition(".")[0]
    bodies = (f"{base}.{family.bodies[0]}",) if family.more_bodies is None else family.more_bodies
    heads = (f"{base}.{family.heads[-1]}",) if family.more_heads is None else family.more_heads
    again = rf"(?:{base}\.|model\.)?"
    return replace(
        family,
        bodies=(*family.bodies, *bodies),
        heads=(*family.heads, *heads),
        left_out={f"{again}(?:{start})": what for start, what in family.left_out.items()},
        inert_tensors=[f"{again}(?:{name})" for name in family.inert_tensors],
    )


def as_loaded(tensors: Tensors, family: Family, class_name: str, findings: Findings) -> Tensors:
    """The tensors under names that `class_name`, the model's class, loads. Having to rename any is a refusal."""
    every = f".{'.'.join(tensors)}"
    part = next((each for each in _WRAPPERS if f".{each}" in every), None)
    if part:
        tensors = {re.sub(_WRAPPER_PARTS, "", name): info for name, info in tensors.items()}
    layers, prefix = f"{family.names.get('layers', 'layers')}.", ""
    starts = tuple(body + layers for body in family.bodies)
    if not any(name.startswith(starts) for name in tensors):
        body = _other_body(tensors, family, layers)
        if body is not None and not f".{body}".endswith(f".{family.bodies[0]}"):
            stored = f"under {body[:80]!r}" if body else "with no prefix"
            why = f"the layers are stored {stored}, and {class_name} looks for them under {family.bodies[0]!r}"
            findings.refuse(
                Program(f"{why}, so it leaves them random", code="program.wrapper-prefix", key=body or None)
            )
            return {_moved(name, body, family): info for name, info in tensors.items()}
        places = ((name, name.find(f".{start}0.")) for start in starts for name in tensors)
        prefix = next((name[: at + 1] for name, at in places if at > 0), "")
        tensors = {name.removeprefix(prefix): info for name, info in tensors.items()} if prefix else tensors
    if added := " and ".join(repr(each[:80]) for each in (prefix, part) if each):
        why = f"the tensors' names carry {added} from a wrapper, so that transformers finds none of those"
        findings.refuse(Program(why, code="program.wrapper-prefix", key=prefix or part))
    return tensors


def with_loaded_head(tensors: Tensors, family: Family, class_name: str, findings: Findings) -> Tensors:
    """The same for the head of an untied model, if it is stored only under a prefix that `class_name` does not load."""
    if not tensors or any(f"{head}.weight" in tensors for head in family.heads):
        return tensors
    usual = family.heads[0]
    elsewhere = re.compile(rf"({_modules(family)}{usual.rpartition('.')[2]})\.weight")
    head = next((found[1] for name in tensors if (found := elsewhere.fullmatch(name))), None)
    if head is None:
        return tensors
    why = f"the head is stored as {head[:80]}, and {class_name} looks for {usual}, so it leaves it random"
    findings.refuse(Program(why, code="program.wrapper-prefix", key=head))
    return {usual + name[len(head) :] if name.startswith(f"{head}.") else name: info for name, info in tensors.items()}


def _modules(family: Family) -> str:
    """A pattern for a prefix that is made only of modules that transformers' own classes have."""
    modules = {"model", "language_model", *".".join(family.bodies).split(".")} - {""}
    return rf"(?:(?:{'|'.join(modules)})\.)*"


def _other_body(tensors: Tensors, family: Family, layers: str) -> str | None:
    """The layers' prefix, unless a training wrapper added to it."""
    first = re.compile(rf"({_modules(family)}){re.escape(layers)}0\.")
    return next((found[1] for name in tensors if (found := first.match(name))), None)


def _moved(name: str, body: str, family: Family) -> str:
    """The name that a tensor should have, in a checkpoint whose text model is under `body`."""

    def is_left_out(name: str) -> bool:
        return any(re.match(start, name) for start in family.left_out)

    module, _, leaf = name.rpartition(".")
    if module.rpartition(".")[2] in {head.rpartition(".")[2] for head in family.heads}:
        return f"{family.heads[0]}.{leaf}"
    tower = re.sub(r"^model\.(language_model\.)+", "model.", name)  # a tower that was saved inside the text model
    if is_left_out(tower):
        return tower
    return family.bodies[0] + name.removeprefix(body) if name.startswith(body) else name
