"""The pool of ranks reports every way in which a call can go wrong, and then serves the next call."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankError, Ranks


def add_ranks(offset=0):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total.item(), hash("parcomp")


def on_last_rank(action, *args):
    if dist.get_rank() == dist.get_world_size() - 1:
        action(*args)
    dist.barrier()


def test_ranks_form_a_group_of_any_size_and_differ_in_hash_seed(ranks):
    for world in (4, 1, 3, 2):
        totals, hashes = zip(*ranks.run(world, add_ranks, offset=1), strict=True)
        assert totals == (world * (world + 1) // 2,) * world
        assert len(set(hashes)) == world


def test_failure_on_one_rank_is_raised_with_its_traceback(ranks):
    with pytest.raises(ValueError, match=r"(?s)invalid literal.*on rank 1.*on_last_rank"):
        ranks.run(2, on_last_rank, int, "one")
    assert ranks.run(2, add_ranks)[0][0] == 1


def test_hung_and_dead_workers_are_reported_and_replaced():
    with Ranks() as pool:
        pool.run(1, add_ranks)
        process, patience, pool.timeout = pool.workers[0].process, pool.timeout, 0.5
        with pytest.raises(RankError, match=r"(?s)did not finish.*on_last_rank"):
            pool.run(1, on_last_rank, time.sleep, 600)
        assert process.poll() is not None
        pool.timeout = patience
        with pytest.raises(RankError, match="exit code 7"):
            pool.run(1, on_last_rank, os._exit, 7)
