"""From a checkpoint to its program: choose the family, run its forward pass on traced tensors, settle the accounts."""

from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import dataclass, field, replace

from enginecheck.families.accounts import keys, tensors
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.family import Family, Wrapper
from enginecheck.families.registry import ARCHITECTURES, FAMILIES, VISION, declaration, text_family
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.program import Graph, ShapeError
from enginecheck.refusals import Findings, MissingTensor, Program, Refusal, UnreadTensor


@dataclass(eq=False, repr=False)
class Traced:
    """A checkpoint's program. `graph` is None where a refusal in `findings` says why there is none."""

    findings: Findings = field(default_factory=Findings)
    family: str | None = None
    graph: Graph | None = None
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)  # by the names that the graph has
    keys: Collection[str] = ()  # the config keys that were read, those that the checkpoint has first
    given: Collection[str] = ()  # only those
    layers: int | None = None
    vocabulary: int | None = None  # None for a vision model
    limit: int | None = None  # the model's own context
    tied_copy: tuple[str, str] | None = None  # a stored head, and the embedding that the config ties it to


def trace_checkpoint(
    checkpoint: Checkpoint,
    context: int | None = None,
    config_only: bool = False,
    waived: Callable[[Refusal], bool] = lambda _: False,
) -> Traced:
    """Trace a checkpoint. Unread tensors that are `waived` are reported one by one, and never folded with others."""
    traced = Traced(tensors=checkpoint.tensors)
    gguf = checkpoint.container == "gguf"
    name = (checkpoint.config or {}).get("general.architecture" if gguf else "model_type")
    if name is None and not gguf and "architecture" in (checkpoint.config or {}):
        name = "timm_wrapper"  # timm's own config has no model_type
    known = isinstance(name, str) and (name in ARCHITECTURES if gguf else name in FAMILIES or name in VISION)
    if not known or (gguf and (not checkpoint.tensors or "general.type" in (checkpoint.config or {}))):
        from enginecheck.families import strangers

        if refusal := strangers.not_a_model(checkpoint) or (None if known else strangers.unknown(checkpoint, name)):
            traced.family = name if isinstance(name, str) else None
            traced.findings.refuse(refusal)
            return traced
    traced.family, m = str(name), None
    try:
        m = (_gguf_builder if gguf else _builder)(checkpoint, traced, context)
        traced.graph = graph = Graph(m.family.forward(m))
        if gguf:
            keys.gguf_keys(m, checkpoint.config or {})
        else:
            if name not in VISION:
                keys.cache_keys(m, graph)
            keys.unread_rope_keys(m)
            keys.unread_keys(m.config, m.family.inert, m.findings)
        if not config_only:
            tensors.account(m, graph, waived, checkpoint)
            traced.tied_copy = m.tied_copy
    except ConfigError as error:
        depths = tensors.other_depth(m) if m else ""  # a list with an entry for each layer fails first
        traced.findings.refuse(Program(str(error), code=error.code, key=error.key, detail=depths))
    except ShapeError as error:
        traced.findings.refuse(Program(f"the config's sizes do not fit together: {error}", code="program.config"))
    if m:
        traced.findings.extend(m.findings)
        traced.tensors, traced.layers, traced.vocabulary, traced.limit = (
            m.tensors,
            m.depth,
            m.vocabulary or None,
            m.limit,
        )
        read = [(config.prefix + key, key in config.values) for config in (m.config, *m.blocks) for key in config.read]
        traced.given = [path for path, given in read if given]
        traced.keys = traced.given + [path for path, given in read if not given]
    if traced.findings.refusals:
        _fold_names(checkpoint, traced.findings, waived)
    return traced


def _fold_names(checkpoint: Checkpoint, findings: Findings, waived: Callable[[Refusal], bool]) -> None:
    """An adapter, or weights that were not gathered, explain whatever else is wrong with the names."""
    if any(".lora_" in name and not waived(UnreadTensor(name)) for name in checkpoint.tensors):
        from enginecheck.families import strangers

        kept = [each for each in findings.refusals if not isinstance(each, MissingTensor | UnreadTensor)]
        findings.refusals[:] = [strangers.adapter(checkpoint), *kept]
    if any(each.code in ("program.adapter", "program.not-gathered") for each in findings.refusals):
        findings.refusals[:] = [each for each in findings.refusals if each.code != "program.wrapper-prefix"]


def _gguf_builder(checkpoint: Checkpoint, traced: Traced, context: int | None) -> Builder:
    metadata, architecture = checkpoint.config or {}, str(traced.family)
    family = text_family(ARCHITECTURES[architecture])
    config = GgufConfig(metadata, checkpoint.types, architecture, family)
    # llama.cpp takes the vocabulary's size from the tokenizer. The engine works on ids, and can do without one.
    tokens, table = metadata.get("tokenizer.ggml.tokens"), checkpoint.tensors.get("token_embd.weight")
    sizes = (
        len(tokens) if isinstance(tokens, Sized) else 0,
        config.values.get("vocab_size"),
        *(table.shape if table else ()),
    )
    vocabulary = next((size for size in sizes if type(size) is int and size > 0), 1)
    return Builder(family, config, checkpoint.tensors, context, vocabulary)


def _builder(checkpoint: Checkpoint, traced: Traced, context: int | None) -> Builder:
    values, model_type = checkpoint.config or {}, str(traced.family)
    found = declaration(model_type)
    if isinstance(found, Family) and found.redirect and (other := found.redirect(values)):
        found = declaration(other)
    if isinstance(found, Wrapper):
        family, config = _unwrap(found, Config(values, {**found.outer, "text_config": None}), traced.findings)
    else:
        own, prefix = found.section(values) if found.section else (values, "")
        family, config = found, Config(own, found.defaults, prefix, found.keys, found.aliases)
    keys.classes(values, (model_type, *found.classes, *family.classes), traced.findings)
    keys.other_config(values, traced.findings)
    keys.other_aliases(config, family.aliases, traced.findings)
    starts = [f"{body}{family.names.get('layers', 'layers')}." for body in family.bodies]
    return Builder(family, config, tensors.unwrapped(checkpoint.tensors, starts, traced.findings), context)


def _unwrap(wrapper: Wrapper, outer: Config, findings: Findings) -> tuple[Family, Config]:
    """The text model's family as the wrapper stores it, and its config."""
    flat = wrapper.flat and outer.get("text_config") is None
    inner = dict(outer.values if flat else outer.block("text_config"))
    model_type = inner.get("model_type", wrapper.text) if wrapper.others else wrapper.text
    if model_type not in (wrapper.text, *wrapper.others):
        key = "text_config.model_type"
        raise ConfigError(key, f"the text model {str(model_type)[:80]!r} is not known", "program.unknown-family")
    family = wrapper.own or text_family(model_type)
    tied = {"tie_word_embeddings": True} if wrapper.tied_inside and inner.get("tie_word_embeddings") else {}
    inner |= {**{key: outer.get(key) for key in wrapper.outer}, **wrapper.fixed, **tied}
    if outer.given("is_causal") and not outer.flag("is_causal"):
        inner["is_causal"] = False
    if not flat:
        keys.unread_keys(outer, wrapper.inert, findings)
        keys.other_aliases(outer, {}, findings)
    left_out, classes = {**family.left_out, **wrapper.left_out}, (model_type, *family.classes)
    family = replace(family, bodies=wrapper.bodies, heads=wrapper.heads, left_out=left_out, classes=classes)
    return family, Config(inner, family.defaults, "" if flat else "text_config.", family.keys, family.aliases)
