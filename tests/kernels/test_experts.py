"""The kernels of a mixture of experts, against a loop over its tokens."""

import pytest
import torch

from parcomp import ParcompError, kernels
from tests.kernels.oracle import (
    INTERPRETED,
    Inputs,
    assert_rounds,
    kernel_module,
    plain_gated,
    with_gradients,
)

# With tiles of 16 rows: none, one, a whole tile, and several with a part of another; none first and last.
COUNTS = [0, 1, 16, 0, 37, 0]


@pytest.fixture
def small_tiles(monkeypatch):
    module = kernel_module("grouped")
    monkeypatch.setattr(module, "TILINGS", dict.fromkeys((2, 4), module.Tiling(16, 16, 4, 2)))
    monkeypatch.setattr(module, "BAND", 3)
    if INTERPRETED:  # Only `for` loops are pipelined on a GPU, and it cannot make integers of their bounds.

        def scalar_range(*bounds):
            return range(*(x if isinstance(x, int) else x.handle.data.item() for x in bounds))

        monkeypatch.setattr(module, "range", scalar_range, raising=False)


def chosen(make, tokens, each=3, experts=5):
    """The last expert is never chosen."""
    return torch.rand(tokens, experts - 1, generator=make.generator).argsort(1)[:, :each].to(make.device)


def test_route_sorts_slots_stably_and_counts_them(make):
    choices = chosen(make, 9)
    order, places, ends = kernels.route(choices, 5)
    slots = choices.flatten().tolist()
    assert order.tolist() == sorted(range(27), key=slots.__getitem__)
    assert order[places].flatten().tolist() == list(range(27)) and places.shape == choices.shape
    assert ends.tolist() == [sum(x <= expert for x in slots) for expert in range(5)]


@pytest.mark.parametrize("wrong", [-1, 5])
def test_a_choice_of_no_expert_is_refused(wrong):
    with pytest.raises(RuntimeError, match="outside 0 to 4"):
        kernels.route(torch.tensor([[0, wrong]]), 5)


@pytest.mark.parametrize(
    ("tokens", "width", "layout"), [(3, 2100, "contiguous"), (9, 7, "sliced"), (0, 8, "contiguous")]
)
def test_unpermute_is_the_derivative_of_permute(make, tokens, width, layout):
    order, places, _ = kernels.route(chosen(make, tokens), 5)
    x, grad = make(tokens, width, layout=layout), make(3 * tokens, width, layout=layout)
    rows, (summed,) = with_gradients(lambda x: x.repeat_interleave(3, 0)[order], (x,), [grad])
    assert_rounds(kernels.permute(x, order, places), rows, make.dtype)
    assert_rounds(kernels.unpermute(grad, order, places), summed, make.dtype)
    for values in (grad, grad[:, 0]):
        moved = kernels.reorder(values, order, places)
        assert torch.equal(moved, values[order])
        assert torch.equal(kernels.reorder(moved, places, order), values)


@pytest.mark.parametrize(
    ("activation", "rows", "width", "layout"),
    [("silu", 5, 700, "contiguous"), ("gelu", 9, 7, "sliced"), ("gelu_tanh", 0, 8, "contiguous")],
)
def test_the_gate_and_its_scales_match_autograd(make, activation, rows, width, layout):
    gate_up, grad = make(rows, 2 * width, layout=layout), make(rows, width, layout=layout)
    scales = make(rows, dtype=torch.float32)
    y, wanted = with_gradients(
        lambda x, s: plain_gated(x, activation) * s[:, None], (gate_up, scales), [grad]
    )
    assert_rounds(kernels.gated_rows(gate_up, scales, activation), y, make.dtype)
    *first, again = kernels.gated_rows_backward_and_output(grad, gate_up, scales, activation)
    assert_rounds(again, y, make.dtype)
    for dgate_up, dscales in (first, kernels.gated_rows_backward(grad, gate_up, scales, activation)):
        assert_rounds(dgate_up, wanted[0], make.dtype)
        assert_rounds(dscales, wanted[1], torch.float32)


def check_grouped(make, counts, width, depth, transposed, layout="contiguous"):
    counts = torch.tensor(counts, device=make.device)
    experts, ends = torch.repeat_interleave(counts), counts.cumsum(0, dtype=torch.int32)
    x, grad = make(len(experts), depth, layout=layout), make(len(experts), width, layout=layout)
    weight = make(len(counts), *(width, depth)[:: -1 if transposed else 1])
    formula = "rk,rkn->rn" if transposed else "rk,rnk->rn"
    y, (dx, dw) = with_gradients(lambda x, w: torch.einsum(formula, x, w[experts]), (x, weight), [grad])
    assert_rounds(kernels.grouped_linear(x, weight, ends, transposed), y, make.dtype)
    assert_rounds(kernels.grouped_input_grad(grad, weight, ends, transposed), dx, make.dtype)
    assert_rounds(kernels.grouped_weight_grad(grad, x, ends, transposed), dw, make.dtype)
    before, place, after = make.out(dw.numel() + 32, dtype=torch.float32).split([16, dw.numel(), 16])
    kernels.grouped_weight_grad(grad, x, ends, transposed, out=place.view(dw.shape))
    assert_rounds(place.view(dw.shape), dw, torch.float32)
    assert before.isnan().all() and after.isnan().all()


@pytest.mark.parametrize(
    ("counts", "transposed", "layout"),
    [
        (COUNTS, False, "contiguous"),
        ([17, 1, 33], True, "sliced"),
        ([0, 0], False, "contiguous"),
        ([9], True, "sliced"),
        ([9], False, "contiguous"),
    ],
)
def test_grouped_gemms_match_autograd(make, small_tiles, counts, transposed, layout):
    check_grouped(make, counts, 19, 21, transposed, layout)


def test_torchs_gemm_is_given_only_what_it_takes(make, small_tiles, monkeypatch):
    if make.device == "cpu":
        monkeypatch.setattr(kernel_module("grouped"), "_is_on_hopper", lambda x: True)
    for width, transposed in ((16, False), (16, True), (12, False)):
        check_grouped(make, [3, 0, 5], width, 8, transposed)


def test_a_gradients_place_must_be_contiguous():
    x, ends = torch.ones(2, 3), torch.tensor([2], dtype=torch.int32)
    with pytest.raises(ParcompError, match="contiguous"):
        kernels.grouped_weight_grad(x, x, ends, out=torch.empty(1, 3, 3).mT)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "depth"), [(264, 200), (260, 200), (1160, 512)])
def test_the_tiles_of_a_gpu_match_autograd(dtype, width, depth):
    check_grouped(Inputs("cuda", dtype), [0, 300, 1, 128, 0, 77], width, depth, False)
