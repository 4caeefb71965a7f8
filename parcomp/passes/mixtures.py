"""Finds mixtures of experts by their structure.

A mixture sorts its tokens' slots by expert, applies a grouped GEMM, a gate and another grouped GEMM, undoes
the sort, and sums each token's slots by the router's weights.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from parcomp.ir.exchanges import ops
from parcomp.ir.graph import (
    alike,
    arguments,
    aten,
    is_item,
    packet,
    schema,
    shape,
    val,
)
from parcomp.ir.operators_experts import TRACED_GROUPED_GEMMS
from parcomp.ir.sizes import same
from parcomp.passes.chains import ACTIVATION_NAMES
from parcomp.passes.packed import whole_of
from parcomp.passes.patterns import Either, match, suits_kernel, uncast

_SORT = (aten.sort, "slots")
_KEYS = (operator.getitem, _SORT, 0)
_ROWS = (aten.index, "x", [(aten.floor_divide, "order", "each")])
# The router's weights come after the sort is undone, or before.
_UNSORTED = (aten.reshape, (aten.index_copy, "blank", 0, "order", "result"), "by token")
_WEIGHTED_LATE = (aten.mul, _UNSORTED, (aten.unsqueeze, "weights", Either(-1, 2)))
_SCALES = (aten.unsqueeze, (aten.index, (aten.reshape, "weights", ["all"]), ["order"]), Either(-1, 1))
_WEIGHTED_EARLY = (
    aten.reshape,
    (aten.index_copy, "blank", 0, "order", (aten.mul, "result", _SCALES)),
    "by token",
)
_SUM = (aten.sum, Either(_WEIGHTED_LATE, _WEIGHTED_EARLY), [Either(1, -2)])
_MASKED = (aten.masked_fill, "rows", (aten.unsqueeze, (aten.ge, _KEYS, "limit"), Either(-1, 1)), 0.0)
# These hand a router's choices on as they are.
_MOVING = (aten.reshape, ops.all_gather, ops.own_part, ops.gather_tokens, ops.own_tokens)
_GATE = Either(
    (ops.gated_pair, "gate", "up", "activation"),
    (aten.mul, Either((aten.silu, "gate"), (aten.gelu, "gate", "approximate")), "up"),
)


class Product(NamedTuple):
    x: Node
    weight: Node
    ends: Node
    transposed: bool


class Mixture(NamedTuple):
    x: Node
    choices: Node  # [tokens, experts of each]
    weights: Node  # the router's, for those choices
    gate_up: Product
    activation: str
    down: Product

    @property
    def matrices(self) -> tuple[Node, Node]:
        return self.gate_up.weight, self.down.weight


def grouped_product(node: Node) -> Product | None:
    if not isinstance(node, Node) or schema(node) is None or schema(node).name not in TRACED_GROUPED_GEMMS:
        return None
    x, matrices, ends, *rest = arguments(node).values()
    if ends is None or any(extra is not None for extra in rest) or not suits_kernel(x, matrices):
        return None
    if [val(x).ndim, val(matrices).ndim] != [2, 3] or val(x).dtype != val(matrices).dtype:
        return None
    turned = packet(matrices) is aten.transpose and {dim % 3 for dim in matrices.args[1:]} == {1, 2}
    return Product(x, matrices.args[0] if turned else matrices, ends, not turned)


def mixture_at(node: Node) -> Mixture | None:
    """The mixture whose weighted sum this is."""
    found = match(_SUM, node)
    if not found or not (sort := match((operator.getitem, _SORT, 1), found["order"])):
        return None
    slots = sort["slots"]
    down = grouped_product(_unmasked(found["result"], slots))
    if not down or not (gate := match(_GATE, uncast(down.x))):
        return None
    whole = whole_of([gate["gate"], gate["up"]])
    if not whole or not alike(gate["gate"], gate["up"]):
        return None
    if not (gate_up := grouped_product(_unmasked(whole, slots))):
        return None
    rows = match(_ROWS, _unmasked(uncast(gate_up.x), slots), {"order": found["order"]})
    if not rows or gate_up.ends is not down.ends or not _counts(down.ends, slots):
        return None
    if packet(slots) is not aten.reshape or val(slots).ndim != 1 or val(slots.args[0]).ndim != 2:
        return None
    x, choices, weights = rows["x"], slots.args[0], found["weights"]
    tokens, each = val(choices).shape
    fits = (
        isinstance(rows["each"], int)
        and rows["each"] == shape(choices)[1]
        and val(choices).dtype in (torch.int32, torch.int64)
        and suits_kernel(x, weights)
        and shape(gate_up.weight)[0] == shape(down.weight)[0]
        and same(val(x).shape[:1], [tokens])
        and same(val(weights).shape, [tokens, each])
        and same(val(node).shape, [tokens, val(found["result"]).shape[1]])
        and same(val(found["blank"]).shape[:1], val(slots).shape)
        and found["by token"][1:-1] == [rows["each"]]
    )
    activation = gate.get("activation") or ACTIVATION_NAMES[gate.get("approximate")]
    return Mixture(x, choices, weights, gate_up, activation, down) if fits else None


def _unmasked(rows: Node, slots: Node) -> Node:
    """Without a mask for slots that chose no expert, where the router can be seen to make no such choice."""
    if not (masked := match(_MASKED, rows, {"slots": slots})) or not isinstance(masked["limit"], int):
        return rows
    while packet(slots) in _MOVING and arguments(slots).get("fill") is None:
        slots = slots.all_input_nodes[0]
    if not is_item(slots) or slots.args[1] != 1 or packet(best := slots.all_input_nodes[0]) is not aten.topk:
        return rows
    options = shape(best.args[0])[arguments(best)["dim"]]
    return masked["rows"] if isinstance(options, int) and options <= masked["limit"] else rows


def _counts(ends: Node, slots: Node) -> bool:
    """Whether `ends` are the running totals of how many slots chose each expert."""
    experts = shape(ends)[0]
    if packet(ends) is not aten.cumsum or not isinstance(experts, int) or experts < 2:
        return False
    if not (counted := match((aten.histc, "keys", experts, 0, experts - 1), ends.args[0])):
        return False
    keys = counted["keys"]
    keys = keys.args[0] if packet(keys) is aten._to_copy and val(keys).itemsize >= 4 else keys
    return keys is slots or match(_KEYS, keys, {"slots": slots}) is not None
