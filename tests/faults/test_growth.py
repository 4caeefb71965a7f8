"""A thousand steps of changing batch sizes leave nothing behind."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp.cost import allocations, operators
from parcomp.placement import options
from parcomp.runtime import watchdog
from parcomp.runtime.bulletin import Bulletin
from tests.faults.growth import check_no_growth, held
from tests.faults.small import Small, batch
from tests.ranks import on_ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (1, {}),
        pytest.param(2, {"shard": 2}, marks=slow),
        pytest.param(2, {"tp": 2}, marks=slow),
        pytest.param(2, {"pp": 2}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.timeout(1500)
def test_memory_does_not_grow(ranks, monkeypatch, world, plan):
    monkeypatch.setattr(ranks, "timeout", 1400)  # On a busy machine, each collective waits for a core.
    ranks.run(world, check_no_growth, 1000, 100, **plan)


@slow
@on_ranks(1)
def test_planning_for_ever_new_sizes_fills_only_caches_of_a_fixed_size():
    """A call that must offload is planned for its own sizes, which are otherwise never forgotten."""
    model = parcomp.compile(Small(), parcomp.Plan(memory="1GiB", offload="activations"), example=batch(0))

    def blocks_after(rows):
        for length in range(4, 16):
            model(*batch(0, rows, length)).backward()
        return held(torch.device("cpu")).blocks

    with contextlib.ExitStack() as stack:
        for module in (allocations, operators, options):
            stack.enter_context(mock.patch.object(module, "_MOST_REMEMBERED", 4))
        counts = [blocks_after(rows) for rows in (2, 3, 4, 5)]
    # The choice itself is kept, for the last 1,024 sizes. What led to it is over 1,000 blocks a size.
    assert (counts[-1] - counts[1]) / 24 < 200, counts


def test_looking_for_news_does_not_lengthen_a_store_that_is_a_file(tmp_path):
    """That of `init_method="file://..."` is a log of all writes, and an idle rank looks every tick."""
    file = tmp_path / "store"
    with contextlib.closing(Bulletin(dist.FileStore(str(file)), "job")) as bulletin:
        bulletin.post("news", n=1)
        size = file.stat().st_size
        for _ in range(3):
            assert (bulletin.read("news"), bulletin.read("nothing")) == ([{"n": 1}], [])
        assert file.stat().st_size == size


@on_ranks(2, pool="doomed")
def test_saves_and_reports_of_a_long_wait_leave_no_key_of_each_rank_in_the_store(tmp_path):
    model = parcomp.compile(torch.nn.Linear(2, 2))
    dog, store = watchdog.current(), dist.group.WORLD.get_group_store()

    def keys_after(work, numbers):
        for number in numbers:
            work(number)
        dist.barrier()
        count = store.num_keys()
        dist.barrier()
        return count

    def save(number):
        parcomp.save(tmp_path / f"step-{number}", {"model": model})

    def ask(number):
        if dist.get_rank() == 0:
            assert len(dog.ask_around(f"waiting/{number}")) == 2

    assert keys_after(save, [0]) == keys_after(save, [1, 2])
    with mock.patch.object(watchdog, "ANSWER_WITHIN", 100.0):
        before = keys_after(ask, [0])
        assert keys_after(ask, [1, 2, 3]) - before == 3  # the questions themselves
