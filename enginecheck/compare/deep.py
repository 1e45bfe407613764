"""`diff --deep`: every tensor of both sides is compared, or is named as not checked."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from enginecheck.compare import outside
from enginecheck.compare.folding import Folded, fold
from enginecheck.compare.programs import Compared
from enginecheck.compare.rounding import Floats, Rounding
from enginecheck.compare.weights import Distance, Piece, WeightReader, distance, measure, pieces, ranked
from enginecheck.examine.examined import Examined
from enginecheck.loader import Progress, TensorInfo
from enginecheck.loader.formats.scan import count_nonfinite
from enginecheck.loader.formats.types import DECODABLE
from enginecheck.loader.weights import Weights
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.comparison import Difference, TensorError
from enginecheck.refusals.words import and_more, listed

_MOST_LISTED = 10
_BYTES_AT_ONCE = 16 << 20


@dataclass
class Weighed:
    """`programs` are the differences between the programs that remain once the weights are known."""

    programs: list[Difference]
    differences: list[Difference] = field(default_factory=list)
    errors: list[TensorError] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


@contextmanager
def _readers(a: Examined, b: Examined, progress: Progress | None) -> Iterator[tuple[WeightReader, WeightReader]]:
    with closing(Weights(a.checkpoint, progress)) as first, closing(Weights(b.checkpoint, progress)) as second:
        yield WeightReader(first, a.traced.tensors), WeightReader(second, b.traced.tensors)


def weigh(a: Examined, b: Examined, compared: Compared, findings: Findings, progress: Progress | None) -> Weighed:
    """The weights in the same places of two whole programs, and the other tensors by name."""
    for each in (a, b):
        for name in each.traced.graph.weights if each.traced.graph else ():
            if (format := each.traced.tensors[name].format) not in DECODABLE:
                raise CheckpointError(
                    f"{each.source}: {name} is stored as {format}, whose values cannot be read",
                    code="source.unreadable",
                )
    with _readers(a, b, progress) as readers:
        distances = {}
        for done, pair in enumerate(compared.weights, 1):
            distances[pair] = measure(*pair, *readers)
            if progress:
                progress("Comparing weights", done, len(compared.weights))
        folded = Folded(compared.differences, distances)
        if compared.differences and not any(each.certain for each in compared.differences):
            folded = fold((a, b), readers, compared, distances, findings, progress)
        measured = [
            (each.judged(readers[0].name(first), readers[1].name(second)), each)
            for (first, second), each in folded.distances.items()
        ]
        found = Weighed(folded.differences)
        measured += _by_name(a, b, readers, outside.pair_up(a, b), found, findings)
    return _concluded(found, measured, (a, b), findings)


def weigh_by_name(a: Examined, b: Examined, findings: Findings, progress: Progress | None) -> Weighed:
    """All the tensors, where there is no program to go by."""
    found = Weighed([])
    with _readers(a, b, progress) as readers:
        measured = _by_name(a, b, readers, outside.pair_up(a, b, everything=True), found, findings)
    return _concluded(found, measured, (a, b), findings)


def _by_name(
    a: Examined,
    b: Examined,
    readers: Sequence[WeightReader],
    names: outside.Outside,
    found: Weighed,
    findings: Findings,
) -> list[tuple[TensorError, Distance]]:
    parts, measured, unread, buffers = outside.without_buffers(a, b, names), [], [], []
    if a.checkpoint.container == b.checkpoint.container:
        found.differences += filter(None, [outside.lacking(parts)])
    for side, reader in enumerate(readers):
        if spoiled := [name for name in names.only[side] if _has_nan(reader, name)]:
            words = ("NaN", "no such tensor")[:: -1 if side else 1]
            found.differences.append(
                Difference("diff.weights", f"values of {listed(spoiled, 1)}", words[0], words[1], keys=(spoiled[0],))
            )
    for first, second in names.pairs:
        infos, keys = (readers[0].tensors[first], readers[1].tensors[second]), tuple(dict.fromkeys((first, second)))
        difference = None
        if infos[0].shape != infos[1].shape:
            ours, theirs = (str(list(info.shape)) for info in infos)
            difference = Difference("diff.tensors", f"shape of {first}", ours, theirs, keys=keys)
        elif all(info.format in DECODABLE for info in infos):
            items = [reader.weights[info.name] for reader, info in zip(readers, infos, strict=True)]
            streams = (pieces(item, item.rows if item.columns else 0, item.columns or 1) for item in items)
            apart = distance(_without_equal_infinities(zip(*streams, strict=True)))
            error = apart.judged(first, second)
            if first not in a.traced.inert or not error.excess or _has_nan_in(readers, (first, second)):
                measured.append((error, apart))
            else:
                buffers.append(first)
        elif infos[0].format != infos[1].format or any(info.parts or info.format.startswith("?") for info in infos):
            unread.append(first)
        elif not _same_bytes(a, b, infos):
            difference = Difference("diff.weights", f"values of {first}", infos[0].format, "other bytes", keys=keys)
        if difference and first in a.traced.inert:
            buffers.append(first)
        elif difference:
            found.differences.append(difference)
    if buffers:
        message = f"buffers that the logits do not depend on differ: {listed(buffers, 2)}"
        findings.note("diff.outside", message, buffers[0])
    if unread:
        found.unchecked.append(f"the values of {listed(unread, 1)} (their formats cannot be decoded)")
    return measured


def _has_nan(reader: WeightReader, name: str) -> bool:
    info = reader.tensors[name]
    return info.format in DECODABLE and info.nbytes > 0 and count_nonfinite(reader.weights[info.name])[0] > 0


def _has_nan_in(readers: Sequence[WeightReader], names: Sequence[str]) -> bool:
    return any(map(_has_nan, readers, names))


def _without_equal_infinities(pairs: Iterable[tuple[Piece, Piece]]) -> Iterator[tuple[Piece, Piece]]:
    """Masks and clipping limits legitimately hold infinities."""
    for a, b in pairs:
        if (both := np.isinf(a.values) & (a.values == b.values)).any():
            a, b = (_zeroed(each, both) for each in (a, b))
        yield a, b


def _zeroed(piece: Piece, where: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> Piece:
    def rounding(other: Floats, original: bool) -> Rounding:
        found = piece.rounding(other, original)
        return found._replace(typical=np.where(where, np.float32(0), found.typical))

    return Piece(np.where(where, np.float32(0), piece.values), piece.format, rounding)


def _same_bytes(a: Examined, b: Examined, infos: Sequence[TensorInfo]) -> bool:
    def read(side: Examined, info: TensorInfo, start: int) -> bytes:
        size = min(_BYTES_AT_ONCE, info.nbytes - start)
        return side.checkpoint.folder.read_range(side.checkpoint.files[info.file], info.offset + start, size)

    starts = range(0, infos[0].nbytes, _BYTES_AT_ONCE)
    return all(read(a, infos[0], start) == read(b, infos[1], start) for start in starts)


def _concluded(
    found: Weighed, measured: list[tuple[TensorError, Distance]], sides: Sequence[Examined], findings: Findings
) -> Weighed:
    found.errors = ranked(error for error, _ in measured)
    beyond = [each for each in found.errors if each.excess]
    # AWQ multiplies a matrix's columns by factors, and divides the norm or the matrix before it by them.
    awq = any(info.format == "AWQ" for side in sides for info in side.traced.tensors.values())
    differences = [
        Difference(
            "diff.weights",
            f"values of {each.a}",
            f"rounding explains an error of {each.allowed:.2g}",
            str(each.excess),
            keys=tuple(dict.fromkeys((each.a, each.b))),
            certain=each.error is None or not (awq or any(not other.certain for other in found.programs)),
        )
        for each in beyond
    ]
    if awq and beyond:
        findings.note(
            "diff.cannot-tell",
            "diff cannot tell a fine-tune from the scales that AWQ moves between tensors; see `verify --against`",
        )
    found.differences = _shortened(differences) + _shortened(found.differences)
    hiding = [(error, apart) for error, apart in measured if apart.quantised and error.error]
    if hiding and not beyond:
        formats = ", ".join(sorted({format for _, apart in hiding for format in apart.quantised}))
        allowed = np.median([error.allowed for error, _ in hiding])
        message = (
            f"rounding to {formats} could hide a fine-tune that moved the quantised weights by under {allowed:.1%}"
        )
        findings.note("diff.rounding", message)
    return found


def _shortened(found: list[Difference]) -> list[Difference]:
    if rest := found[_MOST_LISTED:]:
        last = found[_MOST_LISTED - 1]
        return [*found[: _MOST_LISTED - 1], replace(last, what=and_more(last.what, len(rest), "tensors"))]
    return found
