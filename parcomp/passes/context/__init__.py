"""Context parallelism: each rank computes a share of every sequence, and attention exchanges the rest.

All ranks of a group run one program. Its gradients are averaged over them with those of the data ranks, so
the ranks' gradients of a value that is whole on each of them add up to `cp` times the true one. An output's
gradient is then right as it comes, and every exchange's derivative is its transpose.
"""

from dataclasses import replace

from parcomp.errors import PlanError
from parcomp.ir.program import Trace
from parcomp.passes.context.attention import route_attention
from parcomp.passes.context.choose import choose
from parcomp.passes.context.localise import localise
from parcomp.passes.context.report import describe
from parcomp.passes.context.tokens import Tokens
from parcomp.passes.fuse import with_fused_attention

__all__ = ["check_sequence", "route_attention", "split_sequence"]


def split_sequence(trace: Trace, ranks: int) -> tuple[Trace, tuple[str, ...]]:
    """The trace as each rank runs it, and an account of it. The original stays as it is."""
    trace = with_fused_attention(trace)
    tokens = Tokens.of(trace, ranks)
    chosen = choose(trace.graph, tokens) if tokens else {}
    graph = localise(trace, chosen, tokens, ranks)
    return replace(trace, graph=graph), describe(graph, ranks)


def check_sequence(trace: Trace, ranks: int) -> None:
    """For the call that a plan is settled by. A later call with nothing to split runs whole on every rank."""
    if ranks == 1:
        return
    trace = with_fused_attention(trace)
    tokens = Tokens.of(trace, ranks)
    if tokens is None or not any(way.seeds for way in choose(trace.graph, tokens).values()):
        raise PlanError(
            f"cp={ranks} splits the sequence, and parcomp finds none that this model's matrices or attention "
            "take token by token. It looks at attention's length, or else at a second dimension of the main "
            "input that may vary. Use cp=1."
        )
