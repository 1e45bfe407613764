"""The matrices that a call reads, and its division between a backend's kernels and NumPy's."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from enginecheck.engine import calls
from enginecheck.loader.stored import Stored


def weights(call: calls.Call) -> tuple[Stored, ...]:
    match call:
        case calls.Lookup():
            return (call.table,)
        case calls.MatMul():
            return tuple(product.matrix for product in call.products)
        case calls.BankMatMul():
            return call.bank
    return ()


def separate(call: calls.Call, readable: Callable[[Stored], object]) -> Iterator[tuple[calls.Call, bool]]:
    """The call, in two if only some of its matrices are `readable`, each part with whether its own are."""
    if isinstance(call, calls.MatMul):
        for read in (True, False):
            if products := tuple(each for each in call.products if bool(readable(each.matrix)) == read):
                yield replace(call, products=products), read
    else:
        yield call, all(map(readable, weights(call)))
