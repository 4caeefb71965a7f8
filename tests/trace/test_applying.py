"""An alias of a Function's `apply` is followed wherever it is kept, and is itself again after the trace."""

import pytest
import torch
from torch import nn
from torch.autograd import Function

import parcomp
from tests.oracle import Trial, backward_through
from tests.training.test_traced_kinds import ClipGradient, Reverse

BEFORE = vars(Function)["apply"]
reverse = Reverse.apply


def closing_over(alias):
    return lambda x: alias(x, 2.0)


class Aliases(nn.Linear):
    on_class, in_list, in_tuple = ClipGradient.apply, [Reverse.apply], (Reverse.apply,)

    def __init__(self, use):
        super().__init__(4, 4)
        self.use, self.on_module, self.closure = use, Reverse.apply, closing_over(Reverse.apply)

    def forward(self, x):
        return USES[self.use](self, super().forward(x))


USES = {
    "global": lambda _, x: reverse(x, 2.0),
    "class": lambda model, x: model.on_class(x),
    "class, with a keyword": lambda model, x: model.on_class(x, bound=0.1),
    "list": lambda model, x: model.in_list[0](x, 2.0),
    "module": lambda model, x: model.on_module(x, 2.0),
    "closure": lambda model, x: model.closure(x),
    "tuple": lambda model, x: model.in_tuple[0](x, 2.0),
}


def check(use):
    torch.manual_seed(0)
    x = torch.randn(3, 4)
    Trial(Aliases(use), example=(x,)).check(lambda model, _: backward_through(model(x)))


@pytest.mark.parametrize("use", [use for use in USES if use != "tuple"])
def test_an_alias_keeps_its_own_backward(use):
    if "keyword" in use and torch.__version__ < "2.13":
        pytest.skip("this torch's Function.apply takes no keywords")
    before = reverse, Aliases.on_class, Aliases.in_list[0]
    check(use)
    assert all(x is y for x, y in zip(before, (reverse, Aliases.on_class, Aliases.in_list[0]), strict=True))
    assert vars(Function)["apply"] is BEFORE


def test_one_that_cannot_be_followed_is_refused():
    if isinstance(BEFORE, classmethod):  # Before torch 2.14, all can be.
        check("tuple")
    else:
        with pytest.raises(parcomp.TraceError, match=r"Call Reverse\.apply"):
            check("tuple")
