"""What each segment keeps, recomputes and offloads for backward, and why."""

from collections import Counter
from functools import cached_property

from torch.fx import Node

from parcomp.ir.exchanges import is_collective
from parcomp.ir.graph import is_item, is_view, packet, val
from parcomp.ir.operators import ops
from parcomp.ir.operators_fp8 import SCALES
from parcomp.ir.program import Placement
from parcomp.ir.schedule import Action
from parcomp.passes.origins import origins
from parcomp.passes.place import Policy, apply_placements, by_policy, policies
from parcomp.placement.mix import must_offload
from parcomp.planner.outcome import Outcome
from parcomp.report.data import Activation, Segment
from parcomp.report.naming import Named

KEEP, RECOMPUTE, OFFLOAD = Placement

CHEAPEST = "among the cheapest in seconds per byte saved"
# Copies count as hidden where computation waits for less than this share of their time.
_HIDDEN = 0.1


def segments(outcome: Outcome, named: list[Named]) -> tuple[Segment, ...]:
    program = outcome.placed.program
    readers = Counter(value for step in program.steps for value in step.inputs)
    each, found = policies(program, outcome.plan.recompute), []
    for own in named:
        steps = [program.steps[index] for index in own.steps]
        shared = {
            x for x, value in zip(own.segment.inputs, steps[0].inputs, strict=True) if readers[value] > 1
        }
        layers = dict.fromkeys(program.storage.units[x.layer].name for x in steps if x.layer is not None)
        activations = _Reasons(outcome, own, each[own.steps[0]], shared).activations()
        found.append(Segment(name=own.name, count=len(steps), layers=tuple(layers), activations=activations))
    return tuple(found)


class _Reasons:
    """A choice is put down to the first that would have made it: the graph, the policy, or the planner."""

    def __init__(self, outcome: Outcome, named: Named, policy: Policy, shared: set[Node]) -> None:
        self._outcome, self._named, self._policy, self._shared = outcome, named, policy, shared
        self._always, self._usual = (by_policy(named.segment, x) for x in (Policy.NONE, policy))

    def activations(self) -> tuple[Activation, ...]:
        segment, names, job = self._named.segment, self._named.values, self._outcome.job
        again = {*segment.backward, *segment.byproducts.values()} & segment.placements.keys()
        placements = dict.fromkeys(again, RECOMPUTE) | dict.fromkeys(segment.saved, KEEP)
        placements |= dict.fromkeys(segment.offloaded, OFFLOAD)
        reasons = {KEEP: self._kept, RECOMPUTE: self._recomputed, OFFLOAD: self._offloaded}
        modules = origins(segment.graph)
        return tuple(
            Activation(
                name=names[x],
                module=self._inside_layer(modules[x].get("module") or ""),
                bytes=0 if x.op != "placeholder" and is_view(x) and x in again else job.bytes(val(x)),
                shared=x in self._shared,
                placement=placements[x].value,
                reason=reasons[placements[x]](x),
            )
            for x in segment.graph.nodes
            if x in placements and x in names
        )

    def _inside_layer(self, module: str) -> str:
        """A graph has the names of the first layer that it was made from."""
        for unit in self._outcome.placed.program.storage.units:
            if unit.is_layer and f"{module}.".startswith(f"{unit.name}."):
                return module[len(unit.name) + 1 :]
        return module

    def _kept(self, node: Node) -> str:
        if node in self._shared:
            return "an input that other steps share"
        if node.op == "placeholder":
            return "an input, which cannot be recomputed"
        if is_item(node) and packet(node.args[0]) is ops.linear_cross_entropy:
            return "the fused loss has computed its gradients already"
        if self._policy is Policy.FULL and packet(node.args[0] if is_item(node) else node) in SCALES:
            return "it is small, and takes a pass over a tensor"
        if self._policy is not Policy.CHEAP:
            is_layer = self._outcome.placed.program.steps[self._named.steps[0]].layer is not None
            is_asked = is_layer or self._outcome.plan.recompute == "none"
            return self._said("recompute") if is_asked else "it is outside the layers"
        is_asked, recipe = must_offload(self._outcome.plan), self._outcome.placed.recipe
        if self._outcome.fits and not any(x.recomputed or (x.offloaded and not is_asked) for x in recipe):
            return "there is room for it"
        return (
            "other savings cost less per byte, and were enough"
            if self._outcome.fits
            else "doing without it would not lower the peak"
        )

    def _recomputed(self, node: Node) -> str:
        if is_collective(node) and self._always[node] is RECOMPUTE:
            return "gathered again, so that a rank keeps only its part"
        if self._always[node] is RECOMPUTE and is_item(node) and packet(node.args[0]) is ops.to_fp8:
            return "cast again from what is gathered again"
        if self._always[node] is RECOMPUTE:
            return "a view" if is_view(node) else "made of gathered weights or constants alone"
        if self._usual[node] is RECOMPUTE:
            return self._said("recompute") if self._policy is Policy.FULL else "nearly free"
        if node in self._usually_saved:
            return CHEAPEST
        return "needed to recompute another value"

    def _offloaded(self, node: Node) -> str:
        if must_offload(self._outcome.plan) and (
            node.op == "placeholder" or self._policy is not Policy.CHEAP
        ):
            return self._said("offload")
        return "its copy hides behind compute" if self._copies_hide else "worth the wait for its copy"

    def _said(self, field: str) -> str:
        return f"the plan says {field}={getattr(self._outcome.plan, field)}"

    @cached_property
    def _usually_saved(self) -> set[Node]:
        return set(apply_placements(self._named.segment, self._usual).saved)

    @cached_property
    def _copies_hide(self) -> bool:
        steps = set(self._named.steps)
        copies = [
            interval
            for task, interval in self._outcome.timeline.intervals.items()
            if task.action in (Action.OFFLOAD, Action.RELOAD) and task.subject in steps
        ]
        return sum(x.exposed_s for x in copies) <= _HIDDEN * sum(x.stop - x.start for x in copies)
