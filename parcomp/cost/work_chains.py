"""The work of those of `ir/operators_chains.py` that is other than one pass over operands and results."""

from collections.abc import Callable

from parcomp.cost.job import Job
from parcomp.cost.work import ATEN_CALL, Kernel, Work, bytes_read, elements
from parcomp.ir.graph import val
from parcomp.ir.launch import Launch
from parcomp.runtime.shards import DTYPES

# The kernels of a radix sort of the tokens.
_SORT = (Kernel(0),) * 8


def _moved(launch: Launch, job: Job) -> int:
    results = [val(x) for x in (launch.node, launch.byproduct) if x is not None]
    return bytes_read(launch.inputs, job) + job.bytes(results)


def _strips(launch: Launch, job: Job) -> Work:
    """A launch for each part, and one that adds up the strips' sums."""
    count = len(launch.arguments.get("parts", [None]))
    kernels = (Kernel(_moved(launch, job) / count),) * count
    kernels += (Kernel(0),) * launch.arguments.get("need_bias", True)
    return Work(kernels, len(kernels))


def _dropout_add(launch: Launch, job: Job) -> Work:
    """It draws a seed first."""
    return Work((Kernel(0), Kernel(_moved(launch, job))), 1 + ATEN_CALL)


def _norm_rotary(launch: Launch, job: Job) -> Work:
    """It does not read v."""
    return Work((Kernel(2 * job.bytes(val(launch.node))),))


def _norm_rotary_backward(launch: Launch, job: Job) -> Work:
    given = launch.arguments
    kernels = (Kernel(3 * job.bytes(val(given["qkv"])) - job.bytes(val(given["grad_v"]))),)
    kernels += (Kernel(0),) * 2 * given["need_weights"]
    return Work(kernels, len(kernels))


def _embedding_grad(launch: Launch, job: Job) -> Work:
    """At most a row of the buffer is read and written for each token. The others are zeroed, or left."""
    grad, table = launch.arguments["grad"], elements(launch.node, job)
    width = DTYPES[job.plan.reduce].itemsize
    zeros = () if launch.arguments.get("accumulate") else (Kernel(table * width),)
    sums = Kernel(job.bytes(val(grad)) + 2 * min(elements(grad, job), table) * width)
    return Work((*zeros, *_SORT, Kernel(0), sums), 2 + 2 * ATEN_CALL)


CHAINS: dict[str, Callable[[Launch, Job], Work]] = {
    "activation_backward": _strips,
    "activation_backward_and_output": _strips,
    "dropout_backward": _strips,
    "join_gradients": _strips,
    "linear_bias_grad": _strips,
    "dropout_add": _dropout_add,
    "norm_rotary": _norm_rotary,
    "norm_rotary_backward": _norm_rotary_backward,
    "embedding_grad": _embedding_grad,
}
