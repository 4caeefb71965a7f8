"""The fused loss on a vocabulary that is split between ranks, which take turns in one process."""

import functools
import itertools

import pytest
import torch

from parcomp import kernels
from parcomp.errors import ParcompError
from tests.kernels.oracle import assert_near, kernel_module, plain_loss, with_gradients


def on_ranks(sizes, x, weight, bias, labels, ignore_index=-100, need=True, **options):
    """Each rank's results. A first round records what the ranks send, and a second delivers it."""
    starts = [0, *itertools.accumulate(sizes)]

    def run(rank, gather):
        part, vocabulary = slice(*starts[rank : rank + 2]), [starts[rank], sum(sizes), max(sizes)]
        arguments = x, weight[part], None if bias is None else bias[part], labels, ignore_index, need, need
        return kernels.linear_cross_entropy(*arguments, **options, vocabulary=vocabulary, gather=gather)

    def record(sent, tensor):
        assert tensor.dim() == 1 and tensor.dtype == torch.float32 and tensor.is_contiguous()
        sent.append(tensor.clone())
        return tensor.expand(len(sizes), -1)

    sent = [[] for _ in sizes]
    for rank, tensors in enumerate(sent):
        run(rank, functools.partial(record, tensors))
    # This fails unless all ranks gather equally often, and equally much.
    gathered = [torch.stack(tensors) for tensors in zip(*sent, strict=True)]
    return [run(rank, functools.partial(next_of, iter(gathered))) for rank in range(len(sizes))]


def next_of(gathered, tensor):
    return next(gathered)


def assert_adds_up(make, sizes, inputs, labels, **options):
    expected, grads = with_gradients(functools.partial(plain_loss, labels, **options), inputs)
    x, weight, bias = (*inputs, None)[:3]
    losses, counts, dx, dw, db = zip(*on_ranks(sizes, x, weight, bias, labels, **options), strict=True)
    assert_near(sum(losses), expected, torch.float32, make.dtype)
    assert all(count == (labels != options.get("ignore_index", -100)).sum() for count in counts)
    assert all(part.dtype == make.dtype for part in dx)
    assert_near(sum(part.float() for part in dx), grads[0], torch.float32, make.dtype)
    assert_near(torch.cat(dw), grads[1], torch.float32, make.dtype)
    if bias is not None:
        assert_near(torch.cat(db), grads[2], torch.float32, make.dtype)


@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "softcap": 2.0}, {"ignore_index": 1}], ids=str)
@pytest.mark.parametrize("sizes", [(130,), (64, 64), (1, 1, 1), (65, 1, 64), (16385, 3)], ids=str)
def test_parts_add_up_to_the_whole(make, sizes, options):
    vocab = sum(sizes)
    inputs = make(2, 5, 16), make(vocab, 16, scale=0.2), make(vocab, scale=0.2)
    labels = make.labels(2, 5, vocab=vocab)
    labels[0] = torch.tensor([0, sizes[0] - 1, sizes[0] % vocab, vocab - 1, -100])
    labels[labels == -100] = options.get("ignore_index", -100)
    assert_adds_up(make, sizes, inputs, labels, **options)


def test_uneven_parts_cut_the_same_chunks(make, monkeypatch):
    for name in ("CPU_CHUNKS", "GPU_CHUNKS"):
        monkeypatch.setattr(kernel_module("cross_entropy"), name, (1024, 2))
    assert_adds_up(make, (129, 2), (make(17, 16), make(131, 16, scale=0.2)), make.labels(17, vocab=131))


def test_a_part_may_be_banned_or_far_below_the_others(make):
    bias = make(12, scale=0.2).clone()
    bias[:2], bias[2:6] = -torch.inf, -300
    labels = torch.tensor([6, 11, -100, 3], device=make.device)
    assert_adds_up(make, (2, 4, 6), (make(4, 16), make(12, 16, scale=0.2), bias), labels)


@pytest.mark.parametrize("need", [False, True])
def test_a_share_is_the_loss_of_the_labels_in_its_part(make, need):
    x, weight, labels = make(9, 16), make(30, 16, scale=0.2), torch.arange(9, device=make.device) * 2
    results = on_ranks((10, 10, 10), x, weight, None, labels, need=need)
    for rank, (share, _, dx, *_) in enumerate(results):
        expected = plain_loss(labels.masked_fill(labels // 10 != rank, -100), x.float(), weight.float())
        assert_near(share, expected, torch.float32, make.dtype)
        assert (dx is not None) == need


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_no_labels_give_exact_zeros(make, rows):
    labels = torch.full((rows,), -100, device=make.device)
    for results in on_ranks((70, 1), make(rows, 16), make(71, 16), make(71), labels):
        assert not any(result.any() for result in results)


def part_loss(label, vocabulary, gather=lambda tensor: tensor[None]):
    arguments = torch.ones(2, 8), torch.ones(25, 8), None, torch.tensor([1, label]), -100, True, True
    return kernels.linear_cross_entropy(*arguments, vocabulary=vocabulary, gather=gather)


@pytest.mark.parametrize("start", [0, 25])
@pytest.mark.parametrize("label", [-1, 50, 2**32])
def test_every_rank_refuses_a_label_outside_the_whole(label, start):
    with pytest.raises(ParcompError, match=rf"label {label} is out of range.*\[0, 50\)"):
        part_loss(label, [start, 50, 25])


@pytest.mark.parametrize("vocabulary", [[-1, 50, 25], [26, 50, 25], [0, 50, 24]], ids=str)
def test_a_part_must_fit_its_vocabulary(vocabulary):
    with pytest.raises(ParcompError, match="does not fit"):
        part_loss(0, vocabulary)


def test_a_part_needs_a_gather():
    with pytest.raises(ParcompError, match="needs both"):
        part_loss(0, [0, 50, 25], None)
