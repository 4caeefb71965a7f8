"""Says in a few lines what tensor parallelism split, and what it left whole and why."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from torch.fx import Node

from parcomp.ir.exchanges import is_exchange
from parcomp.ir.graph import packet, schema
from parcomp.ir.program import Program
from parcomp.passes.partition import pins
from parcomp.passes.partition.matrices import weights_behind
from parcomp.passes.partition.propose import Proposals
from parcomp.passes.partition.rules import rules_for
from parcomp.runtime.storage import Slot


def describe(program: Program, proposals: Proposals) -> tuple[str, ...]:
    slots = [slot for _, _, slot in program.storage.slots()]
    readers = {name: junction.readers for junction in proposals.junctions for name in junction.parameters}
    kinds: dict[str, list[str]] = defaultdict(list)
    for slot in slots:
        if slot.split or len(slot.shape) > 1:
            kinds[_kind(slot, readers.get(slot.name, []))].append(slot.name)
    total = sum(math.prod(slot.whole_shape) for slot in slots)
    split = sum(math.prod(slot.whole_shape) for slot in slots if slot.split)
    lines = [f"{split / max(total, 1):.1%} of the weights are split over {program.storage.tp} ranks."]
    lines += [f"{kind}: {listed(names)}" for kind, names in sorted(kinds.items(), key=_split_first)]
    return *lines, *_without_rules(proposals)


def _split_first(entry: tuple[str, list[str]]) -> tuple[bool, str]:
    return not entry[0].startswith("split"), entry[0]


def _kind(slot: Slot, readers: list[Node]) -> str:
    if slot.split:
        return f"split along dimension {slot.split.dim}" + ", with shared ranges" * slot.split.cut.overlaps
    users = [user for reader in readers for user in _consumers(reader)]
    if not users:
        return "replicated, since this call does not use it"
    if any(map(pins.forbids, users)):
        return "replicated, as the plan's split asks"
    if any(not rules_for(user) for user in users):
        return "replicated, since its operator has no rule"
    return "replicated, since no split is worth its collectives"


def _consumers(weight: Node) -> Iterator[Node]:
    for user in weight.users:
        yield user
        if weights_behind(user):
            yield from _consumers(user)


def _without_rules(proposals: Proposals) -> Iterator[str]:
    modules: dict[str, list[str]] = defaultdict(list)
    for node in proposals.calls:
        if node in proposals.active and schema(node) and not rules_for(node) and not is_exchange(node):
            modules[str(packet(node))].append(node.meta.get("module") or "the model")
    yield from (f"{op} has no rule, and runs replicated in {listed(names)}" for op, names in modules.items())


def listed(names: list[str]) -> str:
    """Names that differ only in their layer's number are given once."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1)].append(name)
    return ", ".join(pattern if len(group) > 1 else group[0] for pattern, group in groups.items())
