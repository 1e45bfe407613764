"""A LoRA adapter as peft saves it, held against its base by their headers alone."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from enginecheck.families.accounts.tensors import pattern
from enginecheck.families.family import Family, Wrapper
from enginecheck.families.registry import declaration
from enginecheck.loader import Checkpoint, Progress, open_adapter
from enginecheck.loader.faults import Damaged
from enginecheck.loader.formats.types import FLOATS
from enginecheck.loader.jsontext import parse_file
from enginecheck.lowering.admission import roles
from enginecheck.lowering.units.base import name_of
from enginecheck.lowering.units.stream import Embedding, Head
from enginecheck.refusals import CheckpointError, Findings, Format, MissingTensor, Program, Refusal, Shape, UnreadTensor
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.words import and_more, listed

if TYPE_CHECKING:
    from enginecheck.examine.examined import Examined

CONFIG = "adapter_config.json"
RESIZED = "adapter.resized"

_START = "base_model.model."
_PART = re.compile(r"(.+)\.lora_(?:(A|B)\.weight|(B\.bias)|embedding_(A|B)|(magnitude)_vector(?:\.weight)?)")
_TWIN = re.compile(r"\.(modules_to_save|original_module)\.")  # peft saves a resized module under these names too
# The keys that are read here, and those that only concern training. Any other that is set names a variant.
_KNOWN = re.compile(
    r"_.*|r|lora_(alpha|dropout|bias)|(rank|alpha|layers)_pattern|(target|exclude)_modules|layers_to_transform|bias"
    r"|modules_to_save|use_(rslora|dora)|fan_in_fan_out|init_lora_weights|(peft|task)_type|peft_version|auto_mapping"
    r"|base_model_name_or_path|revision|inference_mode|megatron_core|qalora_group_size|ensure_weight_tying"
    r"|(runtime|eva|loftq)_config|merge_weights"
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others rewrite the base as it is loaded


class Update(NamedTuple):
    """W + scale * B @ A, transposed if the base is stored [in, out]. The strings name the adapter's tensors."""

    a: str
    b: str
    scale: float
    transposed: bool
    bias: str | None
    magnitude: str | None  # DoRA's length for each output


@dataclass
class Adapter:
    """What an adapter does to each tensor of its base, by the names in the base's program."""

    checkpoint: Checkpoint
    findings: Findings = field(default_factory=Findings)
    config: Mapping[str, Any] = field(default_factory=dict)
    fitted: bool = False  # its tensors were held against the base's
    replaced: dict[str, str] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)
    vocabulary: int | None = None  # if it differs from the base's
    untied: tuple[str, str] | None = None  # a head that the base ties and the adapter sets apart, and the embedding


def adapter_findings(examined: "Examined", adapter: str | os.PathLike[str]) -> Findings:
    """Every reason why peft would not apply the adapter to this base as it was trained."""
    return read_adapter(examined, adapter).findings


def read_adapter(examined: "Examined", source: str | os.PathLike[str], progress: Progress | None = None) -> Adapter:
    """Raises CheckpointError for what is no readable adapter."""
    checkpoint = open_adapter(source, progress)
    adapter, where = Adapter(checkpoint), without_secrets(source)
    if "gguf" in (checkpoint.container, examined.checkpoint.container):
        why = "an adapter is applied only where it and its base are both safetensors"
        adapter.findings.refuse(Program(why, code="adapter.container"))
        return adapter
    if (data := checkpoint.folder.read(CONFIG)) is None:
        raise CheckpointError(
            f"{where} has no {CONFIG}, so it is no adapter that peft saved.", code="source.not-a-checkpoint"
        )
    try:
        adapter.config = config = parse_file(data, CONFIG, adapter.findings)
    except Damaged as fault:
        raise CheckpointError(f"{CONFIG} in {where} {fault}", code=fault.code) from None
    adapter.findings.refusals += _variants(config)
    if examined.plan and not adapter.findings.refusals:
        try:
            _Reader(examined, adapter, config).read()
            adapter.fitted = True
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            adapter.findings.refuse(Program(f"{CONFIG} is not valid: {error}", code="adapter.config", key=CONFIG))
        adapter.findings.refusals = _folded(adapter.findings.refusals)
    return adapter


def _variants(config: Mapping[str, Any]) -> list[Refusal]:
    keys = [key for key, value in config.items() if value and not _KNOWN.fullmatch(key)]
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        keys.append("init_lora_weights")
    if config.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        keys.append("task_type")
    if config.get("peft_type") != "LORA":
        keys = ["peft_type"]
    return [_variant(f"{key[:80]} is {config.get(key)!r:.80}", key) for key in keys]


def _variant(what: str, key: str) -> Refusal:
    return Program(f"a kind of adapter that is not computed: {what}", code="adapter.variant", key=key)


def _folded(refusals: list[Refusal]) -> list[Refusal]:
    """One refusal for the same fault in every layer."""
    groups: dict[tuple[str, str], list[Refusal]] = {}
    for each in dict.fromkeys(refusals):
        groups.setdefault((each.code, pattern(each.key or "")), []).append(each)
    return [replace(first, detail=and_more(first.detail, len(rest), "like it")) for first, *rest in groups.values()]


class _Reader:
    def __init__(self, examined: "Examined", adapter: Adapter, config: Mapping[str, Any]) -> None:
        self.adapter, self.config, self.stored = adapter, config, adapter.checkpoint.tensors
        self.refuse = adapter.findings.refuse
        graph = examined.traced.graph
        self.shapes: dict[str, tuple[Any, ...]] = {name: info.shape for name, info in examined.traced.tensors.items()}
        self.shapes |= graph.weights if graph else {}
        uses = list(roles(examined.plan.graph)) if examined.plan else []
        self.matrices = {name: flipped for role, names, flipped in uses if role != "vector" for name in names}
        self.tables = {name for role, names, _ in uses if role == "embedding" for name in names}
        self.family: Family | Wrapper = declaration(str(examined.traced.family))
        units = [step.unit for step in examined.plan.steps] if examined.plan else []
        self.table = next((name_of(unit.table) for unit in units if isinstance(unit, Embedding)), None) or ""
        self.head = next((name_of(unit.projection.weight) for unit in units if isinstance(unit, Head)), None) or ""
        self.tied = bool(self.table) and self.head == self.table
        if self.tied:  # peft treats the two modules apart, although they share a tensor
            self.head = f"{self.family.heads[0]}.weight"
            self.shapes[self.head] = self.shapes[self.table]

    def base_name(self, name: str) -> str | None:
        """The base's name for a parameter, which peft names as it is in memory."""
        bodies, heads = self.family.bodies, self.family.heads
        others = [body + name.removeprefix(own) for own in bodies if name.startswith(own) for body in bodies]
        if name.rpartition(".")[0] in heads:
            others = [f"{self.head.rpartition('.')[0]}.{name.rpartition('.')[2]}"]
        return next((each for each in (name, *others) if each in self.shapes), None)

    def read(self) -> None:
        modules: dict[str, dict[str, str]] = {}
        copies: set[str] = set()
        for name, info in self.stored.items():
            own = name.removeprefix(_START)
            if info.format not in FLOATS:
                self.refuse(Format(name, info.format, code="adapter.format"))
            elif own == name:
                self.unread(name, f"peft loads only the names that start with {_START}")
            elif (plain := _TWIN.sub(".", name)) != name and plain in self.stored:
                continue
            elif part := _PART.fullmatch(own):
                modules.setdefault(part[1], {})[next(filter(None, part.groups()[1:]))] = name
            elif "lora_" not in own and (base := self.base_name(own.replace(".base_layer.", "."))):
                self.adapter.replaced[base] = name
                copies |= {base} if self.is_copied(own) else set()
            else:
                self.unread(name, "the base has no such tensor")
        if self.config.get("ensure_weight_tying"):
            copies -= {self.table, self.head}
        self.whole_tensors(copies)
        for module, parts in modules.items():
            self.low_rank(module, parts)
        self.untouched(modules)
        own_weights = copies | self.adapter.updates.keys()
        if self.tied and own_weights & {self.table, self.head}:
            self.adapter.untied = self.head, self.table
            if self.config.get("ensure_weight_tying") and not own_weights >= {self.table, self.head}:
                self.refuse(
                    _variant("ensure_weight_tying, with only one of the tied pair saved", "ensure_weight_tying")
                )
        elif self.tied:
            self.adapter.replaced.pop(self.head, None)
        if not self.stored:
            self.refuse(Program("the adapter holds no tensor", code="adapter.config"))

    def unread(self, name: str, why: str) -> None:
        self.refuse(UnreadTensor(name, code="adapter.unread", detail=why))

    def is_copied(self, name: str) -> bool:
        """Whether peft trained a copy of this module, which a tied one does not share."""
        module = name.rpartition(".")[0]
        return any(module.endswith(each) or f".{each}." in f".{name}" for each in self.names("modules_to_save"))

    def names(self, key: str) -> list[str]:
        value = self.config.get(key) or []
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise TypeError(f"{key} must be a list of names")
        return value

    def whole_tensors(self, copies: set[str]) -> None:
        replaced, ends = self.adapter.replaced, (self.table, self.head)
        if self.tied and (shared := [name for name in ends if name in replaced and name not in copies]):
            replaced |= {name: replaced[shared[0]] for name in ends if name not in replaced}
        grown = next((name for name in ends if name in replaced), None)
        old, new = (self.shapes[grown], self.stored[replaced[grown]].shape) if grown else ((), ())
        if grown and len(new) == 2 and new[0] not in (0, old[0]) and new[1] == old[1]:
            self.adapter.vocabulary = new[0]
            why = f"the adapter has {new[0]:,} tokens and the base {old[0]:,}, so peft loads it only after a resize"
            self.refuse(Program(why, code=RESIZED, key=replaced[grown]))
            for name in {*ends, f"{self.head.rpartition('.')[0]}.bias"} & self.shapes.keys():
                self.shapes[name] = (new[0], *self.shapes[name][1:])
                if name not in replaced:
                    self.refuse(MissingTensor(name, code="adapter.missing", detail="it has no rows for the new tokens"))
        for base, name in replaced.items():
            self.has_shape(name, self.shapes[base])

    def has_shape(self, name: str, shape: tuple[int, ...], why: str = "") -> None:
        if self.stored[name].shape != shape:
            self.refuse(Shape(name, shape, self.stored[name].shape, code="adapter.shape", detail=why))

    def setting(self, key: str, patterns: str, module: str) -> Any:
        table = self.config.get(patterns) or {}
        if not isinstance(table, dict):
            raise TypeError(f"{patterns} must be an object")
        found = next((table[each] for each in table if re.match(rf"(.*\.)?({each})$", module)), self.config.get(key, 8))
        if type(found) not in (int, float) or not math.isfinite(found) or (key == "r" and (found < 1 or found % 1)):
            raise TypeError(f"{key} is {found!r:.40}")
        return found

    def is_targeted(self, module: str) -> bool:
        def picks(key: str) -> bool:
            if isinstance(value := self.config.get(key), str):
                return bool(re.fullmatch(value, module))
            return any(f".{module}".endswith(f".{each}") for each in self.names(key))

        if picks("exclude_modules") or self.is_copied(f"{module}.weight"):
            return False
        wanted, layers = self.config.get("target_modules"), self.config.get("layers_to_transform")
        if wanted in (None, "all-linear"):  # peft chooses, and writes its choice down when it saves
            return True
        if layers in (None, []) or isinstance(wanted, str) or module in self.names("target_modules"):
            return picks("target_modules")
        layer = re.search(r"\.(\d{1,9})\.", module)
        return picks("target_modules") and bool(
            layer and int(layer[1]) in ([layers] if type(layers) is int else layers)
        )

    def low_rank(self, module: str, parts: Mapping[str, str]) -> None:
        base, first = self.base_name(f"{module}.weight"), next(iter(parts.values()))
        if not base or len(self.shapes[base]) != 2:
            return self.unread(first, "the base has no such matrix")
        follows = self.tied and self.config.get("ensure_weight_tying") and base in (self.table, self.head)
        if not (follows or self.is_targeted(module)):
            return self.unread(first, "target_modules does not pick it, so peft would pass it over")
        table = base in self.tables
        if table and self.config.get("use_dora"):
            return self.refuse(_variant("DoRA on an embedding", "use_dora"))
        transposed = table or self.matrices.get(base, False)
        outputs, inputs = self.shapes[base][:: -1 if transposed else 1]
        rank, alpha = (
            int(self.setting("r", "rank_pattern", module)),
            self.setting("lora_alpha", "alpha_pattern", module),
        )
        wanted: dict[str, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
        wanted |= {"magnitude": (outputs,)} if self.config.get("use_dora") else {}
        wanted |= {"B.bias": (outputs,)} if self.config.get("lora_bias") and not table else {}
        for part, shape in wanted.items():
            if part not in parts:
                self.refuse(MissingTensor(f"{_START}{module}.lora_{part}", code="adapter.missing"))
            elif part in "AB" and ("_embedding_" in parts[part]) != table:
                self.unread(parts[part], "it is named for another kind of module")
            else:
                self.has_shape(parts[part], shape, f"at rank {rank} over a base of {list(self.shapes[base])}")
        for part in parts.keys() - wanted.keys():
            self.unread(parts[part], "the config does not turn it on")
        if "B.bias" in wanted and not self.base_name(f"{module}.bias"):
            self.refuse(_variant("lora_bias on a module that has no bias", "lora_bias"))
        if parts.keys() == wanted.keys():
            scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
            update = Update(parts["A"], parts["B"], scale, transposed, parts.get("B.bias"), parts.get("magnitude"))
            self.adapter.updates[base] = update
        return None

    def untouched(self, modules: Mapping[str, object]) -> None:
        """What the config picks and the file lacks, as when the base has more layers than the adapter's had."""
        if self.config.get("target_modules") in (None, "all-linear"):
            return
        adapted = {self.base_name(f"{module}.weight") for module in modules}
        own = next((each for each in self.family.bodies if any(name.startswith(each) for name in modules)), "")
        body = next((each for each in self.family.bodies if self.table.startswith(each)), "")
        lacking = []
        for name in (*self.matrices, self.head):
            module = (name if name == self.head else own + name.removeprefix(body)).removesuffix(".weight")
            # A bank of experts is one parameter in memory, which no module name picks.
            if name not in adapted and ".experts." not in name and len(self.shapes.get(name, ())) == 2:
                lacking += [module] if self.is_targeted(module) else []
        if lacking:
            detail = f"target_modules picks {listed(dict.fromkeys(lacking), 3)}, for which nothing is stored"
            self.refuse(MissingTensor(f"{_START}{lacking[0]}.lora_A.weight", code="adapter.missing", detail=detail))
