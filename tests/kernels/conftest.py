"""Runs each operator's tests on its twin, on the GPU, and under TRITON_INTERPRET=1 in the interpreter."""

import pytest
import torch

from tests.kernels.oracle import INTERPRETED, Inputs, force_triton


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def operator_device(request, monkeypatch):
    if INTERPRETED:
        force_triton(monkeypatch.setattr)
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def make(request, operator_device):
    """Makes a test's inputs, and afterwards checks that no operator changed them."""
    inputs = Inputs(operator_device, request.param)
    yield inputs
    inputs.assert_unchanged()
