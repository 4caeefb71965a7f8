"""`parcomp.register_rule`: a user's entry in the table of sharding rules."""

from operator import attrgetter
from typing import Any

import torch

from parcomp.errors import ParcompError
from parcomp.passes.partition.factors import Factors
from parcomp.passes.partition.rules import TABLE, factor_rule


def register_rule(operator: Any, factors: str, *, summed: str = "", whole: str = "", added: str = "") -> None:
    """Tells tensor parallelism how an operator's work can be split. Call it on every rank, before `compile`.

    `operator` is a `torch.library.custom_op`, or one of `torch.ops`. `factors` names the dimensions of its
    tensor arguments and results, as in "... k, n k, n -> ... n". `summed` are factors that the operator sums
    over, `whole` those that must not be split, and `added` arguments that are added to the sum, as a bias is.
    """
    name = _qualified_name(operator)
    packet = attrgetter(name.replace("::", "."))(torch.ops)
    if packet in TABLE:
        raise ParcompError(f"{name} has a rule of parcomp's own, which cannot be replaced.")
    if not all(isinstance(text, str) for text in (factors, summed, whole, added)):
        raise ParcompError(f"the rule for {name} takes text, with spaces between names, as in summed='j k'.")
    try:
        parsed = Factors.parse(factors)
    except ValueError as error:
        raise ParcompError(f"the rule for {name} cannot be read: {error}.") from None

    known = {str(factor) for term in (*parsed.arguments, *parsed.results) for factor in term}
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    tensors = [[a.name for a in schema.arguments if "Tensor" in str(a.type)] for schema in schemas]
    if all(len(names) != len(parsed.arguments) for names in tensors):
        raise ParcompError(
            f"the rule for {name} has {len(parsed.arguments)} terms before '->'. Give one for each of its "
            f"tensor arguments: {', '.join(tensors[0])}."
        )
    for field, text, valid in (
        ("summed", summed, known),
        ("whole", whole, known),
        ("added", added, set().union(*tensors)),
    ):
        if unknown := set(text.split()) - valid:
            raise ParcompError(
                f"the rule for {name} has {field}={min(unknown)!r}. Use some of {', '.join(sorted(valid))}."
            )
    TABLE[name] = [factor_rule(factors, summed=summed, whole=whole, added=added, is_users=True)]


def _qualified_name(operator: Any) -> str:
    operator = getattr(operator, "_opoverload", operator)
    name = getattr(getattr(operator, "overloadpacket", operator), "_qualified_op_name", None)
    if not isinstance(name, str):
        raise ParcompError(
            f"register_rule takes a torch.library.custom_op or one of torch.ops, not {operator!r}. A plain "
            "function or module needs no rule: it is traced into operators."
        )
    return name
