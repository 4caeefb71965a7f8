"""Studies that tests share, since a trace costs more than all that is priced on it."""

import functools

from parcomp import Plan
from parcomp.plan.machine import Machine
from parcomp.planner.search import best
from parcomp.planner.study import Study
from tests.models import on_meta

GIB = 2**30
LAYERS = 6
SIZES = {"batch": 4, "seq_len": 4096}


@functools.cache
def _wide():
    """A few of Llama-2-7B's layers."""
    widths = {
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "intermediate_size": 11008,
    }
    return Study.offline(on_meta(layers=LAYERS, hidden=4096, vocab_size=32000, **widths), Plan(**SIZES))


def wide(plan):
    return _wide().on(Machine.described(plan))


def planned(**fields):
    plan = Plan(**{"shard": 8, **SIZES} | fields)
    return best(wide(plan), plan)
