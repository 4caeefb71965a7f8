"""The work of parcomp's kernels. One that is not in the table reads its operands and writes its results."""

import math
from collections.abc import Callable

from parcomp.cost.job import Job
from parcomp.cost.work import Kernel, Work, attention, bytes_read, gemm, keys_seen, shape_of
from parcomp.cost.work_chains import CHAINS
from parcomp.cost.work_experts import EXPERTS
from parcomp.ir.graph import val
from parcomp.ir.launch import Launch
from parcomp.kernels.cross_entropy import chunk_rows
from parcomp.kernels.linear_gated import DEEPEST


def fused_work(launch: Launch, job: Job) -> Work:
    return _FUSED.get(launch.kernel or "", _one_pass)(launch, job)


def _traffic(launch: Launch, job: Job) -> int:
    extra = [launch.byproduct, launch.arguments.get("add_to_input")]
    return bytes_read(launch.inputs, job) + job.bytes(
        [val(x) for x in (launch.node, *extra) if x is not None]
    )


def _one_pass(launch: Launch, job: Job) -> Work:
    return Work((Kernel(_traffic(launch, job)),))


def _linear(launch: Launch, job: Job) -> Work:
    given = launch.arguments
    x = given["x"] if "x" in given else given["grad"]
    *rows, depth = shape_of(x, job)
    columns = shape_of(launch.node, job)[-1]
    product = gemm(math.prod(rows), depth, columns, val(x).itemsize, _traffic(launch, job))
    adds_first = given.get("bias") is not None and given.get("residual") is not None
    return Work((*[Kernel(2 * job.bytes(val(launch.node)))] * adds_first, product))


def _weight_gradient(launch: Launch, job: Job) -> Work:
    x = launch.arguments["x"]
    rows, columns = shape_of(launch.node, job)
    return Work(
        (gemm(rows, math.prod(shape_of(x, job)[:-1]), columns, val(x).itemsize, _traffic(launch, job)),)
    )


def _linear_gated(launch: Launch, job: Job) -> Work:
    """Only Hopper runs it as one kernel. Elsewhere both halves go through memory."""
    x, weight = launch.arguments["x"], launch.arguments["weight"]
    (columns, depth), width = shape_of(weight, job), val(x).itemsize
    rows, operands = math.prod(shape_of(x, job)[:-1]), bytes_read([x, weight], job)
    if job.fuses_gates and width == 2 and depth <= DEEPEST:
        kernels = [gemm(rows, depth, columns, width, _traffic(launch, job))]
    else:
        halves = rows * columns * width
        kernels = [gemm(rows, depth, columns, width, operands + halves)]
        kernels.append(Kernel(_traffic(launch, job) - operands + halves))
    if "grad" in launch.arguments:  # The product is forward's, made again.
        kernels = [Kernel(k.bytes, k.flops, k.rate) for k in kernels]
    return Work(tuple(kernels), calls=2)


def _attention(launch: Launch, job: Job) -> Work:
    given = launch.arguments
    batch, length, heads, _ = shape_of(given["q"], job)
    # A rank's share of the queries sees as many keys on average as all of them do.
    keys = keys_seen(shape_of(given["k"], job)[1], given["causal"], job.number(given["window"]))
    kernel = attention(
        val(given["q"]), batch * length * heads, keys, _traffic(launch, job), "grad" in given, job
    )
    return Work((kernel,), calls=3)


def _share_attention(launch: Launch, job: Job) -> Work:
    """Two chunks, in up to two calls each, whose outputs are merged and whose gradients are added up."""
    given, (kernel,) = launch.arguments, _attention(launch, job).kernels
    queries, keys = job.bytes(val(given["q"])), 2 * job.bytes(val(given["k"]))
    moved = 7 * queries + 4 * keys if "grad" in given else 18 * queries
    return Work((kernel, Kernel(moved)), calls=12)


def _loss(launch: Launch, job: Job) -> Work:
    """For each chunk of rows: its logits, their gradient in place, and the gradients of both operands."""
    given = launch.arguments
    (vocab, depth), width = shape_of(given["weight"], job), val(given["x"]).itemsize
    rows, is_split = math.prod(shape_of(given["x"], job)[:-1]), bool(given["vocabulary"])
    size = chunk_rows(rows, vocab * width, True, given.get("chunk_bytes", 0)) if rows else 1
    kernels, gathers = [Kernel(0)] * 8, []  # The labels are checked and counted.
    for start in range(0, rows, size):
        count = min(size, rows - start)
        logits, inputs, weight = count * vocab * width, count * depth * width, vocab * depth
        kernels += [gemm(count, depth, vocab, width, logits + inputs + weight * width)]
        kernels += [Kernel(logits)] * is_split + [Kernel(2 * logits)]
        kernels += [gemm(count, vocab, depth, width, logits + inputs + weight * width)] * given["need_input"]
        summed = logits + inputs + weight * (8 if start else 4)
        kernels += [gemm(vocab, count, depth, width, summed)] * given["need_weight"]
        gathers += [8 * count * job.number(job.plan.tp)] * is_split
    return Work(tuple(kernels), len(kernels) - 6 + len(gathers), tuple(gathers))


def _opaque_backward(launch: Launch, job: Job) -> Work:
    """Forward runs again. Of such operators, only the grouped product is known to do arithmetic."""
    given, moved = launch.arguments, _traffic(launch, job)
    if "grouped_mm" not in given["operator"]:
        return Work((Kernel(moved), Kernel(moved)))
    x, weight = given["inputs"][:2]
    rows, depth = shape_of(x, job)
    product = gemm(rows, depth, shape_of(weight, job)[-1], val(x).itemsize, moved / 2)
    return Work((Kernel(product.bytes, product.flops, product.rate), *[product] * len(given["wanted"])))


def _own_part(launch: Launch, job: Job) -> Work:
    return Work((Kernel(2 * job.bytes(val(launch.node))),))


_FUSED: dict[str, Callable[[Launch, Job], Work]] = {
    "linear": _linear,
    "linear_input_grad": _linear,
    "linear_weight_grad": _weight_gradient,
    "linear_gated": _linear_gated,
    "linear_gated_backward_and_output": _linear_gated,
    "attention": _attention,
    "attention_backward": _attention,
    "linear_cross_entropy": _loss,
    "opaque_backward": _opaque_backward,
    "own_part": _own_part,
    "own_tokens": _own_part,
    "share_attention": _share_attention,
    "share_attention_backward": _share_attention,
    **CHAINS,
    **EXPERTS,
}
