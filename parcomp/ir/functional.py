"""Turns a graph that torch traced into this IR's form.

Grad-mode regions are inlined as `detach`, arithmetic on sizes becomes `Size`, operators that change
nothing go, `view` becomes `reshape` so that no graph depends on strides, and writes in place become new
values.
"""

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from parcomp.ir import aliasing, writes
from parcomp.ir.graph import (
    added_since,
    arguments,
    aten,
    call,
    carries_grad,
    cast,
    inherit,
    is_item,
    is_view,
    item,
    newest,
    packet,
    refusal,
    schema,
    shape,
    val,
)
from parcomp.ir.sizes import SYMBOLIC, Size, size
from parcomp.torch_private import HigherOrderOperator

_DROPPED = (aten._assert_tensor_metadata, aten._assert_scalar, aten.sym_constrain_range_for_size)
_RESHAPES = (
    *(aten.view, aten._unsafe_view, aten.view_as),
    *(aten.reshape, aten.reshape_as, aten.flatten, aten.ravel),
)
_POOLS = {aten.adaptive_avg_pool1d: 1, aten.adaptive_avg_pool2d: 2, aten.adaptive_avg_pool3d: 3}

# Reshapes that the trace took for copies. Memory is shared across them only where all are views after all.
_Copies = tuple[Node, ...]


class _Tie(enum.Enum):
    """How a tensor shares the memory of its parent."""

    VIEW = "its node is a view of the parent's, which can be taken again"
    DETACHED = "it has the parent's values, and a gradient that reaches one does not reach the other"
    UNDECLARED = "it is a view, by an operator whose schema does not say so"


@dataclass(eq=False)
class _Alias:
    """A tensor of the traced program. A view names its parent; a write to either is seen by both."""

    node: Node
    parent: "_Alias | None" = None
    tie: _Tie = _Tie.VIEW
    version: int = field(init=False, default=0)  # how many writes to its memory `node` has seen
    root: "_Alias" = field(init=False)
    # Of a root: those that share its memory and cannot follow a write to it, and the writes that it missed.
    strangers: list[tuple["_Alias", _Copies]] = field(init=False, default_factory=list, repr=False)
    missed: list[tuple[Node, _Copies]] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.root = self.parent.root if self.parent else self
        self.version = self.root.version

    def estrange(self, other: "_Alias", copies: _Copies = ()) -> None:
        self.root.strangers.append((other.root, copies))
        other.root.strangers.append((self.root, copies))


def functionalise(
    module: GraphModule, declare: Callable[[Graph, Node], Any], locate: Callable[[Node], dict[str, str]]
) -> tuple[Graph, list[Any], dict[Node, Node]]:
    """Returns the new graph, its results, and the final value of each input that the program wrote to.

    `declare` gives the new graph's stand-in for an input or a constant, and `locate` a node's origin.
    """
    rewriter = _Rewriter(declare, locate)
    outputs = [rewriter.read(x) for x in rewriter.inline(module, None, True)]
    for alias in rewriter.inputs.values():
        rewriter.read(alias)
    written = {node: alias.node for node, alias in rewriter.inputs.items() if alias.version}
    return rewriter.graph, outputs, written


def _changes_layout(node: Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _check_squeeze(node: Node) -> None:
    """Asking makes the graph conditional on the answer, which torch's own tracing does not."""
    sizes = val(node.all_input_nodes[0]).shape or (1,)
    dims = arguments(node).get("dim", range(len(sizes)))
    for dim in [dims] if isinstance(dims, int) else dims:
        if free_unbacked_symbols(sizes[dim]):
            raise refusal(
                node, "it squeezes a size that depends on a tensor's values. Use torch.where or a mask."
            )
        if sizes[dim] == 1 and isinstance(size(sizes[dim]), Size):
            raise refusal(node, "it squeezes a size that is 1 only at some lengths. Use reshape.")


class _Rewriter:
    def __init__(
        self, declare: Callable[[Graph, Node], Any], locate: Callable[[Node], dict[str, str]]
    ) -> None:
        self.graph, self.declare, self.locate = Graph(), declare, locate
        self.inputs: dict[Node, _Alias] = {}

    def inline(self, module: GraphModule, given: list[Any] | None, grad: bool) -> list[Any]:
        env: dict[Node, Any] = {}
        operands = iter(given or ())
        for old in module.graph.nodes:
            if old.op == "output":
                returned = old.args[0] if isinstance(old.args[0], list | tuple) else [old.args[0]]
                return [env[x] if isinstance(x, Node) else x for x in returned]
            old.meta.update(self.locate(old))
            if old.op == "placeholder" and given is not None:
                env[old] = next(operands)
            elif isinstance(old.meta.get("val"), (*SYMBOLIC, int, float)):
                env[old] = size(val(old))
            elif old.op == "get_attr" and isinstance(getattr(module, old.target), GraphModule):
                env[old] = getattr(module, old.target)
            elif old.op != "call_function":
                new = self.declare(self.graph, old)
                env[old] = self.inputs.setdefault(new, _Alias(new))
            elif isinstance(old.target, HigherOrderOperator):
                env[old] = self.region(old, [env[x] if isinstance(x, Node) else x for x in old.args], grad)
            elif is_item(old) and isinstance(env[old.args[0]], list):
                env[old] = env[old.args[0]][old.args[1]]
            elif packet(old) not in _DROPPED:
                last = newest(self.graph)
                env[old] = self.operate(old, env, grad)
                if whole := aliasing.cut_unsafely_from(old):
                    env[whole].estrange(env[old])
                for new in added_since(self.graph, last):
                    inherit(new, old)
        raise AssertionError("a graph ends with its output")

    def region(self, old: Node, args: list[Any], grad: bool) -> list[Any]:
        if old.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.inline(args[1], args[2:], args[0])
        if old.target is torch.ops.higher_order.wrap_with_autocast:
            if args[2]:
                raise refusal(old, "it turns autocast on. Remove that, and set the plan's precision.")
            return self.inline(args[4], args[5:], grad)
        raise refusal(old, f"it uses {old.target}, which holds a graph of its own. Use plain operators.")

    def read(self, alias: Any) -> Any:
        """A tensor's value now. A view is taken again if its memory has been written since."""
        if not isinstance(alias, _Alias):
            return alias
        for write, copies in alias.root.missed:
            if all(map(aliasing.is_view_after_all, copies)):
                by = (
                    "a reshape shares only at some sizes" if copies else "unsafe_chunk or unsafe_split shares"
                )
                cause = f"it writes to memory that {by}, and that is read afterwards."
                raise refusal(write, f"{cause} Compute a new tensor.")
        if alias.parent and alias.version != alias.root.version:
            alias.node, alias.version = self.retake(alias, self.read(alias.parent)), alias.root.version
        return alias.node

    def retake(self, alias: _Alias, parent: Node) -> Node:
        view = alias.node
        if alias.tie is _Tie.DETACHED and not view.meta["needs_grad"]:
            return self.without_grad(parent)
        if alias.tie is not _Tie.VIEW:
            raise refusal(
                view, "it reads this result after a write in place to memory that it shares. Clone it first."
            )
        node = self.graph.node_copy(view, lambda x: x)
        node.update_arg(0, parent)
        node.meta["needs_grad"] = carries_grad(view.target, node.all_input_nodes, val(view))
        return node

    def without_grad(self, node: Node) -> Node:
        return call(self.graph, aten.detach.default, node) if node.meta["needs_grad"] else node

    def detach(self, alias: _Alias) -> _Alias:
        """Another tensor even where there is no gradient yet, since a write can bring one to either."""
        return _Alias(self.without_grad(self.read(alias)), alias, _Tie.DETACHED)

    def under_no_grad(self, alias: Any) -> Any:
        has_grad = isinstance(alias, _Alias) and self.read(alias).meta["needs_grad"]
        return self.detach(alias) if has_grad else alias

    def operate(self, old: Node, env: dict[Node, Any], grad: bool) -> Any:
        op = packet(old)
        if given := aliasing.handed_back(old):
            return env[given]
        shared = [env[x] for x in aliasing.viewed(old)]
        if not grad or op is aten.detach_:
            env = {x: self.under_no_grad(env[x]) for x in old.all_input_nodes}
        first: Any = env[old.args[0]] if old.args and isinstance(old.args[0], Node) else None
        if op in (aten.alias, aten.detach_):
            return first
        if op is aten.set_ or (_changes_layout(old) and first in self.inputs.values()):
            raise refusal(
                old,
                f"{op.__name__} changes which memory a tensor stands for, which a graph would not repeat. "
                "Use a form that returns its result, or copy_.",
            )
        if op is aten.detach:
            return self.detach(first)
        args, kwargs = map_arg((old.args, old.kwargs), lambda x: self.read(env[x]))
        assert isinstance(args, tuple) and isinstance(kwargs, dict)
        if op in aliasing.CASTS:
            return _Alias(call(self.graph, aten._to_copy.default, args[0], dtype=val(old).dtype))
        if op in _RESHAPES and old.target is not aten.view.dtype:
            return self.reshape(old, first)
        if op is aten.squeeze or op is aten.squeeze_:
            _check_squeeze(old)
            return _Alias(self.copy(old, aten.reshape.default, (args[0], shape(old)), {}), first)
        if op in _POOLS and args[1] == [1] * _POOLS[op]:
            # torch does so too, and then sets the mean's strides if the argument has its channels last.
            pooled = list(range(-_POOLS[op], 0))
            return _Alias(self.copy(old, aten.mean.dim, (args[0], pooled, True), {}))
        if op in (aten.as_strided, aten.as_strided_):
            raise refusal(old, "as_strided depends on how tensors lie in memory. Use unfold or indexing.")
        if op in (aten.batch_norm, aten.instance_norm) and arguments(old)["running_mean"] is not None:
            return self.normalise(old, env, args)
        if isinstance(out := old.kwargs.get("out"), Node):
            self.write(old, env[out], writes.into_out(self.graph, old, args, kwargs))
            return env[out]
        if schema(old) is not None and schema(old).is_mutable:
            target = writes.out_of_place(old)
            # Export leaves out an argument that has its default, which the twin may lack: `bernoulli_(0.5)`.
            omitted = [*zip(schema(old).arguments, target._schema.arguments, strict=True)][len(args) :]
            kwargs = {b.name: a.default_value for a, b in omitted if not b.has_default_value()} | kwargs
            if _changes_layout(old):
                return _Alias(self.copy(old, target, args, kwargs), first)
            self.write(old, first, writes.new_value(self.graph, target, args, kwargs))
            return first
        node = self.copy(old, old.target, args, kwargs)
        if is_view(node):
            return _Alias(node, None if op is aten.contiguous else first)
        return _Alias(node, shared[0], _Tie.UNDECLARED) if shared else _Alias(node)

    def reshape(self, old: Node, source: _Alias) -> _Alias:
        node = self.copy(old, aten.reshape.default, (self.read(source), shape(old)), {})
        if aliasing.reshapes_in_place(old):
            return _Alias(node, source)
        result = _Alias(node)
        for other, copies in [(source, ()), *source.root.strangers]:
            result.estrange(other, (*copies, old))
        return result

    def copy(self, old: Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        value = old.meta.get("val")
        if value is None and target is operator.getitem:
            value = val(args[0])[args[1]]
        node.meta.update(val=value, needs_grad=carries_grad(target, node.all_input_nodes, value))
        return node

    def write(self, old: Node, alias: Any, value: Node) -> None:
        while alias.parent:
            parent = self.read(alias.parent)
            if alias.tie is not _Tie.DETACHED:
                value = writes.scatter(self.graph, old, self.read(alias), parent, value)
            elif parent.meta["needs_grad"]:
                raise refusal(
                    old,
                    "it changes a tensor that carries a gradient in place, through detach or under no_grad. "
                    "Compute a new tensor.",
                )
            else:
                # The gradient stays with the tensor that was written to, as in `buffer.data.add_(x)`.
                alias.node, alias.version = value, alias.root.version + 1
                value = self.without_grad(value)
            alias = alias.parent
        alias.node = value
        alias.version += 1
        for stranger, copies in alias.strangers:
            stranger.missed.append((old, copies))

    def normalise(self, old: Node, env: dict[Node, Any], args: tuple[Any, ...]) -> _Alias:
        """Batch and instance norm write their running statistics, though their schemas do not say so."""
        x, weight, bias, mean, variance, training, momentum, eps = args[:8]
        if not training:
            return _Alias(self.copy(old, old.target, args, {}))
        if packet(old) is aten.instance_norm:
            raise refusal(old, "instance norm with track_running_stats=True is not supported in training.")
        functional = aten._native_batch_norm_legit_functional.default
        node = call(self.graph, functional, x, weight, bias, mean, variance, True, momentum, eps)
        for index in (3, 4):
            statistic = call(self.graph, aten.detach.default, item(self.graph, node, index))
            self.write(old, env[old.args[index]], cast(self.graph, statistic, val(args[index]).dtype))  # type: ignore[index]
        return _Alias(item(self.graph, node, 0))
