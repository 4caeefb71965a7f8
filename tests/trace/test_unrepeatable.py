"""Things that a forward does once while it is traced, and that its graph would not do again."""

import pytest
import torch
from torch import nn

import parcomp
from tests.trace.steps import compiled


def rewinding(model, x):
    state, first = torch.get_rng_state(), torch.rand_like(x)
    torch.set_rng_state(state)
    return x * (first - torch.rand_like(x))


def forking(model, x):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand_like(x)
    return x * (first - torch.rand_like(x))


def catching(attempt):
    def body(model, x):
        try:
            attempt(x)
        except Exception:
            return x
        return x * 2

    return body


BODIES = {
    "set_rng_state": (rewinding, "rewinds"),
    "fork_rng": (forking, "rewinds"),
    "generator": (lambda m, x: x * torch.rand(8, generator=torch.Generator()), "torch.Generator"),
    "caught branch": (catching(lambda x: bool(x.sum() > 0)), "reads a tensor's values"),
    "caught hook": (catching(lambda x: x.register_hook(torch.neg)), "hook"),
    "vmap": (lambda m, x: torch.vmap(torch.sin)(x), "uses torch.vmap"),
    "set_": (lambda m, x: x * m.mean.set_(m.mean * 2), "set_"),
    "transposed buffer": (lambda m, x: x @ m.held.t_(), "t_"),
}


@pytest.mark.parametrize(("body", "cause"), BODIES.values(), ids=BODIES)
def test_it_is_refused(body, cause):
    with pytest.raises(parcomp.TraceError, match=cause):
        compiled(lambda m: nn.Buffer(torch.randn(8, 8)), body)(torch.randn(2, 3, 8))
