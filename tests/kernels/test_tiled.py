"""The choice of cuBLAS's kernel for large GEMMs, and on Hopper the binding that runs it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from parcomp import kernels
from parcomp.kernels import cublas, tiled
from parcomp.kernels.backend import hopper_processors
from parcomp.kernels.linear import matmul_into
from tests.kernels.oracle import assert_rounds

BF16, FP32 = torch.bfloat16, torch.float32
# Many waves on any Hopper, and a ragged depth.
ROWS, COLUMNS, DEPTH = 8192, 10240, 1032


def test_tiles_must_be_whole_and_fill_their_waves():
    assert tiled.fills(16384, 4096, 132) and tiled.fills(4096, 11008, 132)
    for rows, columns in (0, 4096), (2048, 2048), (4096, 4608), (6000, 28672), (28672, 6000):
        assert not tiled.fills(rows, columns, 132)


def test_choice_is_the_first_paired_kernel_of_that_tile_and_family():
    first = cublas.Kernel(family=66, tile=209, cluster=3, splits=1, result=None)
    wanted = first._replace(tile=24)
    others = [wanted._replace(family=39), wanted._replace(cluster=2), wanted._replace(splits=2)]
    assert tiled.choose([first, *others, wanted, wanted._replace(tile=23)]) is wanted
    assert tiled.choose([first, *others]) is None
    assert tiled.choose([first._replace(splits=2), wanted]) is None
    assert tiled.choose([]) is None


def layout_of(matrix):
    return cublas.layout_of(matrix.dtype, matrix.shape, matrix.stride())


def test_layouts_are_aligned_lines_that_do_not_overlap():
    matrix = torch.zeros(24, 64, dtype=BF16)
    assert layout_of(matrix[:, 8:40]) == (BF16, 24, 32, 64, False)
    assert layout_of(matrix[:, 8:40].T) == (BF16, 24, 32, 64, True)
    unfit = (
        matrix.view(-1, 12)[:, :8],
        matrix[:, :31],
        matrix[:, ::2],
        matrix[:1].expand(8, 64),
        matrix[:, :0],
        matrix.half(),
    )
    assert [layout_of(x) for x in unfit] == [None] * len(unfit)


@pytest.fixture
def draw():
    """Matrices of -1, 0 and 1, whose products are exact even in bf16."""
    if not hopper_processors(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)

    def matrix(rows, columns, transposed=False, dtype=BF16):
        if transposed:
            return matrix(columns, rows, dtype=dtype).T
        return torch.randint(-1, 2, (rows, columns + 16), device="cuda", dtype=dtype)[:, 8:-8]

    yield matrix
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("addend", ["none", "out", "other"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("transposed", [(False, True), (False, False), (True, False)], ids=str)
def test_product_is_exact_and_stays_in_its_place(draw, transposed, dtype, addend):
    left, right = draw(ROWS, DEPTH, transposed[0]), draw(DEPTH, COLUMNS, transposed[1])
    place = torch.full((ROWS + 1, COLUMNS + 16), torch.nan, device="cuda", dtype=dtype)
    out, other = place[:-1, 8:-8], draw(ROWS, COLUMNS, dtype=dtype)
    expected = left.float() @ right.float() + (0 if addend == "none" else other)
    given = out.copy_(other) if addend == "out" else other if addend == "other" else None
    assert tiled.try_tiled(out, left, right, given)
    assert torch.equal(out, expected.to(dtype))
    assert place.isnan().sum() == place.numel() - out.numel()


@pytest.mark.gpu
def test_linear_and_its_gradients_match_torch(draw):
    x, weight, grad, residual = (torch.randn(8192, 8192, device="cuda", dtype=BF16) for _ in range(4))
    dw = torch.empty(8192, 8192, device="cuda")
    assert_rounds(kernels.linear(x, weight, None, residual), x.float() @ weight.float().T + residual, BF16)
    assert_rounds(kernels.linear_input_grad(grad, weight), grad.float() @ weight.float(), BF16)
    kernels.linear_weight_grad(grad, x, out=dw)
    assert torch.equal(dw, torch.mm(grad.T, x, out_dtype=FP32))


@pytest.mark.gpu
def test_what_cublas_cannot_take_goes_to_torch(draw):
    left, right = draw(ROWS, DEPTH), draw(DEPTH, COLUMNS)
    flat = torch.empty(ROWS * COLUMNS + 1, device="cuda")
    for out in flat[1:].view(ROWS, COLUMNS), flat[:-1].view(COLUMNS, ROWS).T:
        assert not tiled.try_tiled(out, left, right)
    out = draw(ROWS, COLUMNS)
    assert not tiled.try_tiled(out, left, right, draw(1, COLUMNS).expand(ROWS, -1))
    for wrong in right[8:], right.float(), right.cpu():
        with pytest.raises(RuntimeError):
            matmul_into(out, left, wrong)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*no current CUDA context")
def test_a_new_thread_and_a_side_stream_are_followed(draw):
    left, right, out = draw(ROWS, DEPTH), draw(DEPTH, COLUMNS), draw(ROWS, COLUMNS)
    expected = left @ right
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(tiled.try_tiled, out, left, right).result()
    assert torch.equal(out, expected)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        left.neg_()
        assert tiled.try_tiled(out, left, right)
        assert torch.equal(out, -expected)


@pytest.mark.gpu
def test_the_last_rows_of_a_result_past_2_to_the_31_are_reached(draw):
    left, right = draw(2**17 + 256, 1024), draw(1024, 2**14, transposed=True)
    out = left.new_zeros(len(left), 2**14)
    assert tiled.try_tiled(out, left, right)
    assert torch.equal(out[-8:], (left[-8:].float() @ right.float()).to(BF16))
