"""Open a source, and check all that its headers and small files show."""

from dataclasses import replace

from enginecheck.examine import tying
from enginecheck.examine.examined import TOKENIZER_UNCHECKED, Examined, examine_checkpoint
from enginecheck.examine.options import Options, Source
from enginecheck.loader import Checkpoint, open_checkpoint, open_config
from enginecheck.loader.formats.schemes import fold_quantized
from enginecheck.loader.modules import with_modules
from enginecheck.refusals.addresses import without_secrets
from enginecheck.text.checks import check_text_headers


def examine(source: Source, options: Options | None = None) -> Examined:
    """Raises CheckpointError if the source is unreadable.

    What `deep`, `base` and `adapter` ask for is left to the caller. The adapter may lie beside the weights.
    """
    options = options or Options()
    if options.config_only:
        checkpoint = open_config(source, options.config)
    else:
        checkpoint = open_checkpoint(source, config=options.config, progress=options.progress, adapter=options.adapter)
    if options.as_family is not None:
        from enginecheck.families.claims import claimed

        checkpoint = claimed(checkpoint, options.as_family)
    fold_quantized(checkpoint)
    if checkpoint.container == "gguf":
        from enginecheck.families.ollama.respelling import respelled

        checkpoint = respelled(checkpoint)
    examined = _with_modules(checkpoint, options, without_secrets(source))
    if checkpoint.container == "gguf" or options.mmproj is not None:
        from enginecheck.examine.mmproj import gguf_towers

        examined.towers += gguf_towers(checkpoint, options)
    traced, findings, context = examined.traced, examined.findings, options.context
    if traced.graph and traced.takes_text and context and traced.limit and context > traced.limit:
        message = f"a context of {context:,} is longer than the model's own, {traced.limit:,}"
        findings.warn("config.long-context", message)
    if options.config_only:
        examined.unchecked.append("tensors (only the config was seen)")
        return examined
    if traced.graph and traced.takes_text:
        check_text_headers(checkpoint, traced.vocabulary or 0, findings)
    if traced.graph and traced.parts and not traced.encodes:
        from enginecheck.examine.generation import generation_settings

        generation_settings(examined, findings)
    if not options.deep:
        examined.unchecked.append("weight values (--deep)")
        if traced.tied_copy and tying.seem_to_differ(checkpoint, *(traced.tensors[name] for name in traced.tied_copy)):
            tying.warn(checkpoint, traced.tied_copy[0], findings)
    if examined.has_tokenizer:
        examined.unchecked.append(TOKENIZER_UNCHECKED)
    return examined


def _with_modules(checkpoint: Checkpoint, options: Options, source: str) -> Examined:
    """A language model that sentence-transformers wraps still generates, and so is examined in both roles."""
    whole = checkpoint if options.config_only else with_modules(checkpoint)
    if not whole.pipeline:
        return examine_checkpoint(checkpoint, options, source)
    embedder = examine_checkpoint(whole, options, source, embed=True)
    plain = examine_checkpoint(replace(checkpoint, pipeline=whole.pipeline), options, source)
    if plain.traced.encodes:
        return embedder
    plain.embedder = embedder if embedder.traced.encodes else None
    return plain
