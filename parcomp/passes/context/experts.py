"""Proves that experts which sort their tokens still treat each by itself, so a rank may sort its share alone.

Between the sort and its undoing, rows are in an order that only this rank knows. No exchange could convert
those values, so the proof holds only where nothing else reads one.
"""

import enum
from collections.abc import Callable

from torch.fx import Node

from parcomp.ir.graph import arguments, aten, is_item, operands, outputs, packet, schema, shape, val
from parcomp.ir.operators_experts import TRACED_GROUPED_GEMMS
from parcomp.ir.sizes import same
from parcomp.passes.context.tokens import Tokens, Way


class _Is(enum.Enum):
    SLOTS = "a row for each of a token's experts, token by token"
    ORDER = "the slots, sorted by expert"
    EXPERTS = "the expert of each sorted slot"
    TOKENS = "the token of each sorted slot"
    ROWS = "a row for each sorted slot"
    COUNTS = "how many slots each expert has"
    ENDS = "where each expert's slots end"
    UNSORTED = "an ordinary share again"


def through_experts(sort: Node, tokens: Tokens, ways: Callable[[Node], list[Way]]) -> dict[Node, Way]:
    """The calls from a router's choices to the experts' results, or none. `ways` are those of the rules."""
    slots = sort.all_input_nodes[0]
    if packet(slots) is not aten.reshape or val(slots).ndim != 1 or val(slots).is_floating_point():
        return {}
    if arguments(sort)["descending"]:  # Counts go by rising expert, and would not say where rows lie.
        return {}
    choices = slots.all_input_nodes[0]
    if (
        val(choices).ndim != 2
        or 0 not in tokens.candidates(choices)
        or not isinstance(shape(choices)[1], int)
    ):
        return {}
    kinds = {x: (_Is.EXPERTS, _Is.ORDER)[i] for x, i in outputs(sort).items()}
    # What is read in the sort's order, as the router's weights may be, is flattened as the choices are.
    read = (x for result in kinds for user in result.users for x in operands(user))
    by_slot = dict.fromkeys((slots, *(x for x in read if _flattens(x, choices))), _Is.SLOTS)
    kinds |= by_slot
    found = {**dict.fromkeys(by_slot, Way((0,), (0,))), sort: Way((0,), (0,) * len(outputs(sort)))}
    waiting = {user for x in kinds for user in x.users} - {sort}
    while waiting:
        waiting.remove(node := min(waiting))
        if (step := _step(node, [kinds.get(x) for x in operands(node)], choices, ways)) is None:
            return {}
        found[node], kind = step
        if kind is not _Is.UNSORTED:
            kinds.update(dict.fromkeys(outputs(node), kind))
            waiting.update(user for x in outputs(node) for user in x.users if not is_item(user))
    return found


def _flattens(node: Node, choices: Node) -> bool:
    is_flat = packet(node) is aten.reshape and val(node).ndim == 1
    return is_flat and same(val(node.all_input_nodes[0]).shape, val(choices).shape)


def _step(
    node: Node, given: list[_Is | None], choices: Node, ways: Callable[[Node], list[Way]]
) -> tuple[Way, _Is] | None:
    """How a call that reads one of the sort's values runs, and what its results are."""
    if schema(node) is None:
        return None
    op, named, (count, each) = packet(node), arguments(node), val(choices).shape
    if op is aten.floor_divide and given == [_Is.ORDER] and named["other"] == each:
        return Way((0,), (0,)), _Is.TOKENS
    if op is aten.index and given == [None, _Is.TOKENS] and len(named["indices"]) == 1:
        return (Way((0, 0), (0,)), _Is.ROWS) if same(val(named["self"]).shape[:1], [count]) else None
    if op is aten.index and given == [_Is.SLOTS, _Is.ORDER] and len(named["indices"]) == 1:
        return Way((0, 0), (0,)), _Is.ROWS
    if op is aten._to_copy and given == [_Is.EXPERTS] and val(node).itemsize >= 4:
        return Way((0,), (0,)), _Is.EXPERTS
    if op is aten.histc and given == [_Is.EXPERTS] and 0 == named["min"] < named["max"] == named["bins"] - 1:
        return Way((0,), (None,)), _Is.COUNTS
    if op is aten.cumsum and given == [_Is.COUNTS]:
        return Way((None,), (None,)), _Is.ENDS
    if schema(node).name in TRACED_GROUPED_GEMMS and given == [_Is.ROWS, None, _Is.ENDS]:
        return (
            (Way((0, None, None), (0,)), _Is.ROWS)
            if [val(x).ndim for x in operands(node)] == [2, 3, 1]
            else None
        )
    # The order names every row, so nothing of the first operand is left.
    if op is aten.index_copy and given == [_Is.ROWS, _Is.ORDER, _Is.ROWS] and named["dim"] == 0:
        return Way((0, 0, 0), (0,)), _Is.SLOTS
    if op is aten.reshape and given == [_Is.SLOTS] and same(val(node).shape[:2], [count, each]):
        return Way((0,), (0,)), _Is.UNSORTED
    by_row = Way(tuple(kind and 0 for kind in given), (0,) * len(outputs(node)))
    keeps_rows = all(same(val(x).shape[:1], [count * each]) for x in outputs(node))
    if (
        {*given} <= {None, _Is.ROWS, _Is.EXPERTS}
        and keeps_rows
        and by_row[:2] in (way[:2] for way in ways(node))
    ):
        return by_row, _Is.ROWS
    return None
