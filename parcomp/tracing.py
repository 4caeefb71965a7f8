"""Takes one call of a model to the graph that the passes over segments start from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from parcomp import pipeline
from parcomp.cache.traces import cached
from parcomp.errors import TraceError
from parcomp.ir.program import Trace
from parcomp.plan import Plan, limits
from parcomp.runtime.shards import DTYPES
from parcomp.swapping import check_constants, check_registered, old_tensors_uncopied
from parcomp.torch_private import shape_config
from parcomp.trace.capture import capture
from parcomp.trace.signature import Call, Returned
from parcomp.trace.sizes import sized_slices


@contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """Sizes 0 and 1 are not assumed away, so a model's branch on them is a condition of the trace."""
    grad = torch.is_grad_enabled()
    with (
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        sized_slices(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def trace_call(model: nn.Module, call: Call, plan: Plan, device: torch.device) -> tuple[Trace, Returned]:
    _check_depth(model)
    with compiling(device):
        with old_tensors_uncopied(model):
            trace, returned = cached(capture, model, call, DTYPES[plan.precision])
        check_constants(model, trace)
        check_registered(model, trace)
        return pipeline.prepare(trace, plan, training=model.training and torch.is_grad_enabled()), returned


def _check_depth(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > limits.LAYERS:
            raise TraceError(
                f"{name or type(model).__name__} holds {len(module):,} layers, and the limit is "
                f"{limits.LAYERS:,}. Check the model's depth."
            )
