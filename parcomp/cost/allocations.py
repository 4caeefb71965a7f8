"""What each statement of a segment allocates on a GPU: its results, and what its kernel needs beside them."""

import math
import weakref
from typing import NamedTuple

from torch.fx import Node

from parcomp.cost.job import Job
from parcomp.ir.exchanges import is_collective
from parcomp.ir.graph import is_view, packet, val
from parcomp.ir.launch import Launch
from parcomp.ir.program import Segment
from parcomp.ir.schedule import Phase
from parcomp.ir.statements import Statement, statements
from parcomp.kernels.cross_entropy import chunk_rows, padded_width
from parcomp.kernels.linear_gated import DEEPEST

# With `overwrite`, the argument in whose memory each result lies. None is memory of its own.
_OVERWRITTEN: dict[str | None, tuple[str | None, ...]] = {
    "linear": ("residual",),
    "split_rotary": ("qkv", "qkv", "qkv"),
    "gated_backward": ("gate_up",),
    "gated_backward_and_output": ("gate_up", "grad"),
    "linear_gated_backward_and_output": (None, "grad"),
    "activation_backward": ("grad", None),
    "activation_backward_and_output": ("grad", None, "x"),
}


class Effect(NamedTuple):
    fresh: list[tuple[Node, int]]  # results, and their bytes
    aliases: list[tuple[Node, Node]]  # results, and the value in whose memory each lies
    scratch: int
    sent: list[Node]  # arguments that a collective holds until it is waited for
    launch: Launch
    dead: tuple[Node, ...]


_known: weakref.WeakKeyDictionary[Segment, dict[object, list[Effect]]] = weakref.WeakKeyDictionary()
# For each segment, since a training run may see new sizes without end.
_MOST_REMEMBERED = 128


def effects(segment: Segment, phase: Phase, job: Job) -> list[Effect]:
    known, key = (
        _known.setdefault(segment, {}),
        (phase, job.fuses_gates, job.plan.kernels, *job.sizes.items()),
    )
    if key not in known:
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = [_effect(statement, job) for statement in statements(segment, phase)]
    return known[key]


def _effect(statement: Statement, job: Job) -> Effect:
    launch = statement.launch
    fresh, aliases = [], []
    for index, x in enumerate(statement.bound):
        if x is None:
            continue
        if is_view(launch.node):
            aliases.append((x, launch.inputs[0]))
        elif launch.arguments.get("overwrite") and (name := _OVERWRITTEN[launch.kernel][index]):
            aliases.append((x, launch.arguments[name]))
        else:
            fresh.append((x, job.bytes(val(x))))
    sent = launch.inputs if is_collective(launch.node) else []
    return Effect(
        fresh, aliases, _scratch(launch, job) + _dense_copies(launch, job), sent, launch, statement.dead
    )


def _scratch(launch: Launch, job: Job) -> int:
    given = launch.arguments

    def elements(name: str) -> int:
        return math.prod(job.shape(val(given[name])))

    if launch.kernel == "linear_cross_entropy":
        (vocab, depth), width = job.shape(val(given["weight"])), val(given["x"]).element_size()
        widest = given["vocabulary"][2] if given["vocabulary"] else vocab
        rows = chunk_rows(elements("labels"), padded_width(widest) * width, True, given.get("chunk_bytes", 0))
        return padded_width(vocab) * width * (rows + depth * bool(vocab * width % 16))
    if launch.kernel == "attention_backward":
        # q's gradient is summed in fp32, and grouped k and v get a gradient for each of q's heads first.
        return 4 * elements("q") + 2 * job.bytes(val(given["q"])) * (elements("k") < elements("q"))
    if launch.kernel == "share_attention":  # A chunk's two outputs, and both again in fp32.
        return job.bytes(val(given["q"])) + 4 * elements("q")
    if launch.kernel == "share_attention_backward":
        # As attention's for one chunk, beside its addends of the three gradients.
        repeats = job.number(val(given["q"]).shape[2]) // job.number(val(given["k"]).shape[2])
        return 3 * elements("q") + 2 * job.bytes(val(given["k"])) * (1 + repeats * (repeats > 1))
    if launch.kernel in ("gather_tokens", "scatter_tokens", "to_heads", "to_tokens"):
        return max(job.bytes(val(launch.node)), job.bytes(val(given["x"])))  # the chunks in the ranks' order
    if launch.kernel == "linear_gated":
        is_one_kernel = job.fuses_gates and job.shape(val(given["x"]))[-1] <= DEEPEST
        return 0 if is_one_kernel else 2 * job.bytes(val(launch.node))
    if is_collective(launch.node) and given.get("parts"):
        return max(job.bytes(val(launch.node)), job.bytes(val(given["x"])))  # staging, to even the parts out
    if getattr(packet(launch.node), "__name__", "") == "embedding_dense_backward":
        return 2 * job.bytes(val(launch.inputs[0]))  # a sum in fp32 for each run of equal indices
    return 0


def _dense_copies(launch: Launch, job: Job) -> int:
    """Transformer Engine's attention cannot read q, k and v where a merged projection left them."""
    is_copied = job.plan.kernels == "te" and launch.kernel in ("attention", "attention_backward")
    return sum(job.bytes(val(launch.arguments[name])) for name in "qkv") if is_copied else 0
