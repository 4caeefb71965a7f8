"""A rank that leaves something out ends the job on all, before any collective meets the wrong one."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist

import parcomp
from parcomp import CheckpointError, ParcompError
from tests.faults.small import batch, compiled, step
from tests.models import ragged, tiny
from tests.ranks import on_ranks
from tests.training.watching import COLLECTIVES, collectives

slow = pytest.mark.slow


@contextlib.contextmanager
def stopped(*places):
    """The block raises, says where each rank is, and has issued no collective."""
    with contextlib.ExitStack() as stack:
        issued = [stack.enter_context(collectives(kind)) for kind in COLLECTIVES]
        caught = stack.enter_context(pytest.raises(ParcompError, match="the ranks are out of step"))
        yield
    assert not any(issued)
    for place in places:
        assert re.search(place, str(caught.value), re.MULTILINE), caught.value


def skip_backward(model, arguments, folder):
    """Rank 1 drops a loss, as after `if loss.isnan(): continue`."""
    loss = model(**arguments).loss if isinstance(arguments, dict) else model(*arguments)
    again = (lambda: model(**arguments)) if isinstance(arguments, dict) else (lambda: model(*arguments))
    with stopped(
        r"rank 1 on \S+: at the start of call 2$", r"ranks? 0.*: at the start of the backward of call 1$"
    ):
        again() if dist.get_rank() == 1 else loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(ParcompError, match="out of step"):
        again()
    with pytest.raises(CheckpointError, match="out of step"):
        parcomp.save(folder / "saved", {"model": model})
    assert not (folder / "saved").exists()


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (2, {"shard": 2}),
        pytest.param(2, {"tp": 2}, marks=slow),
        (2, {"pp": 2}),
        pytest.param(2, {"cp": 2}, marks=slow),
        pytest.param(4, {"shard": 2}, marks=slow),
        pytest.param(4, {"shard": 2, "tp": 2}, marks=slow),
        pytest.param(4, {"shard": 2, "pp": 2}, marks=slow),
        pytest.param(4, {"shard": 4, "collectives": "hierarchical", "nodes": 2}, marks=slow),
    ],
    ids=str,
)
@on_ranks(pool="doomed")
def test_a_skipped_backward(world, plan, tmp_path):
    model = compiled(**plan)
    skip_backward(model, batch(model.data_rank), tmp_path)


@on_ranks(2, pool="doomed")
def test_a_skipped_backward_under_ep(tmp_path):
    model = parcomp.compile(tiny("qwen3_moe", layers=1), parcomp.Plan(ep=2, shard=1))
    skip_backward(model, ragged(model.data_rank), tmp_path)


def clip(model):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def without_sync(model, loss):
    with model.no_sync():
        loss.backward()


def weight(model, layer):
    return model.layers[layer].out.weight


# What rank 0 does next and what rank 1 does, after one backward and with two calls that await theirs.
APART = {
    "num_items": (
        (lambda m, *_: m.num_items([batch(0)]), "num_items$"),
        (lambda m, *_: m(*batch(0)), "call 4$"),
    ),
    "clipping": (
        (lambda m, *_: clip(m), r"the 2-norm of head.bias and 18 more"),
        (lambda m, *_: m(*batch(0)), "call 4$"),
    ),
    "norms of one size": (
        (lambda m, *_: weight(m, 0).norm(), r"the 2-norm of layers.0.out.weight$"),
        (lambda m, *_: weight(m, 1).norm(), r"the 2-norm of layers.1.out.weight$"),
    ),
    "full of one size": (
        (lambda m, *_: parcomp.full(weight(m, 0)), "parcomp.full of layers.0.out.weight"),
        (lambda m, *_: parcomp.full(weight(m, 1).grad), "parcomp.full of layers.1.out.weight"),
    ),
    "an early step": (
        (lambda m, *_: m(*batch(0)), "call 4$"),
        (
            lambda m, *_: (torch.optim.SGD(m.parameters()).step(), m(*batch(0))),
            "call 4 after 1 optimizer step",
        ),
    ),
    "a step on no gradient": (
        (lambda m, *_: m(*batch(0)), "call 4$"),
        (
            lambda m, *_: (m.zero_grad(), torch.optim.SGD(m.parameters()).step(), m(*batch(0))),
            "call 4 after 1",
        ),
    ),
    "zero_grad": (
        (lambda m, a, b: a.backward(), "the backward of call 2 into earlier gradients"),
        (lambda m, a, b: (m.zero_grad(), a.backward()), "the backward of call 2$"),
    ),
    "no_sync": (
        (lambda m, a, b: a.backward(), "the backward of call 2 into"),
        (lambda m, a, b: without_sync(m, a), "the backward of call 2 inside no_sync"),
    ),
    "another backward": (
        (lambda m, a, b: a.backward(), "the backward of call 2"),
        (lambda m, a, b: b.backward(), "the backward of call 3"),
    ),
}


IN_CI = ("num_items", "norms of one size", "full of one size", "an early step")


@pytest.mark.parametrize("case", [x if x in IN_CI else pytest.param(x, marks=slow) for x in APART])
@on_ranks(2, pool="doomed")
def test_ranks_that_do_different_things(case):
    model = compiled(shard=2)
    step()(model, model.data_rank)
    losses = [model(*batch(seed)) for seed in (1, 2)]
    with stopped(*(rf"rank {rank} on \S+: at the start of {x}" for rank, (_, x) in enumerate(APART[case]))):
        APART[case][dist.get_rank()][0](model, *losses)


@slow
@on_ranks(2, pool="doomed")
def test_two_models_of_one_shape_are_told_apart():
    models = compiled(shard=2), compiled(shard=2)
    with stopped("rank 0 .*: at the start of call 1$", "rank 1 .*: at the start of call 1 of model 2$"):
        models[dist.get_rank()](*batch(0))


@on_ranks(2, pool="doomed")
def test_a_replica_may_evaluate_alone_but_not_step_alone(tmp_path):
    model, rank = compiled(shard=1), dist.get_rank()
    if rank == 0:
        with torch.no_grad():
            model(*batch(0))
    step()(model, rank)
    if rank == 0:
        torch.optim.SGD(model.parameters()).step()
    with pytest.raises(
        CheckpointError, match=r"after 1 optimizer step .* while rank 1 .* after 0 optimizer steps"
    ):
        parcomp.save(tmp_path, {"model": model})
    with stopped("rank 0 .*: at the start of the backward of call 2 .* after 1 optimizer step"):
        step(1)(model, rank)


@on_ranks(2, pool="doomed")
def test_the_norm_of_another_model_of_the_same_shape():
    models = [compiled(shard=2) for _ in range(2)]
    with stopped(r"rank 1 on \S+: at the start of the 2-norm of \S+ of model 2"):
        torch.nn.utils.get_total_norm(list(models[dist.get_rank()].parameters()))


@on_ranks(2, pool="doomed")
def test_the_step_of_another_optimizer():
    model = compiled(shard=2)
    step()(model, model.data_rank)
    torch.optim.SGD(model.layers[model.data_rank].parameters()).step()
    with stopped(*(rf"rank {rank} on \S+: at the start of call 2 after 1 optimizer step" for rank in (0, 1))):
        model(*batch(0))
