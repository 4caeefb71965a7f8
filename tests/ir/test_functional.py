"""Tensors that share memory, or are one tensor under two names, keep eager PyTorch's values and gradients."""

import pytest
import torch
import torch.nn.functional as F

import parcomp
from tests.ir.bodies import check

WITHOUT_GRADIENTS = {
    # Each of these has a call that hands back its very argument.
    "a metric": lambda m, h, x: F.mse_loss(h, x),
    "a weight that is flat already": lambda m, h, x: m.linear.weight.flatten(1).norm(),
    "the tensor itself": lambda m, h, x: torch.atleast_2d(h),
    # And these make a view of all of it, which has no gradient.
    "an ellipsis": lambda m, h, x: h[...],
    "a reshape to its own shape": lambda m, h, x: h.reshape(h.shape),
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_reading_a_tensor_under_no_grad_leaves_it_its_gradient(name):
    def body(m, h, x):
        with torch.no_grad():
            read = WITHOUT_GRADIENTS[name](m, h, x)
        return m.linear(h) * read

    check(body)


def running_mean_through_data(m, h, x):
    m.mean.data.mul_(0.5).add_(h.mean((0, 1)))
    return h * m.mean


def detached_before_the_write(m, h, x):
    detached = x.detach()
    x += h
    return h * detached


def written_through_the_detached(m, h, x):
    detached = x.detach()
    detached[..., :5] += h[..., :5]
    detached[..., 3:] += h[..., 3:]
    return x * detached


def a_view_of_a_view_after_a_write(m, h, x):
    corner = h[..., :1][:, :1]
    h.mul_(2)
    return h * corner


def a_view_of_what_idle_dropout_returns(m, h, x):
    first = h[..., :1]
    return F.dropout1d(h, 0.5, training=False).add_(x) * first


def a_ravel_that_copies(m, h, x):
    flat = h.mT.ravel()
    return h.mul_(2) * flat.mean()


def a_reshape_that_copies_under_no_grad(m, h, x):
    turned = x.mT
    with torch.no_grad():
        flat = turned.reshape(-1).mul_(3)
    return h * x + flat.mean()


def a_new_memory_format(m, h, x):
    images = torch.stack([h, x], -1)
    return (images.to(memory_format=torch.channels_last).add_(1) * images).sum(-1)


@pytest.mark.parametrize(
    "body",
    [
        *(running_mean_through_data, detached_before_the_write, written_through_the_detached),
        *(a_view_of_a_view_after_a_write, a_view_of_what_idle_dropout_returns),
        *(a_ravel_that_copies, a_reshape_that_copies_under_no_grad, a_new_memory_format),
    ],
)
def test_a_write_is_seen_by_what_shares_its_memory_and_by_nothing_else(body):
    check(body)


def through_an_undeclared_view(m, h, x):
    torch.einsum("bsk->bks", h).add_(1)
    return h


def under_an_undeclared_view(m, h, x):
    spread, _ = torch.broadcast_tensors(first := h[:, :1], x)
    first.mul_(2)
    return spread


def under_a_detached_tensor_with_a_gradient_of_its_own(m, h, x):
    detached = x.detach().add_(h)
    x.mul_(2)
    return detached


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (through_an_undeclared_view, "a view made by einsum"),
        (under_an_undeclared_view, "after a write in place"),
        (under_a_detached_tensor_with_a_gradient_of_its_own, "after a write in place"),
        (lambda m, h, x: h.detach().mul_(2) * h, "through detach"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(body, cause):
    with pytest.raises(parcomp.TraceError, match=cause):
        check(body)


def gates(m, h, x):
    first, second = (h * 2).unsafe_chunk(2, -1)
    return torch.cat([first.sigmoid_(), second.tanh_() * first], -1)


def whole_after_a_piece(m, h, x):
    x.unsafe_chunk(2, -1)[0].zero_()
    return h * x


def piece_after_the_whole(m, h, x):
    piece = x.unsafe_split(1, 0)[0]
    x.zero_()
    return h * piece


def piece_of_a_buffer(m, h, x):
    m.mean.unsafe_chunk(2)[0].zero_()
    return h


def test_unsafe_pieces_are_tensors_of_their_own():
    check(gates)


@pytest.mark.parametrize("body", [whole_after_a_piece, piece_after_the_whole, piece_of_a_buffer])
def test_a_write_that_an_unsafe_piece_would_hide_is_refused(body):
    with pytest.raises(parcomp.TraceError, match="unsafe_chunk or unsafe_split"):
        check(body)
