"""The table of sharding rules. An operator that is not here runs whole on every rank."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from parcomp.ir.graph import arguments, aten, operands, packet, schema, val
from parcomp.ir.layout import WHOLE
from parcomp.ir.operators_context import ops
from parcomp.passes.partition import terms, vocabulary
from parcomp.passes.partition.factors import FactorRule, Factors
from parcomp.passes.partition.pieces import SPLITS, Pieces
from parcomp.passes.partition.reshapes import Reshape
from parcomp.passes.partition.strategy import Local, Rule, Site, Strategy
from parcomp.passes.patterns import uncast
from parcomp.runtime.cuts import Split

# By operator, or by qualified name for one that may not be loaded.
TABLE: dict[Any, list[Rule]] = {}


def rules_for(node: Node) -> list[Rule]:
    op = packet(node)
    found = TABLE.get(op) or TABLE.get(schema(node) and schema(node).name, [])
    return [*found, _POINTWISE] if torch.Tag.pointwise in getattr(node.target, "tags", ()) else found


def factor_rule(
    factors: str | terms.Reader,
    *,
    summed: str = "",
    whole: str = "",
    together: str = "",
    added: str = "",
    linear: str | Callable[[Node], Sequence[Sequence[str]]] = "",
    **options: Any,
) -> FactorRule:
    """`linear` names arguments: "a b" for linear in both at once, "a, b" for linear in either."""
    parsed = Factors.parse(factors) if isinstance(factors, str) else None
    sets = [names.split() for names in linear.split(",") if names] if isinstance(linear, str) else []
    return FactorRule(
        factors if callable(factors) else lambda node: parsed,
        frozenset(summed.split()),
        frozenset(whole.split()),
        tuple(together.split()),
        frozenset(added.split()),
        linear if callable(linear) else lambda node: sets,
        **options,
    )


def rule(operators: Any, factors: str | terms.Reader | Rule, **options: Any) -> None:
    made = factors if isinstance(factors, Rule) else factor_rule(factors, **options)
    for op in operators if isinstance(operators, tuple) else (operators,):
        TABLE.setdefault(op, []).append(made)


def _each(names: str) -> tuple[Any, ...]:
    return tuple(getattr(aten, name) for name in names.split())


def _sum_of_tensors(node: Node) -> list[list[str]]:
    return [["self", "other"]] if len(operands(node)) == 2 else []


def _true_division(node: Node) -> list[list[str]]:
    return [] if arguments(node).get("rounding_mode") else [["self"]]


def _filled_with_zero(node: Node) -> list[list[str]]:
    return [["self"]] if arguments(node)["value"] == 0 else []


def _rounds_no_further(node: Node) -> list[list[str]]:
    widens = val(node).dtype.itemsize >= val(node.args[0]).dtype.itemsize
    return [["self"]] if widens or uncast(node) is not node else []


def _expand(local: Local) -> Node:
    return local.call(aten.expand.default, local.args[0], local.result_shape)


def _repeats_whole_groups(node: Node, strategy: Strategy) -> bool:
    before, after = strategy.layouts
    if not isinstance(after, Split) or after.dim != arguments(node)["dim"] % val(node).ndim:
        return True
    times = arguments(node)["repeats"]
    return isinstance(before, Split) and [n * times for n in before.cut.lengths] == list(after.cut.lengths)


def _is_aligned(node: Node, strategy: Strategy) -> bool:
    """The grouped GEMM wants rows that start at multiples of 16 bytes."""
    lengths = (n for layout in strategy.layouts if isinstance(layout, Split) for n in layout.cut.lengths)
    return all(n * val(node).dtype.itemsize % 16 == 0 for n in lengths)


def _repeats_alike(node: Node, strategy: Strategy) -> bool:
    """A rank that repeats k and v keeps the copies for backward, and one that does not gathers them again."""
    q, k = strategy.inputs[:2]
    if not isinstance(q, Split) or q.dim != val(node.args[0]).ndim - 3:
        return True
    groups = k.cut.lengths if isinstance(k, Split) else [1] * len(q.cut.lengths)
    return len({h == g for h, g in zip(q.cut.lengths, groups, strict=True)}) == 1


class _TypeOnly(Rule):
    """The operand gives only its dtype, so it may be in any layout."""

    def strategies(self, site: Site) -> Iterator[Strategy]:
        yield from (Strategy((layout,), (WHOLE,)) for layout in site.proposed(site.ports[0]))


_POINTWISE = factor_rule(terms.elementwise)
TYPE_ONLY = _each("new_zeros new_ones new_full new_empty")

# Products.
rule((ops.linear, aten.linear), terms.linear, summed="k", added="bias")
rule(_each("matmul mm bmm"), terms.matrix_product, summed="k")
rule(_each("addmm baddbmm"), "... m n, ... m k, ... k n -> ... m n", summed="k", added="self")
rule(aten.einsum, terms.einsum)
rule(_each("conv1d conv2d conv3d"), terms.convolution, summed="k", added="bias")
rule(aten._grouped_mm, terms.grouped_product, summed="k", allows=_is_aligned)
rule("transformers::grouped_mm_fallback", terms.grouped_product, summed="k")
rule(
    aten.embedding,
    "v d, ... -> ... d",
    summed="v",
    allows=vocabulary.suits_embedding,
    local=vocabulary.embedding,
)
rule(ops.linear_cross_entropy, "... _, _ _, _, ... -> ,", summed="...")
rule(
    ops.linear_cross_entropy,
    "... _, v _, v, ... -> , =",
    summed="v",
    whole="...",
    allows=vocabulary.has_one_range,
    local=vocabulary.loss,
)

# Attention.
rule((ops.attention, ops.spread_attention), "_ _ h _, _ _ g _, _ _ g _ -> _ _ h _, _ _ h, =", together="h g")
rule(
    aten.scaled_dot_product_attention,
    "... h _ _, ... g _ _, ... g _ _, ... h _ _ -> ... h _ _",
    together="h g",
    allows=_repeats_alike,
)
rule(ops.rotary, "b s h _, b s _, b s _ -> b s h _")
rule(aten.repeat_interleave, terms.repeating, together="h g", allows=_repeats_whole_groups)

# Norms and pools.
rule(ops.rms_norm, "... _, _ -> ... _, ...")
rule(ops.layer_norm, "... _, _, _ -> ... _, ..., ...")
rule(_each("layer_norm rms_norm"), terms.normalising)
rule(aten.batch_norm, "_ c ..., c, c, c, c -> _ c ...", whole="...")
rule(aten._native_batch_norm_legit_functional, "_ c ..., c, c, c, c -> _ c ..., c, c, c, c", whole="...")
rule(_each("max_pool2d avg_pool2d adaptive_avg_pool2d tril triu"), "... _ _ -> ... _ _")

# Elementwise. The other operators that torch tags as pointwise need no entry.
rule(_each("add sub"), terms.elementwise, linear=_sum_of_tensors)
rule(aten.mul, terms.elementwise, linear="self, other")
rule(aten.div, terms.elementwise, linear=_true_division)
rule(_each("neg clone contiguous detach zeros_like empty_like"), terms.elementwise, linear="self")
rule(aten.masked_fill, terms.elementwise, linear=_filled_with_zero)
rule(aten._to_copy, terms.elementwise, linear=_rounds_no_further)
rule(
    (ops.gated_pair, *_each("gelu silu mish leaky_relu log_sigmoid hardswish rsub where floor_divide")),
    terms.elementwise,
)
rule(_each("dropout rand_like randn_like ones_like full_like expand_as"), terms.elementwise)
rule(TYPE_ONLY, _TypeOnly())

# Along dimensions.
rule(aten.sum, terms.reducing(summed=True), linear="self")
rule(_each("mean select unbind"), terms.reducing(), linear="self")
rule(_each("amax amin max min argmax argmin var std logsumexp linalg_vector_norm any all"), terms.reducing())
rule(_each("softmax log_softmax cumsum topk sort argsort gather glu"), terms.along())
# These do not broadcast: an index of size 1 means the first row.
rule(_each("scatter scatter_add"), terms.along(), allows=lambda node, strategy: len({*strategy.layouts}) == 1)
rule(_each("flip"), terms.along("dims"))
rule(aten.cat, terms.along(), linear="tensors")
rule(aten.stack, terms.stacking, linear="tensors")
rule(_each("pad constant_pad_nd"), terms.padding)
rule(_each("index index_select"), terms.indexing, linear="self")
rule(_each("index_add index_copy"), terms.adding_at, linear="self source")

# Views.
rule(_each("reshape unsqueeze unflatten"), Reshape())
rule(_each("transpose permute t mT numpy_T"), terms.permuting, linear="self")
rule(aten.expand, terms.elementwise, linear="self", local=_expand)
rule((aten.slice, *SPLITS), terms.along(), linear="self")
rule((aten.slice, *SPLITS), Pieces())
