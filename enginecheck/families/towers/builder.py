"""How a tower is declared, and what its `forward` works with."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.conventions import Conventions
from enginecheck.loader import TensorInfo
from enginecheck.program import Graph, TracedTensor, towers
from enginecheck.program.task import EMBED_IMAGES, Task
from enginecheck.program.towers import Splice
from enginecheck.refusals import Program


@dataclass(frozen=True, eq=False, repr=False)
class Tower(Conventions):
    """Its `defaults` are those of `vision_config`, and its `heads` the prefixes that its projector may be under."""

    forward: Callable[["TowerBuilder"], TracedTensor]
    processor: str  # which of `examine/processor.py` makes its pixels
    outer: Mapping[str, Any]  # the keys that it reads at the config's top level, with their defaults
    outer_aliases: Mapping[str, str] = field(default_factory=dict)
    # Where `vision_config.model_type` chooses the tower: each known one's keys. The first is the default.
    types: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    unstated: Mapping[str, Any] = field(default_factory=dict)  # the `vision_config` of a config that has none
    task: Task = field(default=EMBED_IMAGES, kw_only=True)
    inert_tensors: Collection[str] = field(default=(r".*\.(inv_freq|freqs_ci)",), kw_only=True)


class TowerBuilder(Builder):
    """`limit` is the most patches in one step, and `forward` sets `splice`."""

    pixels: TracedTensor
    grid: TracedTensor

    def __init__(
        self,
        tower: Tower,
        config: Config,
        outer: Config,
        tensors: Mapping[str, TensorInfo],
        text: Builder,
        graph: Graph,
    ) -> None:
        super().__init__(tower, config, tensors)
        self.outer, self.text, self.text_graph = outer, text, graph
        self.splice = Splice(self.token("image_token_id"))
        self.side = 0  # the patches along each side of a picture, if its size is fixed

    def token(self, key: str) -> int:
        """An id at the config's top level. Text needs none of them, so a null is no damage."""
        if self.outer.get(key) is None:
            self.misfit(f"a picture with a null {key}", key)
            return 0
        return self.outer.count(key)

    def patches(
        self, channels: int, token: towers.ClassToken = "none", channels_last: bool = False, signed: bool = False
    ) -> TracedTensor:
        """The picture, cut up."""
        size = self.config.size("patch_size")
        self.pixels = self.tracer.input("pixels", (channels, "height", "width"))
        self.grid = towers.patch_grid(self.pixels, size, token)
        return towers.patchify(self.pixels, size, token, channels_last, signed)

    def fix_size(self, extra: int = 0) -> int:
        """Take pictures of `image_size` alone. Gives the number of their patches and the `extra` tokens."""
        self.side = self.config.size("image_size") // self.config.size("patch_size")
        if not self.side:
            raise self.config.invalid("image_size", "at least one patch")
        self.limit = self.side**2 + extra
        return self.limit

    def misfit(self, why: str, key: str) -> None:
        """Record sizes with which transformers loads the tower and runs text, and fails on any picture."""
        self.findings.refuse(Program(why, code="program.unlowered", key=key))

    def projector(self, module: str) -> str:
        """The role of a module beside the tower's body, under the prefix that it is stored with."""
        starts = [f"{head}{module}" for head in self.family.heads]
        return "//" + next(
            (start for start in starts if any(name.startswith(start) for name in self.tensors)), starts[0]
        )
