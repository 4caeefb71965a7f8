"""Under `kernels="te"`, marks the calls that Transformer Engine has a kernel for. It needs none installed."""

from dataclasses import replace

import torch
from torch.fx import Node

from parcomp.ir.graph import val
from parcomp.ir.program import Program, Segment
from parcomp.ir.schedule import Phase
from parcomp.ir.statements import Statement, statements
from parcomp.kernels import te
from parcomp.plan import Plan
from parcomp.runtime.buffers import DTYPES


def hand_to_te(program: Program, plan: Plan) -> Program:
    buffer = torch.empty(0, dtype=DTYPES[plan.reduce], device="meta")

    def marked(segment: Segment) -> Segment:
        calls = (statement for phase in Phase for statement in statements(segment, phase))
        return replace(segment, in_te=frozenset(x.launch.node for x in calls if _is_taken(x, buffer)))

    return program.map_segments(marked)


def _is_taken(statement: Statement, buffer: torch.Tensor) -> bool:
    """`buffer` stands for the place of a weight's gradient."""
    launch = statement.launch
    given = {name: val(x) if isinstance(x, Node) else x for name, x in launch.arguments.items()}
    if launch.kernel is None or given.get("accumulate"):  # The adapter's GEMMs only write.
        return False
    return te.takes(launch.kernel, given | dict.fromkeys(statement.direct, buffer))
