"""The host runs ahead of the GPU through a whole training step."""

import pytest
import torch

import parcomp
from tests.models import tiny, tokens
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU has nothing to wait for")
@on_ranks(1, pool="gpu_ranks")
def test_a_step_never_waits_for_the_device():
    model = parcomp.compile(tiny(), parcomp.Plan(precision="bf16"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = {name: x.cuda() for name, x in tokens(0, length=128).items()}
    try:
        for mode in ("default", "error"):  # The first step also builds kernels and optimizer state.
            torch.cuda.set_sync_debug_mode(mode)
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="synchroniz"):
            batch["labels"].sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
