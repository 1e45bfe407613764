"""From a checkpoint to its program: choose the family, trace its forward pass, and check keys and tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

from enginecheck.families import choosing, classes, names, tasks
from enginecheck.families.accounts import keys, tensors
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config, ConfigError, GgufConfig
from enginecheck.families.family import Family
from enginecheck.families.parts import Part, StoredTower, keys_read, stored_towers, trace_parts
from enginecheck.families.registry import ENCODER_DECODERS, FAMILIES, GGUF_FAMILIES, OTHERS, gguf_family
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.program import Graph, ShapeError
from enginecheck.program.shapes import Dims
from enginecheck.program.task import EMBED, ENCODING, GENERATE, Task
from enginecheck.refusals import Findings, MissingTensor, Program, Refusal, UnreadTensor

_MLX_ADDS_ONE = ("qwen3_5", "qwen3_5_moe", "qwen3_next")  # to the norms' stored gains
_GGUF_CONFIG = "Convert the model again with a current converter, or download the GGUF again."


@dataclass(eq=False, repr=False)
class Traced:
    """A checkpoint's program. `graph` is None where a refusal in `findings` says why there is none."""

    findings: Findings = field(default_factory=Findings)
    family: str | None = None
    task: Task | None = None  # None if the config could not be read that far
    graph: Graph | None = None
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)  # by the names that the declared class loads
    keys: Collection[str] = ()  # the config keys that were read, those that the checkpoint has first
    given: Collection[str] = ()  # only those
    layers: int | None = None
    vocabulary: int | None = None  # None unless it takes text
    limit: int | None = None  # the model's own context
    tied_copy: tuple[str, str] | None = None  # a stored head, and the embedding that the config ties it to
    inert: Collection[str] = ()  # stored tensors that are in no part of the model, such as buffers
    implied: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # for a config alone, the shapes of `inert`
    indexers: Sequence[int] = ()  # as in Builder; other engines cache their keys at any context
    parts: Sequence[Part] = ()  # the streams beside `graph` without which the model does not run, such as an encoder
    towers: Sequence[StoredTower] = ()

    @property
    def weights(self) -> dict[str, Dims]:
        """The shape of each tensor that `graph` or one of the `parts` reads."""
        graphs = filter(None, (*(part.graph for part in self.parts), self.graph))
        return {name: shape for graph in graphs for name, shape in graph.weights.items()}

    @property
    def generates(self) -> bool:
        """Whether it is a language model that generates text."""
        return self.task == GENERATE

    @property
    def encodes(self) -> bool:
        """Whether it takes a whole text in one step."""
        return self.task in ENCODING

    @property
    def takes_text(self) -> bool:
        """Whether it reads or writes token ids, so that a tokenizer belongs to it."""
        return self.task is not None and self.task.input != "images"


def trace_checkpoint(
    checkpoint: Checkpoint,
    context: int | None = None,
    config_only: bool = False,
    waived: Callable[[Refusal], bool] = lambda _: False,
    embed: bool = False,
) -> Traced:
    """Trace a checkpoint. Unread tensors that are `waived` are reported one by one, and never folded with others.

    An embedding model that can also generate is traced as a generator, unless it is to `embed`.
    """
    traced = _trace(checkpoint, context, config_only, waived, embed)
    if traced.findings.refusals and checkpoint.container == "gguf":
        from enginecheck.families.ollama import unread

        unread.explain(checkpoint, traced.findings)
    return traced


def _trace(
    checkpoint: Checkpoint, context: int | None, config_only: bool, waived: Callable[[Refusal], bool], embed: bool
) -> Traced:
    traced = Traced(tensors=checkpoint.tensors)
    gguf = checkpoint.container == "gguf"
    name = (checkpoint.config or {}).get("general.architecture" if gguf else "model_type")
    if name is None and not gguf and "architecture" in (checkpoint.config or {}):
        name = "timm_wrapper"  # timm's own config has no model_type
    known = isinstance(name, str) and (name in GGUF_FAMILIES if gguf else name in FAMILIES or name in OTHERS)
    if not known or (gguf and (not checkpoint.tensors or "general.type" in (checkpoint.config or {}))):
        from enginecheck.families import unknown_family

        def refusals_of(claimed: Checkpoint) -> list[Refusal]:
            return _trace(claimed, context, config_only, waived, embed).findings.refusals

        if refusal := unknown_family.not_a_model(checkpoint) or (
            None if known else unknown_family.unknown(checkpoint, name, refusals_of)
        ):
            traced.family = name if isinstance(name, str) else None
            traced.findings.refuse(refusal)
            return traced
    traced.family, m = str(name), None
    try:
        if gguf:
            family, rival = tasks.for_gguf(gguf_family(traced.family), checkpoint, embed), None
            m = _gguf_builder(checkpoint, family, traced.family, context)
        else:
            family, config, rival = choosing.choose(traced.family, checkpoint.config or {}, traced.findings)
            family = tasks.for_task(family, traced.family, config, checkpoint, traced.findings, embed)
            if family.task == EMBED and traced.family in ENCODER_DECODERS:  # the encoder alone, under its own keys
                config, rival = Config(config.values, family.defaults, "", family.keys, family.aliases), None
            if checkpoint.mlx and traced.family in _MLX_ADDS_ONE:
                family = replace(family, norms=replace(family.norms, plus_one=False))
            m = Builder(family, config, _loaded_tensors(checkpoint, family, config, traced.findings), context)
            m.pipeline, m.mlx = checkpoint.pipeline, checkpoint.mlx
        traced.parts = trace_parts(family, m, context)
        traced.graph = graph = Graph(family.forward(m))
        traced.indexers = m.indexers
        traced.towers = stored_towers(m, graph, checkpoint.config or {})
        if gguf:
            keys.gguf_keys(m, checkpoint.config or {})
        else:
            if m.task == GENERATE or m.task.encoder_decoder:
                keys.cache_keys(m, graph)
            if rival and not _computes_the_same(rival, checkpoint.config or {}, m, graph):
                named = classes.declared(checkpoint.config or {}).name
                why = f"architectures names {named}, which computes another model than the model_type {name} does"
                traced.findings.refuse(classes.mismatch(why))
            _account_unread_keys(m, checkpoint)
        if not config_only:
            tensors.account(m, graph, waived, checkpoint, [part.graph for part in traced.parts])
            traced.tied_copy = m.tied_copy
            traced.inert = {*m.inert, *m.buffers}
        else:
            traced.implied = m.inert
    except ConfigError as error:
        depths = tensors.other_depth(m) if m else ""  # a list with an entry for each layer fails first
        advice = _GGUF_CONFIG if gguf and error.code == "program.config" else ""
        traced.findings.refuse(Program(str(error), code=error.code, key=error.key, detail=depths, advice=advice))
    except ShapeError as error:
        why = f"the config's sizes do not fit together: {error}"
        traced.findings.refuse(Program(why, code="program.config", advice=_GGUF_CONFIG if gguf else ""))
    if m:
        traced.findings.extend(m.findings)
        traced.task, traced.tensors, traced.layers, traced.limit = m.task, m.tensors, m.depth, m.limit
        traced.vocabulary = m.vocabulary or None
        traced.keys, traced.given = keys_read(m.config, *m.blocks)
    if traced.findings.refusals:
        _fold_names(checkpoint, traced.findings, waived)
    return traced


def _account_unread_keys(m: Builder, checkpoint: Checkpoint) -> None:
    if checkpoint.claimed_family:
        from enginecheck.families.claims import refuse_unread_keys

        refuse_unread_keys(m)
    else:
        keys.unread_rope_keys(m)
        keys.unread_keys(m.config, m.family.inert, m.findings)


def _fold_names(checkpoint: Checkpoint, findings: Findings, waived: Callable[[Refusal], bool]) -> None:
    """An adapter, weights that were not gathered or an MLX export explain whatever else is wrong with the names."""
    if any(".lora_" in name and not waived(UnreadTensor(name)) for name in checkpoint.tensors):
        from enginecheck.families import unknown_family

        kept = [each for each in findings.refusals if not isinstance(each, MissingTensor | UnreadTensor)]
        findings.refusals[:] = [unknown_family.adapter(checkpoint), *kept]
    causes = ("program.adapter", "program.not-gathered", "program.mlx-export")
    if any(each.code in causes for each in findings.refusals):
        findings.refusals[:] = [each for each in findings.refusals if each.code != "program.wrapper-prefix"]


def _gguf_builder(checkpoint: Checkpoint, family: Family, architecture: str, context: int | None) -> Builder:
    metadata = checkpoint.config or {}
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


def _loaded_tensors(checkpoint: Checkpoint, family: Family, config: Config, findings: Findings) -> names.Tensors:
    """The tensors under the names that the declared class loads."""
    class_name = classes.declared(checkpoint.config or {}).name or "transformers"
    stored = names.as_loaded(checkpoint.tensors, family, class_name, findings)
    if family.task == GENERATE and not (config.knows("tie_word_embeddings") and config.get("tie_word_embeddings")):
        stored = names.with_loaded_head(stored, family, class_name, findings)
    return stored


def _computes_the_same(rival: str, values: Mapping[str, Any], m: Builder, graph: Graph) -> bool:
    """Whether the class of another family makes the same program of this config, in one pass and with its cache."""
    from enginecheck.program.canonical import canonical

    try:
        family, config, _ = choosing.choose(rival, values, Findings(), redirect=False)
        if classes.declared(values).is_of(*m.family.classes):  # transformers renames tensors by the model_type
            family = replace(family, names={**family.names, **m.family.names}, renamed=m.family.renamed)
            family = replace(family, bodies=(*m.family.bodies, *family.bodies))
        other = Builder(replace(family, task=m.task), config, m.tensors, m.context)
        other.pipeline, other.mlx = m.pipeline, m.mlx
        theirs = Graph(family.forward(other))
        if m.task == GENERATE:
            keys.cache_keys(other, theirs)
    except (ConfigError, ShapeError):
        return False
    same = _nodes(canonical(graph, m.context)) == _nodes(canonical(theirs, m.context))
    return same and set(other.findings.refusals) <= set(m.findings.refusals)


def _nodes(graph: Graph) -> list[object]:
    numbers = {node: number for number, node in enumerate(graph)}
    return [(node.op, node.shape, node.attrs, [each and numbers[each] for each in node.inputs]) for node in graph]
