"""Finds the weight matrices that an operator multiplies by, or looks rows up in."""

from torch.fx import Node

from parcomp.ir.graph import operands, shape
from parcomp.passes.partition.rules import rules_for


def weights_behind(value: Node) -> list[Node]:
    """The weight of which a value is a view, a cast or the like, or nothing."""
    while len(value.all_input_nodes) == 1:
        value = value.all_input_nodes[0]
    return [value] if "span" in value.meta else []


def matrices(node: Node) -> list[int]:
    """Their positions among the operands."""
    given = operands(node)
    found = [i for i, x in enumerate(given) if weights_behind(x) and sum(n != 1 for n in shape(x)) > 1]
    return found if found and any(rule.contracts(node) for rule in rules_for(node)) else []
