import pytest
import torch

from parcomp import kernels
from tests.kernels.oracle import LAYOUTS, assert_rounds, plain_rotary, plain_split_rotary, with_gradients

SHAPES = [(2, 3, 40, 64), (2, 3, 3, 80), (1, 1, 1, 2), (1, 2, 3, 2100), (2, 0, 4, 16)]


@pytest.mark.parametrize(
    ("shape", "layout"),
    [(shape, "contiguous") for shape in SHAPES] + [((2, 3, 5, 32), name) for name in LAYOUTS[1:]],
)
def test_rotary_matches_autograd(make, shape, layout):
    batch, length, _, dim = shape
    x, grad = make(*shape, layout=layout), make(*shape, layout=layout)
    cos, sin = make(batch, length, dim, layout=layout), make(1, length, dim, dtype=torch.float32)
    y, (dx,) = with_gradients(lambda x: plain_rotary(x, cos, sin), (x,), [grad])
    assert_rounds(kernels.rotary(x, cos, sin), y, make.dtype)
    assert_rounds(kernels.rotary_backward(grad, cos, sin), dx, make.dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "layout"),
    [(20, 20, 64, "contiguous"), (3, 1, 6, "contiguous"), *((6, 2, 32, name) for name in LAYOUTS)],
)
def test_split_rotary_matches_autograd(make, heads, kv_heads, dim, layout):
    qkv = make(2, 3, (heads + 2 * kv_heads) * dim, layout=layout)
    cos, sin = make(1, 3, dim), make(2, 3, dim, layout=layout)
    grads = [
        make(2, heads, 3, dim).transpose(1, 2),
        make(2, 3, kv_heads, dim),
        make(2, 3, kv_heads, dim, layout=layout),
    ]
    parts, (dqkv,) = with_gradients(lambda x: plain_split_rotary(x, cos, sin, heads, kv_heads), (qkv,), grads)
    for actual, expected in zip(kernels.split_rotary(qkv, cos, sin, heads, kv_heads), parts, strict=True):
        assert_rounds(actual, expected, make.dtype)
    assert_rounds(kernels.split_rotary_backward(*grads, cos, sin), dqkv, make.dtype)


@pytest.mark.parametrize("length", [0, 1])
def test_split_parts_own_their_memory_even_where_a_view_would_be_contiguous(make, length):
    qkv, table = make(1, length, 10 * 32), make(1, length, 32)
    parts = kernels.split_rotary(qkv, table, table, 6, 2)
    assert [part.untyped_storage().nbytes() for part in parts] == [part.nbytes for part in parts]
    assert kernels.split_rotary_backward(*parts, table, table).shape == qkv.shape


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(20, 20, 64), (32, 8, 128), (3, 1, 6)])
def test_split_rotary_rotates_in_place(make, heads, kv_heads, dim):
    qkv, cos, sin = make(2, 3, (heads + 2 * kv_heads) * dim), make(1, 3, dim), make(2, 3, dim)
    packed = qkv.clone()
    parts = kernels.split_rotary(packed, cos, sin, heads, kv_heads, overwrite=True)
    expected = plain_split_rotary(qkv.float(), cos, sin, heads, kv_heads)
    for actual, reference in zip(parts, expected, strict=True):
        assert actual.untyped_storage() is packed.untyped_storage()
        assert_rounds(actual.contiguous(), reference, make.dtype)
