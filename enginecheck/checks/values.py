"""`--deep`: what only the weights' values can show. They are streamed, and never held."""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np

from enginecheck.engine.compile.views import Views
from enginecheck.families import Traced
from enginecheck.loader import Progress
from enginecheck.loader.formats.scan import count_nonfinite, is_all_zero
from enginecheck.loader.formats.types import DECODABLE
from enginecheck.loader.stored import Stored
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.units.base import name_of
from enginecheck.lowering.units.ffn import Experts
from enginecheck.lowering.units.stream import Block, Embedding, Head
from enginecheck.program import Graph
from enginecheck.program.interpreter import interpret
from enginecheck.refusals import Findings, Values
from enginecheck.refusals.words import and_more, listed

_MOST_LISTED = 20  # after a diverged run, every tensor has NaN
_LIMITS = (".input_min", ".input_max", ".output_min", ".output_max")  # of a clipped projection; infinite for none
_SAMPLED_ROWS = 256
_UNTRAINED = 0.01  # of a typical row's length
_BYTES_AT_ONCE = 64 << 20  # between two reports of progress


class WeightScan:
    """One checkpoint's readable weights, by the names that its program has."""

    def __init__(self, weights: Weights, traced: Traced, findings: Findings) -> None:
        self._weights, self._findings = weights, findings
        # Buffers and parts that are left out may hold infinities, as a mask does.
        names = traced.weights if traced.graph else traced.tensors
        found = ((name, traced.tensors.get(name)) for name in names)
        self._tensors = {name: info for name, info in found if info and info.format in DECODABLE and info.nbytes}
        self._others = [info for name, info in traced.tensors.items() if name not in names]
        self._shapes = traced.weights

    def _sound(self, name: str | None) -> Stored | None:
        info = self._tensors.get(name or "")
        return self._weights[info.name] if info and info.shape == self._shapes.get(name or "") else None

    def values(self, progress: Progress | None) -> list[str]:
        """Refuse NaN and Inf, and warn of matrices that are all zero. Gives the names of those."""
        done, total = 0, sum(info.nbytes for info in self._tensors.values())
        spoiled, empty = [], []
        for info in sorted(self._tensors.values(), key=lambda info: (info.file, info.offset)):
            tensor, nan, inf = self._weights[info.name], 0, 0
            for piece in _pieces(tensor, info.nbytes):
                counts = count_nonfinite(piece)
                nan, inf = nan + counts[0], inf + counts[1]
                if progress:
                    progress("Checking weights", done := done + info.nbytes * piece.rows // tensor.rows, total)
            inf = 0 if info.name.endswith(_LIMITS) else inf
            if nan or inf:
                what = " and ".join(f"{count:,} {kind}" for count, kind in ((nan, "NaN"), (inf, "Inf")) if count)
                spoiled.append(Values(info.name, what))
            elif len(info.shape) > 1 and is_all_zero(tensor):
                empty.append(info.name)
            tensor.release()
        if progress:
            progress("Checking weights", total, total)
        if rest := spoiled[_MOST_LISTED:]:
            spoiled[_MOST_LISTED:] = [
                Values(rest[0].tensor, rest[0].what, detail=and_more("", len(rest) - 1, "tensors"))
            ]
        self._findings.refusals += spoiled
        for name in empty[:_MOST_LISTED]:
            self._findings.warn("values.all-zero", f"{name} is all zero", name)
        if others := empty[_MOST_LISTED:]:
            self._findings.warn("values.all-zero", f"also all zero: {listed(others, 2)}")
        self._left_out()
        return empty

    def _left_out(self) -> None:
        readable = [info.name for info in self._others if info.format in DECODABLE and info.nbytes]
        if spoiled := [name for name in readable if count_nonfinite(self._weights[name])[0]]:
            message = f"outside the checked program, there is NaN in {listed(spoiled, 2)}"
            self._findings.warn("values.nan-left-out", message, spoiled[0])

    def routers(self, plan: Plan) -> None:
        """Warn of experts whose scores are equal for every token, since no rule says which of them is chosen."""
        units = [unit for step in plan.steps for unit in step.unit.parts() if isinstance(unit, Experts)]
        views, tied = Views(self._weights), {}
        for unit in units:
            gain = unit.router_norm.gain if unit.router_norm else None
            terms = [node for node in (unit.router.weight, unit.router.bias, unit.choice_bias) if node]
            names = [name for node in (*terms, gain) if node for name in Graph(node).weights]
            if unit.routing.top < unit.router.width and all(map(self._sound, names)):
                rows, *biases = (interpret(Graph(node), views).reshape(unit.router.width, -1) for node in terms)
                with np.errstate(all="ignore"):
                    rows = rows * views.vector(gain) if gain else rows
                # Adding zero makes -0.0 and 0.0 the same bytes.
                counts = Counter(row.tobytes() for row in np.hstack([rows, *biases]) + 0.0 if np.isfinite(row).all())
                if (most := max(counts.values(), default=0)) > 1:
                    tied[names[0]] = f"{most} of its {unit.router.width} experts"
        if tied:
            first, *rest = tied
            others = f", and so do {len(rest):,} more routers" if rest else ""
            message = f"{first} gives {tied[first]} the same score{others}: engines differ in which they choose"
            self._findings.warn("values.tied-router", message, first)

    def stop_rows(self, plan: Plan, stops: Collection[int]) -> None:
        """Warn of a stop token whose row is far shorter than the others, as one that was added and never trained is."""
        ends = [step.unit for step in plan.steps]
        nodes = [unit.table for unit in ends if isinstance(unit, Embedding)]
        nodes += [unit.projection.weight for unit in ends if isinstance(unit, Head)]
        for name in dict.fromkeys(map(name_of, nodes)):
            if table := self._sound(name):
                sample = np.linspace(0, table.rows - 1, _SAMPLED_ROWS).astype(np.intp)
                typical = np.median(np.linalg.norm(table.decode(sample), axis=1))
                for token in sorted(token for token in stops if 0 <= token < table.rows):
                    if np.linalg.norm(table.decode(slice(token, token + 1))) < _UNTRAINED * typical:
                        message = f"the row of the stop token {token} in {name} is next to zero, as if never trained"
                        self._findings.warn("values.untrained-stop-token", message, name)
                table.release()

    def norm_gains(self, plan: Plan) -> None:
        """Warn if most of the blocks' gains lie around 0 or around 2, where a lost or a doubled "1 + w" puts them."""
        branches = [branch for step in plan.steps if isinstance(step.unit, Block) for branch in step.unit.branches]
        gains = {norm.gain for branch in branches if (norm := branch.before or branch.after) and norm.gain}
        shifted: dict[str, list[str]] = {"0": [], "2": []}
        for gain in gains:
            if tensor := self._sound(name := name_of(gain)):
                values = tensor.decode(slice(None)) + gain.attrs.get("amount", 0)
                if (values < 0).mean() > 0.3 or not values.any():
                    shifted["0"].append(str(name))
                elif 1.7 < values.mean() < 2.4 and (values > 1).mean() > 0.95:
                    shifted["2"].append(str(name))
        for around, names in shifted.items():
            if len(names) > 0.75 * len(gains):
                message = f"norm gains lie around {around}, as if shifted by one: {listed(sorted(names), 2)}"
                self._findings.warn("values.shifted-norms", message, min(names))

    def differ(self, a: str, b: str) -> bool:
        """Whether two tensors of one shape hold different values."""
        first, second = self._sound(a), self._sound(b)
        if not first or not second:
            return False
        step = max(1, (1 << 20) // first.columns)
        for start in range(0, first.rows, step):
            pieces = [each.narrow(start, min(step, first.rows - start)) for each in (first, second)]
            equal = np.array_equal(pieces[0].decode(slice(None)), pieces[1].decode(slice(None)), equal_nan=True)
            for piece in pieces:
                piece.release()
            if not equal:
                return True
        return False


def _pieces(tensor: Stored, nbytes: int) -> Iterator[Stored]:
    step = max(1, tensor.rows * _BYTES_AT_ONCE // nbytes)
    for start in range(0, tensor.rows, step):
        yield tensor.narrow(start, min(step, tensor.rows - start))
