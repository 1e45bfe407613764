"""`check`: whether a target computes the model in a source."""

from collections.abc import Iterable
from dataclasses import replace

from enginecheck.checks.judging import judge
from enginecheck.examine.examined import Examined
from enginecheck.examine.headers import examine
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.loader import Progress
from enginecheck.lowering import load_target
from enginecheck.lowering.target import TargetLike
from enginecheck.refusals import Report


def examine_fully(source: Source, options: Options) -> Examined:
    """Every check that `options` ask for and that needs no target. Each imports its own modules, which are heavy."""
    examined = examine(source, options)
    if options.deep:
        from enginecheck.checks.deep_check import check_deep

        check_deep(examined)
    if options.base is not None:
        from enginecheck.checks.drift import drift

        base = examine(options.base, replace(options, config=None, deep=False, adapter=None, mmproj=None))
        examined.findings.extend(drift(examined, base, options.context))
    if options.adapter is not None:
        from enginecheck.checks.adapter import review_adapter

        review_adapter(examined, options.adapter, options.deep, options.progress)
    return examined


def check(
    source: Source,
    target: TargetLike = "builtin",
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] | None = (),
    deep: bool = False,
    *,
    memory: int | str | None = None,
    precision: str = "exact",
    sessions: int = 1,
    tensor_parallel: int = 1,
    kv_dtype: str | None = None,
    gpu: str | float | None = None,
    config_only: bool = False,
    text_only: bool = False,
    as_family: str | None = None,
    base: Source | None = None,
    adapter: Source | None = None,
    mmproj: Source | None = None,
    progress: Progress | None = None,
) -> Report:
    """Whether `target` computes the model in `source`, and if not, every reason.

    With a `base`, the source is a fine-tune of that model, and is refused for any drift from it. A LoRA
    `adapter` is checked against the source, which is its base. `memory` is that of each of the
    `tensor_parallel` devices, which must hold `sessions` sessions of the whole context. `kv_dtype` is the cache's
    type, by the engine's own name. `gpu` is a name such as "H100", or a compute capability such as 9.0.
    `text_only` leaves a language model's towers unchecked, and `mmproj` names the file that holds a GGUF's.
    `precision` is that of `load`, and sizes the builtin engine's cache.
    `as_family` is your claim that a checkpoint of an unknown `model_type` computes what that family does.
    Raises CheckpointError for what is no readable checkpoint, and TargetError for what is no valid target.
    """
    allowed = load_target(target)
    options = Options(
        context=context,
        config=config,
        ignore=ignore,
        deep=deep,
        config_only=config_only,
        text_only=text_only,
        as_family=as_family,
        memory=memory,
        precision=precision,
        sessions=sessions,
        tensor_parallel=tensor_parallel,
        kv_dtype=kv_dtype,
        gpu=gpu,
        base=base,
        adapter=adapter,
        mmproj=mmproj,
        progress=progress,
    )
    return judge(examine_fully(source, options), allowed)
