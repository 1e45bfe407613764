"""What two models that do not generate may differ in beside their programs: task, labels, prompts and length limit."""

from collections.abc import Iterator
from typing import Any

from enginecheck.compare.programs import Compared
from enginecheck.engine.encoder.labels import labels
from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.generation import generation_settings
from enginecheck.families.tasks import asks_to_embed
from enginecheck.loader.vocabulary import SETTINGS, SideFiles
from enginecheck.lowering.units.encoder import UnitLength
from enginecheck.lowering.units.stream import Embedding
from enginecheck.program.task import CLASSIFY, CLASSIFY_DECODED, TAG
from enginecheck.refusals import Findings
from enginecheck.refusals.comparison import Difference


def in_one_role(a: Examined, b: Examined) -> tuple[Examined, Examined]:
    """Two models as embedders, if both are that and one is more than a bare language model."""
    if not any(each.embedder or each.traced.encodes for each in (a, b)):
        return a, b
    if not all(each.traced.encodes or asks_to_embed(each.checkpoint) for each in (a, b)):
        return a, b
    return _as_embedder(a), _as_embedder(b)


def _as_embedder(one: Examined) -> Examined:
    return one.embedder or (
        one if one.traced.encodes else examine_checkpoint(one.checkpoint, one.options, one.source, True)
    )


def compare_tasks(a: Examined, b: Examined, compared: Compared, findings: Findings) -> list[Difference]:
    """Across containers, scaling to unit length becomes a note in place of a difference in `compared`."""
    first, second = (dict(_settings(each)) for each in (a, b))
    if a.checkpoint.container != b.checkpoint.container:
        scaling = [each for each in compared.differences if {each.a, each.b} == {UnitLength().describe(), "none"}]
        compared.differences[:] = [each for each in compared.differences if each not in scaling]
        lost = ["scaling to unit length"] * bool(scaling)
        lost += [what for what in _CALLERS if first.pop(what, None) != second.pop(what, None)]
        if lost:
            findings.note("diff.left-to-caller", f"a GGUF leaves these to its caller: {', '.join(lost)}")
    shared = first.keys() & second.keys()
    return [
        Difference("diff.task", what, str(first.get(what))[:200], str(second.get(what))[:200], keys=(key,))
        for what, key in _KEYS.items()
        if (what in shared or what in _CALLERS) and first.get(what) != second.get(what)
    ]


_CALLERS = {
    "length limit": "max_seq_length",
    "prompts": "prompts",
    "default prompt": "default_prompt_name",
    "prompt left out of the pooling": "include_prompt",
    "size that embeddings are cut to": "truncate_dim",
}
_KEYS = {"task": "architectures", "labels": "id2label", "pad token": "pad_token_id", **_CALLERS}
_KEYS |= {"type of a pair's second text": "type_vocab_size"}
_GENERATION = {
    "start": ("decoder's start token", "decoder_start_token_id"),
    "forced_first": ("forced first token", "forced_bos_token_id"),
    "forced": ("forced tokens", "forced_decoder_ids"),
    "suppressed": ("suppressed tokens", "suppress_tokens"),
    "suppressed_first": ("tokens suppressed at the start", "begin_suppress_tokens"),
    "bad_words": ("banned words", "bad_words_ids"),
    "languages": ("languages' tokens", "lang_to_id"),
    "language": ("language", "language"),
    "task": ("speech task", "task"),
    "no_timestamps": ("token for no timestamps", "no_timestamps_token_id"),
    "rate": ("sampling rate", "sampling_rate"),
    "fft": ("samples in a frame", "n_fft"),
}
_KEYS |= dict(_GENERATION.values())


def _settings(one: Examined) -> Iterator[tuple[str, Any]]:
    task, plan, checkpoint = one.traced.task, one.plan, one.checkpoint
    yield "task", task and task.name
    if plan and one.parts and not one.traced.encodes:
        for group in generation_settings(one):
            fields = {} if isinstance(group, str) else group._asdict()
            yield from ((_GENERATION[field][0], value) for field, value in fields.items() if field in _GENERATION)
    if plan and task in (CLASSIFY, CLASSIFY_DECODED, TAG):
        names = labels(checkpoint, plan.graph.output.size())
        yield "labels", [name.replace("LABEL_", "class ") for name in names]
    if plan and task == CLASSIFY:
        first = plan.steps[0].unit
        typed = isinstance(first, Embedding) and first.types and first.types.size(0) > 1
        yield "type of a pair's second text", int(bool(typed) and checkpoint.container != "gguf")
        if any(node.attrs.get("parts") == ("last",) for node in plan.graph):
            yield "pad token", (checkpoint.config or {}).get("pad_token_id")
    if pipeline := checkpoint.pipeline:
        settings, prompts = pipeline.settings, pipeline.settings.get("prompts")
        longest = SideFiles(checkpoint.folder).table(SETTINGS).get("model_max_length")
        longest = min(longest, one.traced.limit or longest) if isinstance(longest, int | float) else one.traced.limit
        yield "length limit", pipeline.of("Transformer").get("max_seq_length") or longest
        yield (
            "prompts",
            {name: text for name, text in prompts.items() if text} or None if isinstance(prompts, dict) else None,
        )
        yield "default prompt", settings.get("default_prompt_name")
        yield "prompt left out of the pooling", pipeline.of("Pooling").get("include_prompt") is False or None
        yield "size that embeddings are cut to", settings.get("truncate_dim")
