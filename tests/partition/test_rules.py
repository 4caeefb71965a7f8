"""Under every layout that a sharding rule allows, the pieces computed apart equal the whole."""

import itertools
import math
import zlib

import numpy as np
import pytest
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from parcomp import kernels
from parcomp.ir.graph import aten, call, item, operands, outputs, val
from parcomp.ir.layout import PARTIAL, WHOLE, Rows, local_shape, split_by
from parcomp.ir.operators import is_random, ops
from parcomp.passes.partition.rules import TABLE, factor_rule, rules_for
from parcomp.passes.partition.strategy import Local, Site
from parcomp.runtime.cuts import Cut, even_ranges
from tests.partition.samples import SAMPLES, T

# The results that a traced model can read. The others are for the operator's own backward.
READ = {ops.attention: 1, ops.rms_norm: 1, ops.layer_norm: 1, ops.linear_cross_entropy: 2}
UNINITIALISED = (aten.empty_like, aten.new_empty)


class Gather:
    """The loss's collective, for ranks that run in turn: the first round records, and the second answers."""

    def __init__(self, ranks):
        self.sent, self.rank, self.turn = [{} for _ in range(ranks)], 0, 0

    def __call__(self, tensor):
        self.sent[self.rank][self.turn] = tensor.clone()
        self.turn += 1
        return torch.stack([sent.get(self.turn - 1, tensor) for sent in self.sent])


gather = Gather(1)


@pytest.fixture(scope="module", autouse=True)
def kernels_behind_operators():
    def loss(*args):
        found = kernels.linear_cross_entropy(*args, gather=gather if args[-1] else None)
        return tuple(torch.empty(0) if x is None else x for x in found)

    with torch.library._scoped_library("parcomp", "IMPL") as library:
        for name in ("linear", "attention", "rotary", "rms_norm", "layer_norm", "gated_pair"):
            library.impl(name, getattr(kernels, name), "CPU")
        library.impl("linear_cross_entropy", loss, "CPU")
        yield


def placeholder(graph, tensor):
    node = graph.placeholder("x")
    node.meta.update(val=tensor, needs_grad=False)
    return node


def build(sample):
    graph, (target, *args) = Graph(), sample
    kwargs = args.pop() if isinstance(args[-1], dict) else {}

    def make(x):
        if isinstance(x, T):
            drawn = torch.randint(x.below, x.shape) if x.below else torch.rand(x.shape) * 3 + 0.25
            return placeholder(graph, drawn.to(x.dtype))
        return [*map(make, x)] if type(x) is list else placeholder(graph, x) if torch.is_tensor(x) else x

    node = call(graph, target, *map(make, args), **kwargs)
    if not torch.is_tensor(val(node)):
        for index in range(READ.get(target.overloadpacket, len(val(node)))):
            item(graph, node, index)
    return node


def masks(size, ranks, rng):
    """Even and uneven cuts, cuts that repeat in blocks, shared ranges, and cuts with no order at all."""
    owners = np.arange(ranks)[:, None]
    for blocks, grain in itertools.product((1, 2, 3), (1, 2, 3, 4, 8)):
        if size % (blocks * grain) == 0:
            yield np.tile(Cut.even(size // blocks, ranks, grain).mask, blocks)
    yield np.repeat(Cut.even(size, 2).mask, [ranks - 1, 1], axis=0)
    for _ in range(3):
        yield np.sort(rng.integers(ranks, size=size)) == owners
        yield rng.integers(ranks, size=size) == owners
        yield (rng.integers(ranks, size=size) == owners) | (rng.random((ranks, size)) < 0.2)


def layouts(tensor, ranks, rng):
    found = [PARTIAL] * tensor.is_floating_point()
    for dim, size in enumerate(tensor.shape):
        found += [Rows(dim + 1)] * (size > 1 and math.prod(tensor.shape[: dim + 1]) >= ranks)
        found += [split_by(dim, mask) for mask in masks(size, ranks, rng)]
    return [layout for layout in dict.fromkeys(found) if layout not in (None, WHOLE)]


def deal(tensor, layout, ranks):
    """Each rank's piece, made without any of parcomp's exchanges."""
    if layout is WHOLE:
        return [tensor] * ranks
    if layout is PARTIAL:
        others = [torch.randn_like(tensor) for _ in range(ranks - 1)]
        return [*others, tensor - sum(others)]
    if isinstance(layout, Rows):
        rows = tensor.flatten(0, layout.dims - 1)
        return [rows[a:b][(None,) * (layout.dims - 1)] for a, b in even_ranges(len(rows), ranks)]
    return [tensor.index_select(layout.dim, torch.tensor(np.flatnonzero(row))) for row in layout.cut.mask]


def run_apart(node, rule, strategy, ranks):
    global gather
    gather = Gather(ranks)
    pieces = [deal(val(x), layout, ranks) for x, layout in zip(operands(node), strategy.inputs, strict=True)]
    found = {}
    for rank in [*range(ranks)] * (1 + (node.target is ops.linear_cross_entropy.default)):
        gather.rank, gather.turn, graph = rank, 0, Graph()
        own = iter([placeholder(graph, piece[rank]) for piece in pieces])
        args, kwargs = map_arg((node.args, node.kwargs), lambda _, own=own: next(own))
        result = val(rule.build(Local(graph, node, strategy, rank, ranks, args, kwargs)))
        found[rank] = [result if x is node else result[index] for x, index in outputs(node).items()]
    return zip(*found.values(), strict=True)


def check(node, rule, seed):
    """Returns how many strategies were tried."""
    count, rng = 0, np.random.default_rng(seed)
    for ranks in (2, 3):
        proposed = {x: layouts(val(x), ranks, rng) for x in (*operands(node), *outputs(node))}
        for _ in range(2):
            for value, layout in list(rule.suggestions(Site(node, ranks, proposed.get))):
                proposed[value].append(layout)
        for strategy in dict.fromkeys(rule.strategies(Site(node, ranks, proposed.get))):
            count += 1
            apart = run_apart(node, rule, strategy, ranks)
            for result, layout, got in zip(outputs(node), strategy.outputs, apart, strict=True):
                whole = val(result)
                assert [x.shape for x in got] == [
                    local_shape(whole.shape, layout, r, ranks) for r in range(ranks)
                ]
                if node.target.overloadpacket in UNINITIALISED or (is_random(node) and len(node.args) == 1):
                    continue
                got, want = ([sum(got)], [whole]) if layout is PARTIAL else (got, deal(whole, layout, ranks))
                torch.testing.assert_close(
                    list(got), want, rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"{strategy}"
                )
    return count


@pytest.mark.parametrize("op", dict.fromkeys(sample[0].overloadpacket for sample in SAMPLES), ids=str)
def test_pieces_computed_apart_equal_the_whole(op):
    torch.manual_seed(seed := zlib.crc32(str(op).encode()))
    nodes = [build(sample) for sample in SAMPLES if sample[0].overloadpacket is op]
    tried = {id(rule): 0 for node in nodes for rule in rules_for(node)}
    for node in nodes:
        for rule in rules_for(node):
            tried[id(rule)] += check(node, rule, seed)
    assert tried and all(tried.values())


def test_every_rule_has_a_sample():
    sampled = {key for op, *_ in SAMPLES for key in (op.overloadpacket, op._schema.name)}
    sampled.add(ops.spread_attention)  # It never runs, and has attention's own rule.
    assert TABLE[ops.spread_attention] == TABLE[ops.attention]
    assert [
        op for op, rules in TABLE.items() if op not in sampled and not getattr(rules[0], "is_users", 0)
    ] == []


def test_what_torch_tags_as_pointwise_is_so():
    """The table trusts the tag. Every such operator that takes just floats or just integers is tried."""
    tried = 0
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        op = (
            getattr(getattr(aten, packet, None), overload or "default", None) if namespace == "aten" else None
        )
        if op is None or torch.Tag.pointwise not in op.tags or op._schema.is_mutable:
            continue
        needed = [str(a.type) for a in op._schema.arguments if not a.has_default_value() and not a.kwarg_only]
        for tensor in (T((4, 3)), T((4, 3), 5, torch.int64)):
            torch.manual_seed(0)
            try:
                node = build((op, *(tensor if kind == "Tensor" else 1 for kind in needed)))
            except (RuntimeError, TypeError, IndexError):
                continue
            if outputs(node) and operands(node) and not is_random(node):
                tried += bool(check(node, rules_for(node)[-1], 0))
            break
    assert tried > 200


@pytest.mark.parametrize(
    ("sample", "wrong"),
    [
        ((aten.softmax.int, T((4, 6)), -1), factor_rule("... -> ...")),
        ((aten.linear.default, T((4, 6)), T((8, 6)), T((8,))), factor_rule("t k, n k, n -> t n", summed="k")),
        ((aten.relu.default, T((4, 6))), factor_rule("... -> ...", linear="self")),
    ],
    ids=["a mixed dimension split", "a bias added on every rank", "addends through a non-linearity"],
)
def test_a_wrong_rule_is_caught(sample, wrong):
    node = build(sample)
    assert isinstance(node, Node)
    with pytest.raises(AssertionError, match="Strategy"):
        check(node, wrong, 0)
