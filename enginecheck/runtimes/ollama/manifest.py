"""What a manifest in Ollama's store sets beside the weights."""

import re
from collections.abc import Iterator
from pathlib import Path

from enginecheck.loader import Checkpoint, open_checkpoint
from enginecheck.loader.checkpoint import Modelfile
from enginecheck.loader.vocabulary import STOP_KEYS, TEMPLATE_KEY, obstacle, token_ids
from enginecheck.refusals import CheckpointError, Findings, Program, Refusal
from enginecheck.refusals.words import listed, shown
from enginecheck.runtimes.ollama.engines import ALSO_IN_LLAMA_CPP, architecture_of, runs_in_go
from enginecheck.text.errors import TextError
from enginecheck.text.gguf_tokens import Tokens

_MARK = r"<\|[^<>|\s]{1,40}\|>|<｜[^｜]{1,40}｜>|<(?:start|end)_of_turn>"
_AFTER_REPLY = re.compile(rf"\.(?:Response|Content)\s*-?}}}}(?:\s|{{{{[^{{}}]{{0,200}}}}}})*({_MARK})")
_ENDING = re.compile("end|eo[stm]", re.IGNORECASE)


def check_manifest(checkpoint: Checkpoint, modelfile: Modelfile, found: Findings) -> None:
    """A layer that Ollama cannot load refuses. Faults of the text are warnings."""
    try:
        _check_text(checkpoint, modelfile, found)
        for kind, faults in (("adapter", _adapter_faults), ("projector", _projector_faults)):
            for path in modelfile.paths(kind):
                if fault := next(faults(checkpoint, open_checkpoint(Path(path))), None):
                    found.refuse(Program(fault, code=f"ollama.{kind}", key=kind.upper()))
    except CheckpointError as error:
        found.refuse(_damaged(error))


def _damaged(error: CheckpointError) -> Refusal:
    return Program(f"Ollama cannot load a layer of the manifest: {error}", code="ollama.manifest")


def _check_text(checkpoint: Checkpoint, modelfile: Modelfile, found: Findings) -> None:
    metadata, template, stops = checkpoint.config or {}, modelfile.template() or "", modelfile.stops()
    jinja = ((checkpoint.stored or checkpoint).config or {}).get(TEMPLATE_KEY)
    if modelfile.renderer():  # Go code, which takes the template's place
        return
    if "{%" in template:
        found.warn(
            "ollama.template", "TEMPLATE is in Jinja, which Ollama would put into the prompt as text", "TEMPLATE"
        )
    elif template and not re.search(r"\.(Prompt|Messages)\b", template):
        found.warn(
            "ollama.template", "TEMPLATE uses neither .Prompt nor .Messages, so the model sees no input", "TEMPLATE"
        )
    elif jinja and re.fullmatch(r"\s*({{\s*\.Prompt\s*}})?\s*", template):
        message = "the GGUF has a chat template and the manifest has none, so Ollama passes messages on as bare text"
        found.warn("ollama.template", message, "TEMPLATE")
    marks = dict.fromkeys(re.findall(_MARK, template))
    if not marks or obstacle(checkpoint):
        return
    try:
        tokens = Tokens(metadata)
    except TextError:  # --deep says what is wrong with it
        return
    if foreign := [mark for mark in marks if mark not in tokens.ids and mark not in str(jinja)]:
        message = f"TEMPLATE has {listed(foreign, 3)}, which neither the vocabulary nor the GGUF's chat template has"
        found.warn("ollama.template", message, "TEMPLATE")
    # The Go engine stops at the listed ids only. llama.cpp also knows tokens by their text.
    listed_ids = [*token_ids(metadata.get(STOP_KEYS[0])), *token_ids(list(_further_ends(checkpoint)))]
    ids = listed_ids if runs_in_go(checkpoint) else tokens.stop_ids
    ends = [mark for mark in dict.fromkeys(_AFTER_REPLY.findall(template)) if _ENDING.search(mark)]
    if ends and not any(tokens.ids.get(mark) in ids or mark in stops for mark in ends):
        message = f"TEMPLATE ends a turn with {ends[0]}, which is neither an end token nor a `PARAMETER stop`"
        found.warn("ollama.stop", f"{message}, so Ollama runs past it", "PARAMETER stop")


def _further_ends(checkpoint: Checkpoint) -> Iterator[object]:
    metadata = checkpoint.config or {}
    if isinstance(further := metadata.get(f"{STOP_KEYS[0]}s"), list):
        yield from further
    if architecture_of(checkpoint) == "gemma3":
        yield metadata.get(STOP_KEYS[1], 106)


def _adapter_faults(base: Checkpoint, adapter: Checkpoint) -> Iterator[str]:
    metadata, architecture = adapter.config or {}, architecture_of(base)
    if runs_in_go(base):
        yield f"Ollama runs {architecture} in its Go engine, which loads no adapter"
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        yield "the ADAPTER is no LoRA adapter in GGUF"
    if (other := metadata.get("general.architecture")) != architecture:
        yield f"the ADAPTER is for {shown(other)}, and the model is {architecture}"
    for name in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", name) for name in adapter.tensors):
        down, up = (adapter.tensors.get(f"{name}.lora_{part}") for part in "ab")
        if name.endswith("_norm.weight"):
            yield f"Ollama ignores the ADAPTER's {shown(name)}"
        elif not (down and up and name in base.tensors):
            yield f"the ADAPTER has {shown(name)} without both its halves, or the model lacks it"
        elif not _fits(name, base.tensors[name].shape, down.shape, up.shape):
            yield f"the ADAPTER's {shown(name)} does not fit the model's {list(base.tensors[name].shape)}"


def _fits(name: str, shape: tuple[int, ...], down: tuple[int, ...], up: tuple[int, ...]) -> bool:
    if min(map(len, (shape, down, up))) < 2:
        return False
    if name == "token_embd.weight":  # whose first half is stored transposed
        return (down[-2], up[-2], down[-1]) == (*shape[-2:], up[-1])
    return (up[-2], down[-1], down[-2]) == (*shape[-2:], up[-1])


def _projector_faults(base: Checkpoint, projector: Checkpoint) -> Iterator[str]:
    architecture = architecture_of(base)
    if (kind := (projector.config or {}).get("general.architecture")) != "clip":
        yield f"the projector's architecture is {shown(kind)}, not clip"
    if runs_in_go(base) and (base.stored or architecture not in ALSO_IN_LLAMA_CPP):
        yield f"with a separate projector Ollama runs a model in its llama.cpp, which cannot read this {architecture}"
    table, width = base.tensors.get("token_embd.weight"), _projected_width(projector)
    if table and width and width != table.shape[-1]:
        yield f"the projector gives rows of {width:,}, and the model takes rows of {table.shape[-1]:,}"


def _projected_width(projector: Checkpoint) -> int | None:
    """The width of the last layer, for the kinds of projector whose last layer is known."""
    for name in ("mm.input_projection.weight", "mm.4.bias", "mm.3.bias", "mm.2.bias"):
        if name in projector.tensors and projector.tensors[name].shape:
            return projector.tensors[name].shape[-1]
    return None
