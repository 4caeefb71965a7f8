"""Stock optimizers, clipping and norms on sharded tensors, against the same calls on plain ones."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

from parcomp.runtime import collectives
from parcomp.runtime.boxes import cut
from parcomp.runtime.sharded import ShardedTensor, full
from tests.runtime.sharding import shard_flat, shard_range

SHAPES = [(1,), (7, 3), (), (2, 3, 2), (5,)]
PATHS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPTIMIZERS = {
    "SGD": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "Adam": (optim.Adam, {}),
    "AdamW": (optim.AdamW, {}),
    "amsgrad": (optim.AdamW, {"amsgrad": True}),
    "RMSprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "Adagrad": (optim.Adagrad, {"initial_accumulator_value": 0.1}),
}
CASES = [(name, path) for name in OPTIMIZERS for path in PATHS if (name, path) != ("RMSprop", "fused")]


def draw(device="cpu"):
    return [torch.randn(shape, device=device) for shape in SHAPES]


def set_grads(plain, mixed):
    for reference, parameter in zip(plain, mixed, strict=True):
        reference.grad = torch.randn_like(reference)
        grad = reference.grad.clone()
        if isinstance(parameter, ShardedTensor):
            grad = ShardedTensor(cut(grad, parameter.ownership.boxes), parameter.ownership)
        parameter.grad = grad


def parameters(wholes, shards):
    """The plain reference, and the same parameters all sharded but the last."""
    mixed = [*shards[:-1], wholes[-1].clone()]
    return [nn.Parameter(t.clone()) for t in wholes], [nn.Parameter(t) for t in mixed]


def train(name, path, plain, mixed):
    kind, options = OPTIMIZERS[name]

    def build(group):
        return kind(group, lr=0.1, weight_decay=0.01, **options, **PATHS[path])

    reference, optimizer = build(plain), build(mixed)
    for step in range(4):
        set_grads(plain, mixed)
        if step == 2:  # Resume from a state dict, and step on zeroed gradients.
            state, optimizer = copy.deepcopy(optimizer.state_dict()), build(mixed)
            optimizer.load_state_dict(state)
            reference.zero_grad(set_to_none=False)
            optimizer.zero_grad(set_to_none=False)
        reference.step()
        optimizer.step()
        optimizer.zero_grad()
        assert all(parameter.grad is None for parameter in mixed)
    return reference, optimizer


def check_optimizer(name, path):
    wholes = draw()
    plain, mixed = parameters(wholes, shard_flat(wholes, dist.group.WORLD))
    assert any(parameter.local.numel() == 0 for parameter in mixed[:-1])
    reference, optimizer = train(name, path, plain, mixed)
    for expected, parameter in zip(plain, mixed, strict=True):
        assert_close(full(parameter), expected)
        state = {key: full(value) for key, value in optimizer.state[parameter].items()}
        assert_close(state, reference.state[expected])


@pytest.mark.parametrize(("name", "path"), CASES)
def test_stock_optimizer_matches_plain_tensors(ranks, name, path):
    ranks.run(3, check_optimizer, name, path)


def check_clipping(foreach):
    wholes = draw()
    plain, mixed = parameters(wholes, shard_flat(wholes, dist.group.WORLD))
    norms = []
    for order in (1, 2, 3.5, math.inf):
        set_grads(plain, mixed)
        norms.append(clip_grad_norm_(mixed, 0.5, order, foreach=foreach))
        assert type(norms[-1]) is torch.Tensor and norms[-1] > 0.5
        assert_close(norms[-1], clip_grad_norm_(plain, 0.5, order))
        assert_close([full(p.grad) for p in mixed], [p.grad for p in plain])
    set_grads(plain, mixed)
    clip_grad_value_(mixed, 0.3, foreach=foreach)
    clip_grad_value_(plain, 0.3)
    assert_close([full(p.grad) for p in mixed], [p.grad for p in plain])
    return [norm.item() for norm in norms]


@pytest.mark.parametrize("foreach", [None, True, False])
def test_stock_clipping_matches_plain_tensors_and_ranks_agree_exactly(ranks, foreach):
    first, *others = ranks.run(3, check_clipping, foreach)
    assert others == [first, first]


def check_norms_of_each_form():
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        wholes = [whole.to(dtype) for whole in draw()]
        for group in (dist.group.WORLD, None):
            for whole, shard in zip(wholes, shard_flat(wholes, group), strict=True):
                for norm in (
                    lambda t: t.norm(),
                    lambda t: t.norm(1),
                    lambda t: t.norm(math.inf),
                    lambda t: torch.linalg.vector_norm(t, 3, dtype=torch.float64),
                    lambda t: torch.linalg.vector_norm(t, dim=tuple(range(-t.dim(), 0)), keepdim=True),
                ):
                    assert_close(norm(shard), norm(whole))


def check_nan_or_inf_on_any_rank_reaches_all():
    for bad in (math.nan, math.inf):
        for at in range(6):
            whole = torch.randn(6).index_fill_(0, torch.tensor(at), bad)
            (shard,) = shard_flat([whole], dist.group.WORLD)
            for order in (1, 2, math.inf):
                assert_close(shard.norm(order), torch.tensor(bad), equal_nan=True)


def check_list_of_mixed_dtypes_takes_one_collective():
    wholes, halves = draw(), [whole.bfloat16() for whole in draw()]
    shards = [*shard_flat(wholes, dist.group.WORLD), *shard_flat(halves, dist.group.WORLD), wholes[1]]
    with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather:
        norms = torch._foreach_norm(shards)
    assert gather.call_count == 1
    assert_close(list(norms), [whole.norm() for whole in [*wholes, *halves, wholes[1]]])


def check_backward_through_a_norm():
    wholes = draw()
    plain, mixed = parameters(wholes, shard_flat(wholes, dist.group.WORLD))
    for group in (plain, mixed):
        sum(parameter.norm() for parameter in group).backward()
    assert_close([full(p.grad) for p in mixed], [p.grad for p in plain])


@pytest.mark.parametrize(
    "check",
    [
        check_norms_of_each_form,
        check_nan_or_inf_on_any_rank_reaches_all,
        check_list_of_mixed_dtypes_takes_one_collective,
        check_backward_through_a_norm,
    ],
)
def test_norms_are_those_of_the_whole(ranks, check):
    ranks.run(3, check)


def check_replicas_are_counted_once():
    group, _ = dist.new_subgroups(2)
    wholes = draw()
    shards = shard_flat(wholes, group)
    assert_close(list(torch._foreach_norm(shards)), [whole.norm() for whole in wholes])
    assert_close([full(shard) for shard in shards], wholes, rtol=0, atol=0)


def test_replicas_are_counted_once(ranks):
    ranks.run(4, check_replicas_are_counted_once)


def test_torch_chooses_its_foreach_path_by_default():
    parameter = nn.Parameter(shard_range(torch.ones(3), 0, 3))
    parameter.grad = torch.ones_like(parameter)
    with mock.patch.object(torch, "_foreach_norm", wraps=torch._foreach_norm) as norm:
        clip_grad_norm_([parameter], 1.0)
    assert type(norm.call_args_list[0].args[0][0]) is ShardedTensor


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "path"), [case for case in CASES if case != ("Adagrad", "fused")])
@pytest.mark.parametrize("ranges", [[(0, 0), (3, 20), (0, 1), (0, 0), (0, 0)], [(0, 0)] * 5])
def test_one_rank_steps_its_part_beside_empty_ones(device, name, path, ranges):
    torch.manual_seed(0)
    wholes = draw(device)
    plain, mixed = parameters(wholes, [shard_range(t, *at) for t, at in zip(wholes, ranges, strict=True)])
    plain, mixed = plain[:-1], mixed[:-1]  # So that a list also ends with an empty part.
    train(name, path, plain, mixed)
    for expected, parameter in zip(plain, mixed, strict=True):
        assert_close(parameter.local, cut(expected, parameter.ownership.boxes))


def check_clipping_on_cuda():
    wholes = draw("cuda")
    plain, mixed = parameters(wholes, shard_flat(wholes, dist.group.WORLD))
    full(mixed[1])  # NCCL connects in its first collective.
    for order in (2, math.inf):
        set_grads(plain, mixed)
        torch.cuda.set_sync_debug_mode("error")
        try:
            norm = clip_grad_norm_(mixed, 0.5, order)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(norm, clip_grad_norm_(plain, 0.5, order))
        assert_close([full(p.grad) for p in mixed], [p.grad for p in plain])


@pytest.mark.gpu
def test_clipping_over_nccl_matches_without_waiting_for_the_device(gpu_ranks):
    gpu_ranks.run(2, check_clipping_on_cuda)
