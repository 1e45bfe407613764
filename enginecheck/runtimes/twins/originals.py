"""The source as a twin copies it: its config, and the name and format of each tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from enginecheck.examine.examined import Examined
from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.declared import declared_scheme
from enginecheck.loader.formats.layout import Layout, Parts
from enginecheck.loader.formats.schemes import CONFIG_KEYS, declared_blocks
from enginecheck.loader.formats.sizes import declared_sizes
from enginecheck.loader.formats.types import DECODABLE, FLOATS, GGML_BY_NAME, REFUSED, SPECIALISED
from enginecheck.lowering import Plan
from enginecheck.lowering.admission import roles
from enginecheck.refusals import Findings
from enginecheck.runtimes.twins.refusals import QUANTISATION, NoTwin
from enginecheck.runtimes.twins.schemes import usual_parts

_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True, eq=False)
class Original:
    """`floats` is the format of a tensor that the source does not show. `in_floats` says that a scheme was dropped."""

    examined: Examined
    plan: Plan
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    floats: str
    in_floats: bool = False

    @property
    def gguf(self) -> bool:
        """Whether the container is GGUF."""
        return self.examined.checkpoint.container == "gguf"

    def without_quantisation(self) -> "Original":
        """The same model in floats."""
        tensors = {
            name: info if info.format in FLOATS else info._replace(format=self.floats, parts=None)
            for name, info in self.tensors.items()
        }
        return replace(self, config=_without_scheme(self.config), tensors=tensors, in_floats=True)

    def with_quantisation(self) -> "Original":
        """With the layouts that a config alone declares. Raises NoTwin for one that a twin cannot be written in."""
        source = self if self.examined.traced.tensors else replace(self, tensors={**self.tensors, **_declared(self)})
        for name in self.plan.graph.weights:
            if (info := source.tensors.get(name)) and (info.format not in DECODABLE or info.format in SPECIALISED):
                raise NoTwin(QUANTISATION, f"a twin cannot be written in {info.format.removeprefix(REFUSED)}", name)
        return source


def read_original(examined: Examined) -> Original:
    """Raises NoTwin unless it is a language model with a whole plan."""
    plan, config = examined.plan, examined.checkpoint.config or {}
    if plan and not examined.unlowered and (task := examined.traced.task) and not examined.traced.generates:
        what = f"the task {task.name}" + " by an encoder-decoder" * task.encoder_decoder
        raise NoTwin("twin.no-program", f"only decoders that generate text can be probed, and this model has {what}")
    if not plan or examined.unlowered or not examined.traced.generates:
        raise NoTwin("twin.no-program", "a twin needs a language model whose program enginecheck can compute")
    if examined.checkpoint.stored:
        raise NoTwin("twin.spelling", "a twin cannot keep Ollama's own spelling of this GGUF's keys and tensors")
    blocks = [block for block in (config, config.get("text_config")) if isinstance(block, Mapping)]
    named = (str(block.get(key)) for block in blocks for key in ("dtype", "torch_dtype"))
    floats = next((_DTYPES[name] for name in named if name in _DTYPES), "F32")
    tensors = examined.traced.tensors or {
        name: TensorInfo(name, floats, tuple(map(int, shape)), 0, 0, 0) for name, shape in plan.graph.weights.items()
    }
    return Original(examined, plan, config, dict(tensors), floats)


def tile_of(info: TensorInfo) -> tuple[int, int]:
    """What a matrix's rows and columns should be multiples of, to fill its format's blocks, groups and words."""
    if isinstance(info.parts, Parts):
        layout = info.parts.layout
        word = 32 if layout.packed else 1
        return max(layout.tile[0], word), max(layout.tile[1], word)
    return 1, GGML_BY_NAME[info.format].block if info.format in GGML_BY_NAME else 1


def _declared(source: Original) -> dict[str, TensorInfo]:
    """The matrices that a config alone declares to be quantised, with the parts that the scheme's makers store."""
    checkpoint = replace(source.examined.checkpoint, findings=Findings())
    scheme = declared_scheme(checkpoint, declared_blocks(source.config), floats_only=False)
    if scheme is None:
        return {}
    if scheme.layouts is None:
        raise NoTwin(QUANTISATION, f"a twin cannot be written in {scheme.name}", scheme.key)
    by_role = [(role, name) for role, names, _ in roles(source.plan.graph) for name in names if role != "vector"]
    shapes = {name: source.tensors[name].shape for _, name in by_role}
    found = declared_sizes(checkpoint, shapes, [name for role, name in by_role if role == "embedding"], 2) or {}
    for name, info in found.items():
        if info.format in SPECIALISED:
            raise NoTwin(QUANTISATION, f"a twin cannot be written in {info.format}", scheme.key)
        layout: Layout | None = next(iter(scheme.layouts(name.removesuffix(".weight"))), None)
        stacked = len(info.shape) > 2 and layout and layout.format != "MXFP4" and "_inv" not in layout.scale
        if layout is None or stacked:
            raise NoTwin(QUANTISATION, f"the config alone does not show how {scheme.name} stores {name}", scheme.key)
        found[name] = info._replace(parts=usual_parts(name, layout, source.floats))
    return found


def _without_scheme(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    return kept | {key: _without_scheme(kept[key]) for key in ("text_config",) if isinstance(kept.get(key), Mapping)}
