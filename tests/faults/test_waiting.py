"""A rank that stalls or raises is named by the others, with what they were waiting in.

The pool's own timeout is half an hour, so a test that sets none passes only if the others are told.
"""

import re
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp import CheckpointError, ParcompError
from parcomp.runtime import bulletin, meeting, watchdog
from parcomp.torch_private import timeout_of
from tests.faults.small import Small, batch, before_unit, compiled, raising, step, wait_for
from tests.models import ragged, tiny
from tests.oracle import Trial
from tests.ranks import on_ranks

slow = pytest.mark.slow

# Where rank 1 stops, counted in units that it has begun, and what rank 0 then waits in.
CASES = [
    (2, {"shard": 2}, 2, "the all-gather of the weights of layers.3, in call 2"),
    pytest.param(
        2,
        {"shard": 2},
        8,
        r"the reduce-scatter of the gradient of layers.1, in the backward of call 2",
        marks=slow,
    ),
    pytest.param(
        2,
        {"shard": 1},
        8,
        r"the all-reduce of the gradient of layers.1, in the backward of call 2",
        marks=slow,
    ),
    pytest.param(2, {"tp": 2}, 2, r"the \S+ of layers.1, in call 2", marks=slow),
    (2, {"pp": 2}, 0, r"the exchange of stage \d's \w+ for microbatch \d.*, in call 2"),
    pytest.param(2, {"cp": 2, "shard": 1}, 2, r"the \S+ of layers.1, in call 2", marks=slow),
    pytest.param(4, {"shard": 2}, 2, "the all-gather of the weights of layers.3, in call 2", marks=slow),
]


def warmed(plan):
    model = compiled(**plan)
    step()(model, model.data_rank)
    model.zero_grad()
    return model


def report_of(run, folder):
    """On the ranks that wait."""
    with pytest.raises(ParcompError) as caught:
        run()
    (folder / f"told-{dist.get_rank()}").touch()
    return str(caught.value)


def impatient_after(path):
    """Shortens the timeout once rank 1 has stopped. Until then, a busy machine may hold any rank up."""
    dog = watchdog.current()
    threading.Thread(target=lambda: (wait_for(path), setattr(dog, "timeout", 1)), daemon=True).start()


def stop(folder):
    (folder / "stopped").touch()
    wait_for(folder / "told-0")


def stall(run, count, folder, waits_in):
    if dist.get_rank() == 1:
        with before_unit(count, lambda: stop(folder)), pytest.raises(ParcompError, match="waited"):
            run()
        return
    if dist.get_rank() == 0:
        impatient_after(folder / "stopped")
    report = report_of(run, folder)
    assert re.match(r"rank 0 waited for 1 s for rank 1 ", report), report
    assert re.search(rf"rank 0 on \S+: in {waits_in}", report), report
    line = r"(\S+ in \S+, called from )?\S+small.py:\d+ in wait_for"  # It polls, so it may be inside pathlib.
    assert re.search(rf"rank 1 on \S+: in no collective of parcomp's, at {line}", report), report


def fail_alone(run, count, folder, waits_in):
    if dist.get_rank() == 1:
        with before_unit(count, raising(IndexError("a bad batch"))), pytest.raises(IndexError):
            run()
        wait_for(folder / "told-0")  # It lives on, and its connections with it.
        with pytest.raises(ParcompError, match="a bad batch"):
            run()
        return
    report = report_of(run, folder)
    assert report.startswith("rank 1 raised IndexError: a bad batch, in "), report
    assert re.search(rf"rank 0 on \S+: in {waits_in}", report), report


@pytest.mark.parametrize("fault", [stall, fail_alone])
@pytest.mark.parametrize(("world", "plan", "count", "waits_in"), CASES, ids=lambda x: str(x)[:24])
@on_ranks(pool="doomed")
def test_the_others_say_what_they_waited_in(world, plan, count, waits_in, fault, tmp_path):
    model = warmed(plan)
    fault(lambda: step(1)(model, model.data_rank), count, tmp_path, waits_in)


@slow
@pytest.mark.parametrize("fault", [stall, fail_alone])
@on_ranks(2, pool="doomed")
def test_the_same_under_ep(fault, tmp_path):
    model = parcomp.compile(tiny("qwen3_moe", layers=1), parcomp.Plan(ep=2, shard=1))
    model(**ragged(0))
    fault(lambda: model(**ragged(0)), 1, tmp_path, "the all-to-all of model.layers.0, in call 2")


@on_ranks(2, pool="doomed")
def test_a_call_that_is_refused_on_one_rank_is_quoted_to_the_others(tmp_path):
    trial, rank = Trial(Small(), example=batch(0), shard=2, batch=4), dist.get_rank()
    model = trial.model

    def too_large():
        with pytest.raises(parcomp.PlanError):
            model(*batch(0, rows=5))

    if rank == 1:
        too_large()
    trial.check(step())  # Nothing had been sent, so a smaller call takes its place.
    if rank == 1:
        too_large()
        return stop(tmp_path)
    impatient_after(tmp_path / "stopped")
    report = report_of(lambda: model(*batch(0)), tmp_path)
    assert report.startswith("rank 0 waited for 1 s for rank 1 at the start of call 2."), report
    assert re.search("rank 1 .* after it raised PlanError: batch=4 is declared", report), report


@slow
@on_ranks(2, pool="doomed")
def test_a_long_wait_is_reported_and_is_no_failure(tmp_path):
    trial, said = Trial(Small(), example=batch(0), shard=2), []
    trial.check(step())

    def note(self, text):
        said.append(text)
        (tmp_path / "warned").touch()

    with mock.patch.object(watchdog, "WARN_AFTER", 0.3), mock.patch.object(watchdog.Watchdog, "_print", note):
        if dist.get_rank() == 1:
            wait_for(tmp_path / "warned")
        trial.check(step(1))
    if dist.get_rank() == 0:
        assert re.match(
            r"has waited for \d+ s of 1800 for rank 1 at the start of call 2.\n.*wait_for", said[0]
        )


@on_ranks(4, pool="doomed")
def test_every_group_outlasts_the_timeout_which_is_the_default_groups_unless_given():
    dist.group.WORLD.set_timeout(timedelta(seconds=5000))
    mesh = compiled(shard=2).forward._shards.mesh
    groups = dist.group.WORLD, mesh.shard_group, mesh.replica_group, watchdog.current().roll()
    for given, seconds in ((None, 5000), (9000, 9000), (None, 9000)):
        parcomp.compile(torch.nn.Linear(2, 2), timeout=given)
        assert meeting.job_timeout() == seconds
        assert all(seconds < timeout_of(group).total_seconds() < seconds + 60 for group in groups)
    for wrong in (0, -1.0, "60", True, float("inf"), float("nan"), timedelta(seconds=5)):
        with pytest.raises(ParcompError, match="timeout is"):
            parcomp.compile(torch.nn.Linear(2, 2), timeout=wrong if dist.get_rank() == 2 else None)


@on_ranks(2, pool="doomed")
def test_a_rank_that_never_compiles_is_named():
    if dist.get_rank() == 0:
        with pytest.raises(ParcompError, match=r"rank 1 did not call parcomp.compile within"):
            compiled(timeout=0.3)


@on_ranks(2, pool="doomed")
def test_a_save_waits_for_a_late_rank_but_not_for_one_that_waits_for_it(tmp_path):
    trial, rank = Trial(Small(), example=batch(0), shard=2), dist.get_rank()
    state, warned = {"model": trial.model}, tmp_path / "warned"
    with mock.patch.object(meeting, "SHORT_WAIT", 0.1):
        with mock.patch("warnings.warn", lambda text, *_, **__: warned.exists() or warned.write_text(text)):
            if rank == 1:
                wait_for(warned)
                time.sleep(1)
            parcomp.save(tmp_path / "late", state)
        assert re.search(r"waiting for rank 1\n(.*\n)?  rank 1 .* in wait_for", warned.read_text())
        if rank == 0:
            with pytest.raises(CheckpointError, match=r"(?s)rank 1 did not call.*rank 1 .*start of call 1"):
                parcomp.save(tmp_path / "alone", state)
        trial.check(step())


@on_ranks(2, pool="doomed")
def test_ranks_that_keep_moving_leave_the_store_alone():
    model, ask = warmed({"shard": 2}), bulletin.Bulletin._ask
    with mock.patch.object(bulletin.Bulletin, "_ask", autospec=True, side_effect=ask) as requests:
        start = time.monotonic()
        for seed in range(30):
            step(seed)(model, model.data_rank)
        ticks = (time.monotonic() - start) / watchdog.current()._tick
    # Only a tick in which nothing moved, as on a busy machine, asks at all.
    assert requests.call_count <= 3 * (ticks + 1)
    assert watchdog.current().journal.oldest() is None
