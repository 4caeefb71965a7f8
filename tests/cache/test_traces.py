"""A trace from the cache is the one that tracing would give."""

import dataclasses
import enum
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from parcomp.cache.traces import pricing
from tests.cache.tracing import switched_off, traced
from tests.lowering import lower, source
from tests.models import padded, tiny, with_lora
from tests.oracle import Trial
from tests.ranks import clean_environment
from tests.training.plain_models import WIDTH, build, call, draw
from tests.training.watching import traces
from tests.zoo import ZOO, Entry

MODELS = ZOO | {"LoRA": Entry(lambda: with_lora(tiny("llama")), lambda seed: padded(seed, "left"))}
QUICK = ("Llama",)


def generated(entry, seed, to_run=False, **plan):
    with traces() as capture, nullcontext() if to_run else pricing():
        code = source(lower(entry.build(), keywords=entry.batch(seed), recompute="none", **plan))
    return capture.call_count, code


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
)
def test_an_entry_gives_the_code_that_tracing_gives_at_other_sizes(name):
    entry = MODELS[name]
    traced(entry.build(), **entry.batch(0))
    with switched_off():
        _, fresh = generated(entry, 1)
    assert generated(entry, 1, to_run=name in ("Llama", "LoRA")) == (0, fresh)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "GPT-2", "Mixtral", "BERT"])
def test_an_entry_gives_the_same_split_code(name):
    plan = {"tp": 2, "precision": "bf16"}
    _, fresh = generated(MODELS[name], 0, **plan)
    assert generated(MODELS[name], 0, **plan) == (0, fresh)


class Branches(nn.Module):
    def forward(self, x):
        length = x.shape[1]
        return x.new_ones(length // 2) * (length + 3) if length > 8 and length % 2 == 0 else x + 1


def test_an_entry_serves_the_sizes_that_its_guards_allow():
    def outcomes():
        return [
            traced(Branches(), torch.zeros(size))
            for size in ((2, 10), (5, 12), (2, 11), (2, 4), (3, 5), (1, 10))
        ]

    with switched_off():
        fresh = outcomes()
    cached = outcomes()
    assert [x.hit for x in cached] == [False, True, False, False, True, False]
    assert [x.text for x in cached] == [x.text for x in fresh]


def test_later_questions_are_answered_for_this_calls_sizes():
    traced(Branches(), torch.zeros(2, 10))
    outcome = traced(Branches(), torch.zeros(50, 10))
    symbols = outcome.trace.symbols
    assert outcome.hit and symbols.guard()(2, 10)
    assert symbols.dimensions[0].value > 20
    assert not symbols.guard()(2, 10)


class Sum(nn.Module):
    def forward(self, x, y, z):
        return x + y + z


def test_an_entry_serves_where_sizes_equal_each_other_in_a_chain():
    first, second = (traced(Sum(), *torch.zeros(3, rows, 5)) for rows in (2, 4))
    assert second.hit and second.text == first.text


class Mode(enum.Enum):
    FAST = 1


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Output:
    pair: Pair
    rest: dict


class Elaborate(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.table = torch.arange(8, dtype=torch.bfloat16).view(4, 2).T

    def forward(self, x):
        warnings.warn("this model is old", FutureWarning, stacklevel=1)
        y = self.norm(x).masked_fill(x > torch.tensor(0.5), float("-inf")) + self.table[0]
        return Output(Pair(y, Mode.FAST), {"text": "a", 3: [None, 1.5, torch.int8, y.max(0)[1]]})


def test_results_constants_updates_and_warnings_come_back():
    outcomes = []
    for _ in range(2):
        with pytest.warns(FutureWarning, match="this model is old") as caught:
            outcomes.append(traced(Elaborate(), torch.zeros(3, 4)))
        assert [w.filename for w in caught] == [__file__]
    first, second = outcomes
    assert second.hit and second.text == first.text
    assert [x.name for x in second.trace.updated] == [x.name for x in first.trace.updated] != []
    assert second.returned.rebuild("yz") == Output(
        Pair("y", Mode.FAST), {"text": "a", 3: [None, 1.5, torch.int8, "z"]}
    )


def test_a_warning_that_was_filtered_out_is_kept_too():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced(Elaborate(), torch.zeros(3, 4))
    with pytest.warns(FutureWarning):
        assert traced(Elaborate(), torch.zeros(3, 4)).hit


class Block:
    """Builds a model of torch's own modules, whose entries serve for training."""

    def __new__(cls):
        return nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    @staticmethod
    def inputs(rows):
        return (torch.randn(rows, 6, WIDTH),)


def compile_twice(folder):
    """Rank 0 finds what it filed, and rank 1 has no cache."""
    with mock.patch.dict(os.environ, PARCOMP_CACHE_DIR="off" if dist.get_rank() else folder):
        Trial(build(Block), example=draw(Block, 0, rows=5), tp=2)
        with traces() as capture:
            Trial(build(Block), example=draw(Block, 0), tp=2).check(call(Block))
    return capture.call_count


@pytest.mark.slow
def test_a_rank_that_hits_trains_with_one_that_misses(ranks, folder):
    assert ranks.run(2, compile_twice, str(folder)) == [0, 1]


def test_a_compiled_model_finds_its_traces():
    def traces_in_eval():
        trial = Trial(build(Block), example=draw(Block, 0))
        for model in trial.models:
            model.eval()
        with traces() as capture:
            trial.check(call(Block))
        return capture.call_count

    assert [traces_in_eval(), traces_in_eval()] == [1, 0]


SCRIPT = """
import torch
from tests.cache.tracing import traced
from tests.models import tiny, tokens

model = tiny("llama", num_hidden_layers=1)
model.model.norm.register_forward_hook(lambda module, given, y: y * {factor})
print(traced(model, **tokens(0)).hit)
"""


@pytest.mark.slow
def test_another_process_finds_the_entry_until_the_source_is_edited(tmp_path):
    def run(factor, seed):
        (script := tmp_path / "train.py").write_text(SCRIPT.format(factor=factor))
        environment = clean_environment() | {"PYTHONHASHSEED": str(seed)}
        done = subprocess.run(
            [sys.executable, script], env=environment, capture_output=True, text=True, check=True
        )
        return done.stdout.strip()

    assert [run(2, seed=1), run(2, seed=2), run(3, seed=1)] == ["False", "True", "False"]
