"""Runs a case on ranks and in one process, and says how it came out. Any other outcome raises."""

import contextlib
import itertools
from unittest import mock

import torch

from parcomp.verify import judge as rules
from tests.differential.models import build
from tests.differential.parts.registry import RATE
from tests.differential.play import Record, Refused, finish_round, on_a_rank, play
from tests.oracle import Mismatch, Oracle

EQUAL, ILL_CONDITIONED = "equal", "ill-conditioned"
PATIENCE = 240.0  # seconds, after which a case has hung


def outcome(ranks, case, fault=contextlib.nullcontext):
    """`EQUAL`, `ILL_CONDITIONED`, or the message of a refusal on every rank."""
    with mock.patch.object(ranks, "timeout", PATIENCE):
        records = ranks.run(case.world, on_a_rank, case, fault)
    if refusals := {rank: x.message for rank, x in enumerate(records) if isinstance(x, Refused)}:
        if len(refusals) < case.world:
            raise Mismatch(f"only some ranks refused: {refusals}")
        return refusals[0]
    masks = [next(x.masks for x in records if x.data_rank == rank) for rank in range(case.data_size)]
    check_masks(case, records, masks)
    expected, exact = (reference(case, masks, dtype) for dtype in (torch.float32, torch.float64))
    found = EQUAL
    for rank, record in enumerate(records):
        assert list(record.tensors) == list(expected[record.data_rank].tensors)
        for kind, got in record.tensors.items():
            want, truth = (x[record.data_rank].tensors[kind] for x in (expected, exact))
            assert list(got) == list(want)
            allowed = rules.fp32_allowances(want) if "gradients" in kind else {}
            gaps = [rules.measure(name, got[name], want[name], allowed.get(name)) for name in want]
            gaps = [gap for gap in gaps if gap.fault]
            if faults := [f"{x.name} {x.fault}" for x in gaps if not is_rounding(x, want, truth)]:
                raise Mismatch(f"{kind} differ on rank {rank}:\n  " + "\n  ".join(faults))
            found = ILL_CONDITIONED if gaps else found
    return found


def is_rounding(gap, want, truth):
    """Whether one process in fp32 is itself nearly that far from one in fp64, and so cannot be the judge."""
    return gap.error is not None and gap.error <= 10 * rules.distance(want[gap.name], truth[gap.name])


def reference(case, masks, dtype):
    """A record for each data rank, with the gradients averaged over them."""
    oracle = Oracle(build(case.model).to(dtype), case.data_size)
    records = [Record(rank, [], {}) for rank in range(case.data_size)]
    plays = (
        play(case, oracle.copies[x.data_rank], x.data_rank, x, masks[x.data_rank], dtype) for x in records
    )
    for (number, then), *_ in zip(*plays, strict=True):
        shared = Record(0, [], {})
        finish_round(case, number, then, oracle.model, shared)
        for record in records:
            record.tensors.update(shared.tensors)
    return records


def check_masks(case, records, masks):
    """The reference takes the masks as they are, so it cannot tell whether they were drawn properly."""
    for rank, record in enumerate(records):
        pairs = zip(*(itertools.chain(*x) for x in (record.masks, masks[record.data_rank])), strict=True)
        if not all(torch.equal(*pair) for pair in pairs):
            raise Mismatch(f"masks differ between rank {rank} and another that shares its call")
    modes = [call.mode for round in case.rounds for call in round.calls]
    drawn = [
        x for own in masks for call, mode in zip(own, modes, strict=True) if mode != "eval" for x in call
    ]
    if not drawn:
        return
    kept = torch.cat([x.flatten() for x in drawn]).double()
    if abs(kept.mean() - (1 - RATE)) > 6 * (RATE * (1 - RATE) / len(kept)) ** 0.5:
        raise Mismatch(f"masks keep {kept.mean():.2f} of {len(kept)} elements")
    # Ranks, microbatches or layers that share a seed repeat each other's runs of elements.
    runs = kept.view(-1, 16)
    by_chance = len(runs) ** 2 / 2 * (RATE**2 + (1 - RATE) ** 2) ** 16
    if (repeats := len(runs) - len(runs.unique(dim=0))) > 3 + by_chance + 6 * by_chance**0.5:
        raise Mismatch(f"masks repeat {repeats} of their {len(runs)} runs of 16 elements")
