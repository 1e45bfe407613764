"""Applies whatever scheme a checkpoint declares to its tensors: a decodable one, a refused one, or none."""

from collections.abc import Mapping

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats import bitsandbytes, mlx, mlx_layout
from enginecheck.loader.formats.declared import INVALID, declared_scheme
from enginecheck.loader.formats.folding import Folding
from enginecheck.loader.formats.layout import Scheme
from enginecheck.loader.formats.methods import AUTO_FP8
from enginecheck.loader.formats.quant_config import note_activations
from enginecheck.loader.formats.refused import Modules, fold_refused, guess_scheme, quantised_modules, with_others
from enginecheck.refusals import Format

# These round activations or the cache, and leave the weights' meaning alone.
_ACTIVATION_ENDINGS = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point")),
    *(".kv_scale", ".prob_scale", ".input_scale_ub", ".input_global_scale", ".qscale_act"),
    *(".activation_scale", "_proj_activation_scale", "_proj_input_scale"),
)


def apply_scheme(checkpoint: Checkpoint, blocks: Mapping[str, object], floats_only: bool) -> None:
    """Fold the tensors by the declared scheme. `blocks` are the config's quantisation blocks."""
    scheme = declared_scheme(checkpoint, blocks, floats_only)
    if scheme is None:
        _refuse_undeclared(checkpoint)
        return
    _drop_activation_scales(checkpoint, note=scheme.layouts is not None)
    if scheme.layouts is None:
        _refuse_scheme(checkpoint, scheme)
        return
    layouts = scheme.layouts
    if scheme.name == bitsandbytes.NAME:
        layouts = bitsandbytes.stated_layouts(checkpoint, layouts)
    used = Folding(checkpoint, scheme, layouts).run()
    if scheme.name == mlx.NAME:
        mlx_layout.respell(checkpoint)
    if AUTO_FP8 in used and not scheme.strict:
        message = "the FP8 scales are named weight_scale; the engine applies them, but transformers drops them"
        checkpoint.findings.warn("quant.unread-by-transformers", message, scheme.key)


def _drop_activation_scales(checkpoint: Checkpoint, note: bool) -> None:
    names = [name for name in checkpoint.tensors if name.endswith(_ACTIVATION_ENDINGS)]
    checkpoint.activation_scales = frozenset(names)
    for name in names:
        del checkpoint.tensors[name]
    if names and note:
        note_activations(checkpoint.findings, names[0])


def _refuse_scheme(checkpoint: Checkpoint, scheme: Scheme) -> None:
    modules = quantised_modules(checkpoint.tensors)
    fold_refused(checkpoint.tensors, modules, scheme.name, scheme.bits)
    if scheme.name != INVALID:
        first, detail = next(iter(modules), "the model"), with_others("", len(modules))
        checkpoint.findings.refuse(Format(first, scheme.name, code="quant.scheme", key=scheme.key, detail=detail))


def _refuse_undeclared(checkpoint: Checkpoint) -> None:
    found: dict[str, Modules] = {}
    for weight, module in quantised_modules(checkpoint.tensors).items():
        if name := guess_scheme(module):
            found.setdefault(name, {})[weight] = module
    for name, modules in found.items():
        fold_refused(checkpoint.tensors, modules, name, 8 if name in ("FP8", "scaled integers") else 4)
        first, module = next(iter(modules.items()))
        bare = len(module) == 1 and name == "FP8"
        detail = "without its scales" if bare else "the config declares no quantisation"
        code = "quant.no-scales" if bare else "quant.undeclared"
        checkpoint.findings.refuse(Format(first, name, code=code, detail=with_others(detail, len(modules))))
    if found:
        _drop_activation_scales(checkpoint, note=False)
