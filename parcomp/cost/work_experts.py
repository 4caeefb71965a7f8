"""The work of those of `ir/operators_experts.py` that is other than one pass, under an even load."""

from collections.abc import Callable
from dataclasses import replace

from parcomp.cost.job import Job
from parcomp.cost.work import ATEN_CALL, Kernel, Work, bytes_read, gemm, shape_of
from parcomp.ir.graph import val
from parcomp.ir.launch import Launch
from parcomp.kernels.grouped import TILINGS
from parcomp.runtime.buffers import DTYPES

# A grouped GEMM's rate as a share of a plain one's, measured on an H100. A lone expert's GEMM is plain.
_GROUPED_RATE = 0.85


def _grouped(kernel: Kernel, experts: int) -> Work:
    return Work((kernel if experts == 1 else replace(kernel, flops=kernel.flops / _GROUPED_RATE),))


def _linear(launch: Launch, job: Job) -> Work:
    """Each expert's last tile of rows is half empty on average."""
    given = launch.arguments
    x = given["x"] if "x" in given else given["grad"]
    (rows, depth), (experts,), width = shape_of(x, job), shape_of(given["ends"], job), val(x).itemsize
    moved, columns = (
        bytes_read(launch.inputs, job) + job.bytes(val(launch.node)),
        shape_of(launch.node, job)[1],
    )
    idle = 0 if experts == 1 else min(experts, rows) * TILINGS[width].side / 2
    padded = gemm(rows + idle, depth, columns, width, moved)
    return _grouped(replace(padded, model_flops=2 * rows * depth * columns), experts)


def _weight_gradient(launch: Launch, job: Job) -> Work:
    x, (experts, height, columns) = launch.arguments["x"], shape_of(launch.node, job)
    moved = bytes_read(launch.inputs, job) + experts * height * columns * DTYPES[job.plan.reduce].itemsize
    rows = shape_of(x, job)[0] / experts
    return _grouped(gemm(experts * height, rows, columns, val(x).itemsize, moved), experts)


def _permute(launch: Launch, job: Job) -> Work:
    """A token's row is read for each of its slots, which lie far apart."""
    return Work((Kernel(2 * job.bytes(val(launch.node))),))


def _indices(kernels: int, calls: int) -> Callable[[Launch, Job], Work]:
    """Small kernels of torch's, which cost their launches."""
    return lambda launch, job: Work((Kernel(0),) * kernels, calls * ATEN_CALL)


EXPERTS: dict[str, Callable[[Launch, Job], Work]] = {
    "grouped_linear": _linear,
    "grouped_input_grad": _linear,
    "grouped_weight_grad": _weight_gradient,
    "permute": _permute,
    "route": _indices(16, 12),
    "regroup": _indices(10, 10),
}
