import pytest
import torch

from parcomp import kernels
from tests.kernels.oracle import LAYOUTS, assert_near, assert_rounds, with_gradients


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "layout"), [((), "contiguous"), ((2, 0), "contiguous"), *(((3, 5), name) for name in LAYOUTS)]
)
def test_linear_and_its_gradients_match_autograd(make, rows, layout, transposed):
    x, grad = make(*rows, 24, layout=layout), make(*rows, 10, layout=layout)
    weight, bias = make(24, 10) if transposed else make(10, 24), make(10)
    y, (dx, dw, db) = with_gradients(
        lambda x, w, b: x @ (w if transposed else w.T) + b, (x, weight, bias), [grad]
    )
    assert_near(kernels.linear(x, weight, bias, transposed=transposed), y, make.dtype, make.dtype)
    assert_near(kernels.linear_input_grad(grad, weight, transposed), dx, make.dtype, make.dtype)
    assert_near(kernels.linear_weight_grad(grad, x, transposed), dw, make.dtype, make.dtype)
    assert_rounds(kernels.linear_bias_grad(grad), db, make.dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_residual_is_added(make, layout, has_bias):
    x, weight, residual = make(3, 5, 24), make(10, 24), make(3, 5, 10, layout=layout)
    bias = make(10) if has_bias else None
    expected = x.float() @ weight.float().T + residual + (bias if has_bias else 0)
    assert_near(kernels.linear(x, weight, bias, residual), expected, make.dtype, make.dtype)
    place = residual.clone(memory_format=torch.contiguous_format)
    assert kernels.linear(x, weight, bias, place, overwrite=True) is place
    assert_near(place, expected, make.dtype, make.dtype)


@pytest.mark.parametrize("rows", [0, 300])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_overwrite_their_place_in_a_flat_buffer_at_its_precision(make, rows, transposed, dtype):
    x, grad, flat = make(rows, 24), make(rows, 16), make.out(3 + 16 * 24 + 16 + 5, dtype=dtype)
    before, dw, db, after = flat.split([3, 16 * 24, 16, 5])
    expected = x.float().T @ grad.float() if transposed else grad.float().T @ x.float()
    dw = dw.view(expected.shape)
    assert kernels.linear_weight_grad(grad, x, transposed, out=dw).data_ptr() == dw.data_ptr()
    assert kernels.linear_bias_grad(grad, out=db).data_ptr() == db.data_ptr()
    assert_near(dw, expected, dtype, dtype)
    assert_rounds(db, grad.float().sum(0), dtype)
    assert before.isnan().all() and after.isnan().all()
