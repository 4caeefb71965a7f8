"""The rule for taking pieces of the very dimension that is split, as of a weight that holds q, k and v."""

import itertools
from collections.abc import Iterator

import numpy as np
from torch.fx import Node

from parcomp.ir.graph import arguments, aten, outputs, packet, shape, val
from parcomp.ir.layout import WHOLE, Layout, split_by
from parcomp.passes.partition.strategy import Local, Rule, Site, Strategy
from parcomp.runtime.cuts import Split

SPLITS = (aten.split, aten.split_with_sizes, aten.chunk)
_MOST_JOINED = 8


class Pieces(Rule):
    def strategies(self, site: Site) -> Iterator[Strategy]:
        if (found := _pieces(site.node)) is None:
            return
        dim, pieces = found
        for layout in site.proposed(site.ports[0]):
            if isinstance(layout, Split) and layout.dim == dim:
                mask = layout.cut.mask
                taken = [split_by(dim, mask[:, pieces[i]]) for i in outputs(site.node).values()]
                if None not in taken and all(_local(row, piece) for row in mask for piece in pieces):
                    yield Strategy((layout,), tuple(filter(None, taken)))

    def suggestions(self, site: Site) -> Iterator[tuple[Node, Layout]]:
        """The splits of the source that give all its pieces, by any operator, what their readers want."""
        if (found := _pieces(site.node)) is None:
            return
        source, dim = site.ports[0], found[0]
        taken = []
        for user in source.users:
            if packet(user) in (*SPLITS, aten.slice) and (theirs := _pieces(user)) and theirs[0] == dim:
                taken += [(result, theirs[1][index]) for result, index in outputs(user).items()]
        wishes = [
            [x.cut.mask for x in site.proposed(result) if isinstance(x, Split) and x.dim == dim]
            or [np.array(True)]
            for result, _ in taken
        ]
        for masks in itertools.islice(itertools.product(*wishes), _MOST_JOINED):
            joined = np.zeros((site.ranks, shape(source)[dim]), dtype=bool)
            for (_, piece), mask in zip(taken, masks, strict=True):
                joined[:, piece] |= mask
            if (layout := split_by(dim, joined)) not in (None, WHOLE):
                yield source, layout

    def build(self, local: Local) -> Node:
        layout, found = local.strategy.inputs[0], _pieces(local.node)
        assert isinstance(layout, Split) and found
        held = layout.cut.mask[local.rank]
        if packet(local.node) in SPLITS:
            sizes = [int(held[piece].sum()) for piece in found[1]]
            return local.call(aten.split_with_sizes.default, local.args[0], sizes, layout.dim)
        piece = _local(held, found[1][0])
        assert piece
        return local.call(aten.slice.Tensor, local.args[0], layout.dim, piece.start, piece.stop, piece.step)


def _pieces(node: Node) -> tuple[int, list[slice]] | None:
    """The dimension, and the part of it that each result is, where these are the same for every call."""
    given = arguments(node)
    dim = given["dim"] % val(node.args[0]).ndim
    if not isinstance(shape(node.args[0])[dim], int):
        return None
    if packet(node) is aten.slice:
        ends = given["start"], given["end"], given["step"]
        return (dim, [slice(*ends)]) if all(isinstance(x, int | None) for x in ends) else None
    lengths = [result.shape[dim] for result in val(node)]
    if not all(isinstance(n, int) for n in lengths):
        return None
    return dim, [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _local(held: np.ndarray, piece: slice) -> slice | None:
    """What a rank has of a piece, as a slice of all that it holds, if it is one."""
    positions = (held.cumsum() - 1)[piece][held[piece]].tolist()
    if not positions:
        return slice(0, 0, 1)
    steps = set(np.diff(positions).tolist()) or {1}
    return slice(positions[0], positions[-1] + 1, steps.pop()) if len(steps) == 1 else None
