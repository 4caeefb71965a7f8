"""On one GPU in bf16, where attention takes its fused paths, every family is as accurate as unmodified."""

from unittest import mock

import pytest
import torch

from tests.kernels.oracle import kernel_module
from tests.models import DENSE_FAMILIES, packed, padded, tiny, tokens
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@on_ranks(1, pool="gpu_ranks")
def test_family_matches(family):
    trial = Trial(tiny(family, hidden=256), precision="bf16", recompute=1)
    trial.check_in_bf16(one_batch(tokens, length=70))
    trial.check_in_bf16(one_batch(packed, length=70))
    for where in ("right", "holes", "left"):
        trial.check_in_bf16(one_batch(padded, where=where, length=70))


@on_ranks(1, pool="gpu_ranks")
def test_recomputed_layers_match_where_the_gate_runs_inside_its_gemm():
    module = kernel_module("linear_gated")
    trial = Trial(tiny(hidden=256), precision="bf16", recompute="full")
    with (
        mock.patch.object(module, "FEWEST_WAVES", 0),
        mock.patch.object(module, "launch", wraps=module.launch) as launch,
    ):
        trial.check_in_bf16(one_batch(tokens, length=128))
    assert launch.called == (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9)
