"""The quick check of a model's state misses nothing that reading it afresh would find."""

from dataclasses import dataclass

import numpy
import pytest
import torch
from torch import nn

from parcomp.trace.settings import settings
from parcomp.trace.state import State


@dataclass
class Options:
    gains: list


class OtherOptions(Options):
    pass


def configured():
    model = nn.Sequential(nn.Linear(2, 2))
    model.options, model.empty, model.names = Options([1, (2, {"a": 3})]), [], {"a"}
    model.table, model.constant, model.long = numpy.ones(2), torch.ones(2), [0] * 2000
    model.register_buffer("counts", torch.ones(2))
    return model


CHANGES = {
    "mode": lambda m: m[0].eval(),
    "new attribute": lambda m: setattr(m[0], "gain", 2),
    "deleted attribute": lambda m: delattr(m, "names"),
    "renamed attribute": lambda m: vars(m).update(longer=vars(m).pop("long")),
    "all attributes": lambda m: setattr(m.options, "__dict__", {"gains": []}),
    "class": lambda m: setattr(m.options, "__class__", OtherOptions),
    "item": lambda m: m.options.gains.__setitem__(0, 5),
    "nested item": lambda m: m.options.gains[1][1].update(a=4),
    "first item": lambda m: m.empty.append(1),
    "member": lambda m: m.names.add("b"),
    "array": lambda m: m.table.fill(2),
    "tensor": lambda m: m.constant.mul_(2),
    "length of a long list": lambda m: m.long.pop(),
    "shape of a buffer": lambda m: m.counts.resize_(3),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_once(change):
    model = configured()
    state = State(model)
    before = state.read()
    assert state.read() is before
    change(model)
    after = state.read()
    assert before != after == settings(model.modules())
    assert state.read() is after
