"""Sizes that are computed from one that varies, at lengths on both sides of a bound, and where they are 1."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp.trace import watch
from tests.oracle import compare_gradients, gradients


def pooled(x):
    """Of length 1 if `x` has 4 to 7 tokens."""
    return F.avg_pool1d(x.mT, 4).mT


def zeroed_end(m, x):
    x[:, x.size(1) - 2 :] = 0
    return x


def squeezed_in_place(m, x):
    return x[:, ::8].clone().squeeze_(1).softmax(1)


def written_through(m, x):
    x[:, ::8].mul_(3)
    return x


SLICES = {
    "head": lambda m, x: x[:, :4],
    "tail": lambda m, x: x[:, -3:],
    "middle": lambda m, x: x[:, 2:5],
    "inside": lambda m, x: x[:, 1:-1],
    "crossing": lambda m, x: x[:, -4:3],
    "stepped": lambda m, x: x[:, 3::2],
    "second half": lambda m, x: x[:, x.size(1) // 2 :],
    "a bound of either sign": lambda m, x: x[:, x.size(1) - 5 :],
    "an index of either sign": lambda m, x: x[:, x.size(1) - 3],
    "the same by keyword": lambda m, x: x.select(dim=1, index=x.size(1) - 3),
    "the end of a table": lambda m, x: x + m.table[12 - x.size(1) :],
    "a write": zeroed_end,
}
ONES = {
    "a slice, squeezed": lambda m, x: x[:, 1:2].squeeze(1).softmax(1),
    "a slice, broadcast": lambda m, x: x - x[:, 1:2],
    "a chunk, squeezed": lambda m, x: x.chunk(7, 1)[0].squeeze(1).softmax(1),
    "a pool, squeezed": lambda m, x: torch.squeeze(pooled(x)).softmax(1),
    "a pool, broadcast": lambda m, x: x[:, : 2 * (x.size(1) // 8) or None] * pooled(x),
    "a pool over the length": lambda m, x: F.max_pool1d(x.mT, x.size(1)).squeeze(2).softmax(1),
    "a global pool": lambda m, x: F.adaptive_avg_pool1d(x.mT, 1).flatten(1),
    "a global pool of images": lambda m, x: F.adaptive_avg_pool2d(x.mT[..., None], 1).flatten(1),
    "squeezed in place": squeezed_in_place,
    "written through": written_through,
}


class Computing(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.table = body, nn.Parameter(torch.randn(12, 8))
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.body(self, self.first(x) * self.table[0]))


def check(body, lengths):
    torch.manual_seed(0)
    unmodified = Computing(body)
    model = parcomp.compile(copy.deepcopy(unmodified), parcomp.Plan(precision="fp32"))
    for length in lengths:
        x = torch.randn(3, length, 8)
        got, expected = model(x), unmodified(x)
        torch.testing.assert_close(got.cpu(), expected)
        got.sin().sum().backward()
        expected.sin().sum().backward()
        compare_gradients(gradients(model), gradients(unmodified))


@pytest.mark.parametrize("lengths", [(6, 9, 2), (2, 9, 4)], ids=str)
@pytest.mark.parametrize("name", SLICES)
def test_a_slice_matches_at_every_length(name, lengths):
    check(SLICES[name], lengths)


@pytest.mark.parametrize("lengths", [(7, 9, 4), (9, 7)], ids=str)
@pytest.mark.parametrize("name", ONES)
def test_a_size_that_comes_to_one_is_squeezed_and_broadcast(name, lengths):
    check(ONES[name], lengths)


def test_a_squeeze_of_a_one_that_the_trace_missed_is_refused(monkeypatch):
    monkeypatch.setattr(watch, "with_plain_ones", lambda result: result)
    with pytest.raises(parcomp.TraceError, match="squeezes a size that is 1 only at some lengths"):
        check(ONES["a pool, squeezed"], [7])


def test_a_squeeze_of_a_size_that_depends_on_data_is_refused():
    with pytest.raises(parcomp.TraceError, match="a tensor's values"):
        check(lambda m, x: x[x[:, 0, 0] > 0].squeeze(), [4])


def written_to_the_reshape(m, x):
    x[:, ::2].flatten(0, 1).mul_(2)
    return x


def written_to_its_source(m, x):
    flat = x[:, ::2].flatten(0, 1)
    x.mul_(2)
    return flat


def written_to_its_twin(m, x):
    flat, twin = x[:, ::2].flatten(0, 1), x[:, ::2].reshape(-1, 8)
    twin.mul_(2)
    return flat


@pytest.mark.parametrize("body", [written_to_the_reshape, written_to_its_source, written_to_its_twin])
def test_a_write_across_a_reshape_that_is_a_view_at_even_lengths_is_not_lost(body):
    check(body, [5, 7])
    with pytest.raises(parcomp.TraceError, match="a reshape shares only at some sizes"):
        check(body, [5, 4])


def test_such_a_write_matches_if_the_other_side_is_not_read():
    check(lambda m, x: x[:, ::2].flatten(0, 1).mul_(2), [5, 4])
