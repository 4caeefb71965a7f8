"""Lays a model's parameters out in units and flat buffers. This is done once, for all call signatures."""

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import nn

from parcomp.ir.graph import packet
from parcomp.ir.operators import ops
from parcomp.ir.program import Trace, parameter_name
from parcomp.passes.experts import dealt_experts
from parcomp.passes.fp8_choice import Verdict, verdicts
from parcomp.runtime.cuts import Split
from parcomp.runtime.storage import ALIGNMENT, Flat, Fp8, Slot, Storage, Unit, expert_shard, padded_size

# A member of a container that is this many times its median size (an embedding, a head) is no layer.
_OUTSIZED = 4


def arrange(
    model: nn.Module,
    trace: Trace | None,
    shard: int,
    tp: int = 1,
    tp_rank: int = 0,
    splits: Mapping[str, Split] | None = None,
    fp8: bool = False,
    ep: int = 1,
) -> Storage:
    """Layers come from the module tree. The trace, if there is one, puts units in the order of their use,
    separates what comes before the layers from what comes after, and makes sibling projections adjacent.
    Of a parameter in `splits`, the storage holds the part of `tp_rank`, and of experts one in `ep`.
    """
    parameters = dict(model.named_parameters())
    layers = set(_layers(model, ""))
    used = _order_of_use(trace) if trace else []

    members: dict[tuple[str, bool], list[str]] = {}
    outer = "root"
    for name in dict.fromkeys((*used, *parameters)):
        layer = enclosing(name, layers)
        outer = f"after {layer}" if layer and used else outer
        members.setdefault((layer, True) if layer else (outer, False), []).append(name)
    if not used and ("root", False) in members:
        members = {("root", False): []} | members

    siblings = _siblings(trace) if trace else []
    in_layers = {name for name in parameters if enclosing(name, layers)}
    chosen = verdicts(parameters, in_layers, trace, splits or {}, tp) if fp8 else {}
    experts = dealt_experts(trace, ep, splits or {})
    units = []
    for (name, is_layer), names in members.items():
        kinds = ({n: parameters[n] for n in names if parameters[n].requires_grad == k} for k in (True, False))
        trained, frozen = (
            _with_experts(kind, experts, ep, siblings, shard, tp, splits or {}, tp_rank) for kind in kinds
        )
        if fp8:
            trained, frozen = (_with_scales(flat, siblings, chosen) for flat in (trained, frozen))
        units.append(Unit(name, trained, frozen, is_layer))
    return Storage(tuple(units), tp, tp_rank, fp8, ep=ep)


def enclosing(path: str, layers: set[str] | dict[str, int]) -> str | None:
    """The layer that a module or parameter is, or lies inside."""
    while path and path not in layers:
        path = path.rpartition(".")[0]
    return path or None


def _layers(module: nn.Module, prefix: str) -> Iterator[str]:
    """The members of the outermost lists of modules."""
    children = {prefix + name: child for name, child in module.named_children()}
    sizes = {name: sum(p.numel() for p in child.parameters()) for name, child in children.items()}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    typical = statistics.median_high([n for n in sizes.values() if n] or [0])
    for name, child in children.items():
        if is_list and 0 < sizes[name] <= _OUTSIZED * typical and not _is_stack(child):
            yield name
        else:
            yield from _layers(child, name + ".")


def _is_stack(module: nn.Module) -> bool:
    """Whether a member of a list is itself a list of equal blocks, which are then the layers."""
    kinds = {type(child) for child in module.children()}
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(kinds) == 1


def _order_of_use(trace: Trace) -> list[str]:
    names = (parameter_name(x) for node in trace.graph.nodes for x in node.all_input_nodes)
    return [name for name in dict.fromkeys(names) if name]


def _siblings(trace: Trace) -> list[list[str]]:
    """The weights, and apart from them the biases, of linears that read one input."""
    groups = []
    for node in trace.graph.nodes:
        linears = [u for u in node.users if packet(u) is ops.linear and u.args[0] is node and not u.args[4]]
        for position in (1, 2) if len(linears) > 1 else ():
            groups.append(
                [name for linear in sorted(linears) if (name := parameter_name(linear.args[position]))]
            )
    return groups


def _with_experts(
    parameters: dict[str, nn.Parameter],
    experts: Collection[str],
    ep: int,
    siblings: Sequence[list[str]],
    shard: int,
    tp: int,
    splits: Mapping[str, Split],
    tp_rank: int,
) -> Flat:
    """This rank's experts, and then the rest. Each part is padded for the ranks that it is split over."""
    shapes = {name: tuple(p.shape) for name, p in parameters.items()}
    own = {name: (shape[0] // ep, *shape[1:]) for name, shape in shapes.items() if name in experts}
    rest = _flats({n: x for n, x in shapes.items() if n not in own}, siblings, shard, tp, splits)[tp_rank]
    if not own:
        return rest
    first = _flats(own, (), ranks := expert_shard(shard, ep), tp, splits)[tp_rank]
    slots = [replace(slot, ep=ep) for slot in first.slots]
    slots += [replace(slot, offset=first.size + slot.offset) for slot in rest.slots]
    return Flat(tuple(slots), first.size + rest.size, first.size, ranks)


def _flats(
    parameters: dict[str, tuple[int, ...]],
    siblings: Sequence[list[str]],
    shard: int,
    tp: int,
    splits: Mapping[str, Split],
) -> list[Flat]:
    """Each tensor-parallel rank's flat buffer. They have one size, and what several hold has one offset in
    all of them, so that an element's holders are at the same place in their shard groups.
    """
    group_of = {name: group for group in reversed(siblings) for name in group}
    # Matrices first: siblings that were declared together are then adjacent even without a trace.
    firsts = sorted(parameters, key=lambda name: len(parameters[name]) < 2)
    ordered = dict.fromkeys(name for first in firsts for name in group_of.get(first, [first]))
    rows: list[list[Slot]] = []
    stops = [0] * tp
    for name in (name for name in ordered if name in parameters):
        whole, split = parameters[name], splits.get(name)
        starts = stops if split and not split.cut.overlaps else [max(stops)] * tp
        shapes = (split.local_shape(whole, rank) if split else whole for rank in range(tp))
        offsets = [_round_up(n, ALIGNMENT) for n in starts]
        rows.append([Slot(name, x, n, split, offsets == stops) for x, n in zip(shapes, offsets, strict=True)])
        stops = [slot.stop for slot in rows[-1]]
    size = padded_size(max(stops), shard)
    return [Flat(tuple(row[rank] for row in rows), size) for rank in range(tp)]


def _with_scales(flat: Flat, siblings: Sequence[list[str]], chosen: Mapping[str, Verdict]) -> Flat:
    """Neighbouring siblings share a scale, so that they can be one GEMM."""
    matrices = [slot for slot in flat.slots if slot.name in chosen]
    is_gathered = matrices and all(chosen[slot.name].gathered for slot in matrices)
    vectors_at = matrices[-1].stop if is_gathered else None
    slots: list[Slot] = []
    count = 0
    for slot in flat.slots:
        reason, scale = chosen[slot.name].reason if slot.name in chosen else "", None
        if slot.name in chosen and not reason:
            follows = slots and slots[-1].fp8.scale is not None
            count += not (follows and any(slot.name in x and slots[-1].name in x for x in siblings))
            scale = count - 1
        slots.append(replace(slot, fp8=Fp8(scale, vectors_at, reason)))
    return replace(flat, slots=tuple(slots))


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
