"""Ranks that share a call compare digests of their traces, which must differ when the traces do."""

import inspect

import torch
import torch.nn.functional as F
from torch import nn

from parcomp.ir.digests import of_trace
from parcomp.trace.capture import capture
from parcomp.trace.signature import Call
from parcomp.tracing import compiling


class Pads(nn.Linear):
    def forward(self, x, mode):
        return F.pad(super().forward(x), (1, 1), mode)


def test_an_argument_that_is_text_counts():
    def digest(mode):
        model = Pads(8, 8)
        call = Call.of(inspect.signature(model.forward), (torch.zeros(2, 3, 8), mode), {})
        with compiling(torch.device("cpu")):
            return of_trace(capture(model, call, torch.float32)[0])

    assert digest("reflect") == digest("reflect") != digest("replicate")
