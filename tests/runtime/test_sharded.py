"""ShardedTensor as an object: what works on one, and that nothing mistakes its part for the whole."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from parcomp.errors import ParcompError
from parcomp.runtime.boxes import Box, cut
from parcomp.runtime.sharded import Ownership, ShardedTensor, full
from tests.runtime.sharding import shard_flat, shard_range

WHOLE = torch.linspace(-2, 3, 12).view(3, 4)


def fragment(start=2, stop=9):
    return shard_range(WHOLE, start, stop)


def test_parameter_has_the_global_shape_and_shares_the_local_part():
    tensor = fragment()
    parameter = nn.Parameter(tensor)
    assert isinstance(parameter, nn.Parameter) and parameter.requires_grad and parameter.is_leaf
    assert (parameter.shape, parameter.numel(), parameter.dtype) == ((3, 4), 12, torch.float32)
    assert parameter.local is tensor.local
    assert not nn.Parameter(tensor, requires_grad=False).requires_grad
    assert "shape=(3, 4)" in repr(parameter) and "owns 7 of 12" in f"{parameter}"


def test_local_part_must_fill_the_boxes():
    with pytest.raises(ValueError, match="7 elements"):
        ShardedTensor(torch.zeros(6), fragment().ownership)


ELEMENTWISE = {
    "arithmetic": lambda t: (2 - t * t / 3).abs().sqrt(),
    "scalar tensor": lambda t: torch.tensor(3.0) * t,
    "plain of the same shape": lambda t: WHOLE.flip(0) - t,
    "plain row": lambda t: t * torch.arange(4.0),
    "plain column": lambda t: t.add_(torch.arange(3.0).view(3, 1)),
    "plain by keyword": lambda t: torch.clamp(t, max=WHOLE.flip(1)),
    "where": lambda t: torch.where(t > 0, t, 0.5),
    "masked_fill_": lambda t: t.masked_fill_(t < 0, 7),
    "untagged in place": lambda t: t.abs_().gt_(1),
    "two outputs": lambda t: torch.frexp(t).exponent,
    "out": lambda t: torch.mul(t, WHOLE, out=torch.empty_like(t)),
    "factories": lambda t: torch.full_like(t, 3) + torch.ones_like(t, dtype=torch.float64),
    "fills": lambda t: t.clone().zero_() + t.fill_(torch.tensor(2.0)),
    "cast": lambda t: t.to(torch.bfloat16),
    "copy_": lambda t: t.copy_(WHOLE.double().T.contiguous().T + 1),
    "foreach with plain": lambda t: torch._foreach_add([WHOLE, WHOLE * 2], [WHOLE, t])[1],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operator_gives_the_owned_part_of_the_plain_result(name, mode):
    expected = ELEMENTWISE[name](WHOLE.clone()).flatten()
    for start, stop in [(2, 9), (5, 5), (0, 12)]:
        tensor = fragment(start, stop)
        with mode():
            result = ELEMENTWISE[name](tensor.detach())
        assert result.shape == (3, 4) and result.dtype == expected.dtype
        torch.testing.assert_close(result.local, expected[start:stop])


REFUSED = {
    "sum": lambda t: t.sum(),
    "max": lambda t: t.max(),
    "any": lambda t: t.isnan().any(),
    "equal": lambda t: torch.equal(t, t),
    "allclose": lambda t: torch.allclose(t, WHOLE),
    "foreach max": lambda t: torch._foreach_max([t]),
    "matmul": lambda t: t @ WHOLE.T,
    "index": lambda t: t[0],
    "assign to index": lambda t: t.__setitem__(0, 1.0),
    "view": lambda t: t.view(-1),
    "cat": lambda t: torch.cat([t, t]),
    "row norms": lambda t: t.norm(dim=1),
    "negative norm": lambda t: t.norm(-1),
    "spectral norm": lambda t: torch.linalg.matrix_norm(t, 2),
    "item": lambda t: shard_range(torch.tensor(1.0), 0, 1).item(),
    "bool": lambda t: bool(shard_range(torch.ones(1), 0, 0)),
    "numpy": lambda t: t.numpy(),
    "asarray": np.asarray,
    "tolist": lambda t: t.tolist(),
    "data_ptr": lambda t: t.data_ptr(),
    "storage": lambda t: t.untyped_storage(),
    "dlpack": torch.from_dlpack,
    "apply_": lambda t: t.apply_(abs),
    "pickle": pickle.dumps,
    "torch.save": lambda t: torch.save({"weight": nn.Parameter(t)}, io.BytesIO()),
    "replace data": lambda t: setattr(t, "data", WHOLE.clone()),
    "replace data by sharded": lambda t: setattr(t, "data", t + 1),
    "cast module": lambda t: nn.ParameterList([nn.Parameter(t)]).bfloat16(),
    "normal_": lambda t: nn.init.normal_(t),
    "rand_like": torch.rand_like,
    "dropout": nn.functional.dropout,
    "into plain": lambda t: WHOLE.clone().copy_(t),
    "into plain out": lambda t: torch.neg(t, out=WHOLE.clone()),
    "into plain list": lambda t: torch._foreach_add_([t, WHOLE.clone()], [t, t]),
    "resized out": lambda t: torch.neg(torch.tensor(1.0), out=t),
    "other boxes": lambda t: t + fragment(3, 10),
    "other boxes in list": lambda t: torch._foreach_add_([t], [fragment(3, 10)]),
    "plain of the local shape": lambda t: t + torch.ones(7),
    "larger plain": lambda t: t + torch.ones(2, 3, 4),
    "sharded scalar": lambda t: torch._foreach_mul_([t], shard_range(torch.tensor(2.0), 0, 1)),
    "hook": lambda t: nn.Parameter(t).register_hook(print),
    "accumulate hook": lambda t: nn.Parameter(t).register_post_accumulate_grad_hook(print),
}


@pytest.mark.parametrize("name", REFUSED)
def test_whatever_needs_the_whole_raises_and_changes_nothing(name):
    tensor = fragment()
    with pytest.raises(ParcompError, match=r"parcomp\.full"):
        REFUSED[name](tensor)
    assert torch.equal(tensor.local, fragment().local)


def subtract_from_data(parameter):
    parameter.data -= 1


WRITES = {
    "data.mul_": lambda p: p.data.mul_(2),
    "data -=": subtract_from_data,
    "detach.copy_": lambda p: p.detach().copy_(WHOLE * 2),
    "out": lambda p: torch.neg(p.grad, out=p.detach()),
    "init": nn.init.zeros_,
    "load_state_dict": lambda p: nn.ParameterList([p]).load_state_dict({"0": WHOLE * 2}),
    "plain step": lambda p: torch.optim.AdamW([p], foreach=False).step(),
    "foreach step": lambda p: torch.optim.AdamW([p], foreach=True).step(),
    "fused AdamW": lambda p: torch.optim.AdamW([p], fused=True).step(),
    "fused SGD": lambda p: torch.optim.SGD([p], fused=True).step(),
}


@pytest.mark.parametrize("name", WRITES)
def test_write_reaches_the_flat_buffer_and_its_version(name):
    ownership = fragment().ownership
    flat = WHOLE.flatten().clone()
    parameter = nn.Parameter(ShardedTensor(flat[2:9], ownership))
    parameter.grad = ShardedTensor(torch.ones(7), ownership)
    plain = nn.Parameter(WHOLE.clone())
    plain.grad = torch.ones(3, 4)

    before = flat._version
    WRITES[name](parameter)
    WRITES[name](plain)
    assert flat._version > before
    torch.testing.assert_close(flat[2:9], plain.detach().flatten()[2:9])


def test_reads_leave_the_version_alone():
    parameter = nn.Parameter(fragment(0, 12))
    before = parameter.local._version
    module = nn.ParameterList([parameter]).to("cpu").float()
    full(parameter), parameter.norm(), module.state_dict(), torch.zeros_like(parameter).add_(parameter.data)
    assert module[0] is parameter and parameter.local._version == before


def test_deepcopy_is_an_independent_parameter():
    parameter = nn.Parameter(fragment())
    parameter.grad = fragment() * 2
    twin, again = copy.deepcopy([parameter, parameter])
    parameter.data.zero_(), parameter.grad.zero_()
    assert twin is again and isinstance(twin, nn.Parameter) and twin.requires_grad
    assert torch.equal(twin.local, fragment().local) and torch.equal(twin.grad.local, fragment().local * 2)


def test_full_is_a_detached_copy_and_returns_a_plain_tensor_as_it_is():
    parameter = nn.Parameter(fragment(0, 12))
    whole = full(parameter)
    parameter.data.zero_()
    assert type(whole) is torch.Tensor and not whole.requires_grad and torch.equal(whole, WHOLE)
    assert full(WHOLE) is WHOLE


def check_full_is_bit_exact():
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        special = torch.tensor([-0.0, float("nan"), float("-inf"), 1e-40])
        wholes = [special, torch.randn(()), torch.randn(7, 3), torch.randn(0, 2), torch.randn(2, 3, 2)]
        wholes = [whole.to(dtype) for whole in wholes]
        for whole, shard in zip(wholes, shard_flat(wholes, dist.group.WORLD), strict=True):
            gathered = full(copy.deepcopy(shard))
            assert (gathered.shape, gathered.dtype) == (whole.shape, dtype)
            assert torch.equal(gathered.flatten().view(torch.uint8), whole.flatten().view(torch.uint8))
            assert torch.equal(full(shard > 0), whole > 0)


def check_boxes_need_not_be_a_flat_range():
    columns = range(dist.get_rank(), 4, dist.get_world_size())
    boxes = tuple(Box((0, at), (3, 1), i, (len(columns), 1)) for i, at in enumerate(columns))
    ownership = Ownership((3, 4), boxes, dist.group.WORLD)
    tensor = ShardedTensor(cut(WHOLE, ownership.boxes).clone(), ownership)
    assert torch.equal(full(tensor + WHOLE.flip(0)), WHOLE + WHOLE.flip(0))


@pytest.mark.parametrize("check", [check_full_is_bit_exact, check_boxes_need_not_be_a_flat_range])
def test_every_rank_gets_the_whole(ranks, check):
    ranks.run(3, check)
