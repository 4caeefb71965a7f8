"""The work of torch's own operators. Those not in the table read their operands and write their result."""

import math
from collections.abc import Callable

import torch
from torch.fx import Node

from parcomp.cost.job import Job
from parcomp.cost.work import (
    ATEN_CALL,
    VIEW_CALL,
    Kernel,
    Work,
    attention,
    bytes_read,
    elements,
    gemm,
    keys_seen,
    layout_of,
    shape_of,
    tensors_in,
)
from parcomp.ir.graph import arguments, aten, is_view, packet, schema, val

# torch's elementwise kernels use wide loads only where all operands lie alike.
_STRIDED = 1.6


def plain_work(node: Node, job: Job) -> Work:
    if not tensors_in(val(node)) or packet(node) in _ALLOCATING or (is_view(node) and not _copies(node, job)):
        return Work(calls=VIEW_CALL)
    name = schema(node).name if schema(node) else ""
    return Work(tuple(_TORCH.get(name, _elementwise)(node, job)), ATEN_CALL)


def _moved(node: Node, job: Job) -> int:
    return bytes_read(node.all_input_nodes, job) + job.bytes(val(node))


def _copies(node: Node, job: Job) -> bool:
    """Whether a call that may return a view cannot, for these strides."""
    if packet(node) not in (aten.reshape, aten.contiguous):
        return False
    source = val(node.args[0])
    like = torch.empty_strided(job.shape(source), [job.number(n) for n in source.stride()], device="meta")
    if like.is_contiguous() or packet(node) is aten.contiguous:
        return not like.is_contiguous()
    try:
        like.view(shape_of(node, job))
    except RuntimeError:
        return True
    return False


def _elementwise(node: Node, job: Job) -> list[Kernel]:
    operands = [x for x in tensors_in([val(x) for x in (*node.all_input_nodes, node)]) if x.ndim]
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet(node) in _COPYING
    alike = not pointwise or len({(*layout_of(x, job), x.dtype) for x in operands}) <= 1
    return [Kernel(_moved(node, job) * (1 if alike else _STRIDED))]


def _fill(node: Node, job: Job) -> list[Kernel]:
    return [Kernel(job.bytes(val(node)))]


def _lookup(node: Node, job: Job) -> list[Kernel]:
    """Only the rows that are picked are read."""
    return [Kernel(2 * job.bytes(val(node)))]


def _pick_losses(node: Node, job: Job) -> list[Kernel]:
    return [Kernel(2 * bytes_read([arguments(node)["target"]], job))]


def _spread(node: Node, job: Job) -> list[Kernel]:
    """Zeros, and then the gradient of a part written into its place."""
    return [*_fill(node, job), Kernel(2 * _STRIDED * bytes_read(node.all_input_nodes[:1], job))]


def _embedding_backward(node: Node, job: Job) -> list[Kernel]:
    """Zeros, a sort of the tokens, and sums of the rows that go through fp32."""
    return [*_fill(node, job), *[Kernel(0)] * 8, Kernel(12 * elements(node.args[0], job))]


def _two_reads(node: Node, job: Job) -> list[Kernel]:
    """One pass finds a row's statistics, or the weight's gradient, and another the result."""
    return [Kernel(bytes_read(node.all_input_nodes, job) + _moved(node, job))]


def _product(first: int) -> Callable[[Node, Job], list[Kernel]]:
    """Of the argument at this position and the next. Rows that are grouped by expert are all multiplied."""

    def kernels(node: Node, job: Job) -> list[Kernel]:
        left, right = node.args[first : first + 2]
        *rows, depth = shape_of(left, job)
        return [gemm(math.prod(rows), depth, shape_of(right, job)[-1], val(left).itemsize, _moved(node, job))]

    return kernels


def _product_gradients(node: Node, job: Job) -> list[Kernel]:
    """Both at once, from the operands of a grouped product."""
    left, right = node.args[:2]
    rows, depth = shape_of(left, job)
    return [gemm(rows, depth, shape_of(right, job)[-1], val(left).itemsize, _moved(node, job) / 2)] * 2


def _convolution(node: Node, job: Job) -> list[Kernel]:
    given = arguments(node)
    channels, *window = shape_of(given["weight"], job)
    points = (
        elements(given["input"] if given["transposed"] else given.get("grad_output", node), job) / channels
    )
    products = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    moved = _moved(node, job) / max(products, 1)
    return [gemm(points, math.prod(window), channels, val(given["weight"]).itemsize, moved)] * products


def _torch_attention(node: Node, job: Job) -> list[Kernel]:
    given = arguments(node)
    queries = math.prod(shape_of(given["query"], job)[:-1])
    keys = keys_seen(shape_of(given["key"], job)[-2], given["is_causal"])
    return [attention(val(given["query"]), queries, keys, _moved(node, job), "grad_out" in given, job)]


_ALLOCATING = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view)
_COPYING = (aten._to_copy, aten.reshape, aten.contiguous, aten.cat)
_KINDS: dict[Callable[[Node, Job], list[Kernel]], str] = {
    _product(0): "mm bmm _grouped_mm",
    _product(1): "addmm baddbmm",
    _convolution: "convolution convolution_backward",
    _torch_attention: "_scaled_dot_product_flash_attention_for_cpu"
    " _scaled_dot_product_flash_attention_for_cpu_backward",
    _fill: "zeros_like ones_like full_like rand_like randn_like"
    " new_zeros new_ones new_full nll_loss_backward",
    _lookup: "embedding index index_select gather",
    _pick_losses: "nll_loss_forward",
    _spread: "slice_backward select_backward",
    _embedding_backward: "embedding_dense_backward",
    _two_reads: "_softmax _log_softmax native_layer_norm_backward"
    " native_batch_norm native_batch_norm_backward",
}
_TORCH = {f"aten::{name}": kind for kind, names in _KINDS.items() for name in names.split()}
_TORCH["transformers::grouped_mm_fallback"] = _product(0)
_TORCH["transformers::grouped_mm_fallback_backward"] = _product_gradients
