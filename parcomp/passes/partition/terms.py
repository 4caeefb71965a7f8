"""Factors for operators whose arguments say which dimension is which."""

from collections.abc import Callable, Hashable
from typing import Any

from torch.fx import Node

from parcomp.ir.graph import arguments, aten, packet, schema, val
from parcomp.passes.partition.factors import KEPT, REST, Factors

Reader = Callable[[Node], Factors | None]


def _ndim(node: Node) -> int:
    return int(val(node.all_input_nodes[0]).ndim)


def _dims(node: Node, argument: str = "dim") -> list[int]:
    """The dimensions that an argument names: all, where it names none."""
    given, ndim = arguments(node).get(argument), _ndim(node)
    listed = [given] if isinstance(given, int) else given
    return [dim % max(ndim, 1) for dim in listed] if listed else list(range(ndim))


def _everywhere(node: Node, before: Any, after: Any = None, summed: Any = ()) -> Factors:
    results = len(val(node)) if isinstance(val(node), tuple | list) else 1
    terms = [before] * len(schema(node).arguments), [before if after is None else after] * results
    return Factors(*terms, frozenset(summed))


def elementwise(node: Node) -> Factors:
    return _everywhere(node, [REST])


def along(argument: str = "dim") -> Reader:
    """The operator mixes the elements along these dimensions, which stay."""

    def read(node: Node) -> Factors | None:
        if argument not in arguments(node) or len({val(x).ndim for x in node.all_input_nodes}) > 1:
            return None
        dims = _dims(node, argument)
        return _everywhere(node, [KEPT if dim in dims else dim for dim in range(_ndim(node))])

    return read


def reducing(summed: bool = False) -> Reader:
    """The dimensions in `dim` go, unless `keepdim` leaves them a size of 1."""

    def read(node: Node) -> Factors | None:
        if len(node.all_input_nodes) != 1:
            return None
        dims, keeps = _dims(node), arguments(node).get("keepdim")
        after = [KEPT if dim in dims else dim for dim in range(_ndim(node)) if keeps or dim not in dims]
        before = [dim if summed or dim not in dims else KEPT for dim in range(_ndim(node))]
        return _everywhere(node, before, after, dims if summed else ())

    return read


def permuting(node: Node) -> Factors:
    order, given = list(range(_ndim(node))), arguments(node)
    if packet(node) is aten.permute:
        after = [dim % len(order) for dim in given["dims"]]
    elif packet(node) in (aten.t, aten.numpy_T):
        after = order[::-1]
    else:
        one, other = (given.get(name, dim) % max(len(order), 1) for name, dim in (("dim0", -1), ("dim1", -2)))
        after = [other if dim == one else one if dim == other else dim for dim in order]
    return _everywhere(node, order, after)


def stacking(node: Node) -> Factors:
    after: list[Hashable] = list(range(_ndim(node)))
    after.insert(arguments(node)["dim"] % (_ndim(node) + 1), KEPT)
    return _everywhere(node, list(range(_ndim(node))), after)


def padding(node: Node) -> Factors:
    amounts = arguments(node)["pad"]
    padded = [_ndim(node) - 1 - at // 2 for at, amount in enumerate(amounts) if amount != 0]
    return _everywhere(node, [KEPT if dim in padded else dim for dim in range(_ndim(node))])


def normalising(node: Node) -> Factors:
    kept = [KEPT] * len(arguments(node)["normalized_shape"])
    return Factors([[REST, *kept], kept, kept], [[REST, *kept]])


def repeating(node: Node) -> Factors | None:
    """Each index of one dimension, "g", becomes a group of the result's "h"."""
    given = arguments(node)
    if not isinstance(given.get("repeats"), int) or given["dim"] is None or given["output_size"] is not None:
        return None
    dims = _dims(node)
    before, after = ([name if dim in dims else dim for dim in range(_ndim(node))] for name in "gh")
    return _everywhere(node, before, after)


def indexing(node: Node) -> Factors | None:
    """One tensor of indices takes the place of one dimension."""
    given = arguments(node)
    indices = given["indices"] if "indices" in given else [*[None] * _dims(node)[0], given["index"]]
    *skipped, index = indices
    if index is None or any(skipped) or val(index).dtype.itemsize == 1:  # A mask has no fixed result.
        return None
    before, after = list(range(len(skipped))), list(range(len(indices), _ndim(node)))
    taken = [("index", dim) for dim in range(val(index).ndim)]
    if not taken and "index" in given:
        return None
    return Factors([[*before, KEPT, *after], taken], [[*before, *taken, *after]])


def adding_at(node: Node) -> Factors:
    term = [KEPT if dim in _dims(node) else dim for dim in range(_ndim(node))]
    return Factors([term, [KEPT], term], [term])


def linear(node: Node) -> Factors | None:
    given = arguments(node)
    if val(given["weight"]).ndim != 2 or given.get("residual") is not None:
        return None
    return Factors.parse(f"... k, {'k n' if given.get('transposed') else 'n k'}, n -> ... n")


def matrix_product(node: Node) -> Factors | None:
    if min(val(x).ndim for x in node.all_input_nodes) < 2:
        return None
    return Factors.parse("... m k, ... k n -> ... m n")


def grouped_product(node: Node) -> Factors | None:
    """Rows are sorted by expert, and offsets say where each expert's end."""
    if [val(x).ndim for x in node.all_input_nodes] != [2, 3, 1]:
        return None
    return Factors.parse("_ k, _ k n, _ -> _ n")


def convolution(node: Node) -> Factors | None:
    given = arguments(node)
    space = " _" * (val(given["weight"]).ndim - 2)
    if _ndim(node) != val(given["weight"]).ndim:
        return None
    channels = "n k{0}, o k{0}, o -> n o{0}" if given["groups"] == 1 else "n _{0}, _ _{0}, _ -> n _{0}"
    return Factors.parse(channels.format(space))


def einsum(node: Node) -> Factors | None:
    equation = arguments(node)["equation"].replace(" ", "").replace("...", ".")
    if "->" not in equation:
        return None
    given, result = equation.split("->")
    terms = [[REST if letter == "." else letter for letter in term] for term in (*given.split(","), result)]
    summed = {letter for term in terms[:-1] for letter in term} - {*terms[-1], REST}
    return Factors(terms[:-1], terms[-1:], frozenset(summed), by_position=True)
