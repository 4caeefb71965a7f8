"""Whatever changes a trace makes the cache miss, and a model that it cannot see through is never cached."""

import functools
import logging
import os
import threading
import time
import types
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from parcomp.cache import key
from tests.cache import options
from tests.cache.tracing import switched_off, traced
from tests.models import tiny, tokens

SCALE = 2.0
TABLE = {"nested": [types.SimpleNamespace(scale=3.0)]}
ARRAY = numpy.array([1.0, 2.0])
CALLS = [0]
LOCK = threading.Lock()
SHIFT = torch.ones(4)


def helper(x, power=2, *, offset=1.0):
    return x**power * SCALE + offset


def closing_over(factor):
    return lambda x: x * factor


class Base(nn.Module):
    slope = 0.5

    def bend(self, x):
        return F.leaky_relu(x, self.slope)


class Reader(Base):
    """Reads something of every kind."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("kept", torch.ones(4))
        self.constant = torch.ones(4)
        self.deep = [[[[[{"factor": 2.0}]]]]]
        self.holder = types.SimpleNamespace(_private=2.0)
        self.closed = closing_over(2.0)
        self.partial = functools.partial(torch.mul, other=2.0)
        self.activation = "relu"

    def forward(self, x, bias=0.0):
        from tests.cache.options import LOCAL_GAIN

        x = self.second(self.first(x.view(1, 4))) * self.kept * self.constant + bias
        x = self.partial(self.closed(self.bend(helper(x)))) * self.holder._private
        x = getattr(F, self.activation)(x.tanh()) * self.deep[0][0][0][0][0]["factor"]
        x = x * (TABLE["nested"][0].scale * float(ARRAY[1]) * options.GAIN * LOCAL_GAIN)
        x = x * getattr(options, f"GAIN_{3 + 4}") * float(os.environ.get("READER_GAIN", 1))
        return F.dropout(x + torch.ones(4), 0.5, self.training)


def here(patch, name, value):
    patch.setitem(globals(), name, value)


CHANGES = {
    "a global": lambda model, patch: here(patch, "SCALE", 3.0),
    "a global's type": lambda model, patch: here(patch, "SCALE", 2),
    "inside a global": lambda model, patch: patch.setattr(TABLE["nested"][0], "scale", 4.0),
    "an array": lambda model, patch: here(patch, "ARRAY", numpy.array([1.0, 5.0])),
    "another module's global": lambda model, patch: patch.setattr(options, "GAIN", 5.0),
    "a global imported in forward": lambda model, patch: patch.setattr(options, "LOCAL_GAIN", 5.0),
    "a global with a computed name": lambda model, patch: patch.setattr(options, "GAIN_7", 5.0),
    "a function": lambda model, patch: here(patch, "helper", lambda x: x),
    "a function's code": lambda model, patch: patch.setattr(
        Base.bend, "__code__", (lambda _, x: -x).__code__
    ),
    "a default": lambda model, patch: patch.setattr(helper, "__defaults__", (3,)),
    "a keyword's default": lambda model, patch: patch.setitem(helper.__kwdefaults__, "offset", 2.0),
    "a closure": lambda model, patch: setattr(model, "closed", closing_over(3.0)),
    "a partial": lambda model, patch: model.partial.keywords.update(other=3.0),
    "a base class's attribute": lambda model, patch: patch.setattr(Base, "slope", 0.25),
    "a deep attribute": lambda model, patch: model.deep[0][0][0][0][0].update(factor=3.0),
    "a private attribute": lambda model, patch: setattr(model.holder, "_private", 3.0),
    "a constant's values": lambda model, patch: model.constant.mul_(2),
    "a buffer's type": lambda model, patch: setattr(model, "kept", torch.ones(1)),
    "a tie": lambda model, patch: setattr(model.second, "weight", model.first.weight),
    "requires_grad": lambda model, patch: model.first.requires_grad_(False),
    "eval": lambda model, patch: model.eval(),
    "a hook": lambda model, patch: model.first.register_forward_hook(lambda module, given, y: y * 2),
    "a module's forward": lambda model, patch: setattr(model.first, "forward", lambda x: x),
    "a torch class's forward": lambda model, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x),
    "a torch function": lambda model, patch: patch.setattr(F, "linear", lambda x, weight, bias: x @ weight),
    "a torch function picked by name": lambda model, patch: patch.setattr(F, "relu", F.silu),
    "a tensor's method": lambda model, patch: patch.setattr(torch.Tensor, "tanh", torch.Tensor.sin),
    "a hook on all modules": lambda model, patch: patch.setitem(
        nn.modules.module._global_forward_hooks,
        -1,
        lambda module, given, y: y * 2 if module is not model and isinstance(module, nn.Linear) else None,
    ),
    "a variable": lambda model, patch: patch.setenv("READER_GAIN", "2"),
}


# Mostly those that can befall a model of torch's own layers too, which trains on its entry.
QUICK = (
    *("a global", "a deep attribute", "a constant's values", "a buffer's type", "a tie", "requires_grad"),
    *("eval", "a hook", "a module's forward", "a torch class's forward", "a torch function"),
    *("a torch function picked by name", "a tensor's method", "a hook on all modules", "a variable"),
)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that holds a Reader's trace, and that trace."""
    root = tmp_path_factory.mktemp("filled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARCOMP_CACHE_DIR", str(root))
        return root, traced(Reader())


@pytest.fixture
def before(filled, monkeypatch):
    monkeypatch.setenv("PARCOMP_CACHE_DIR", str(filled[0]))
    again = traced(Reader())
    assert again.hit and again.text == filled[1].text
    return again


@pytest.mark.filterwarnings("ignore:the forward hook")
@pytest.mark.parametrize(
    "change", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CHANGES]
)
def test_a_change_is_traced(change, before, monkeypatch):
    model = Reader()
    CHANGES[change](model, monkeypatch)
    after = traced(model)
    assert not after.hit and after.text != before.text


def test_the_call_and_torchs_state_count(before):
    x = torch.zeros(4)
    others = [
        traced(Reader(), x, 1.0),
        traced(Reader(), x.requires_grad_()),
        traced(Reader(), precision="bf16"),
    ]
    with torch.no_grad():
        others.append(traced(Reader()))
    model = Reader()
    torch.set_default_dtype(torch.float64)
    try:
        others.append(traced(model, torch.zeros(4, dtype=torch.float32)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert not any(other.hit for other in others)
    assert len({outcome.text for outcome in (before, *others)}) == 6


def test_versions_count(before, monkeypatch, tmp_path):
    for owner, name in ((key, "_SOURCE"), (torch, "__version__")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, "2.99.0")
            assert not traced(Reader()).hit
    (tmp_path / "flash_attn-9.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not traced(Reader()).hit


def test_values_of_weights_and_unread_variables_do_not_count(before, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    model = Reader()
    model.kept.mul_(2)
    assert traced(model).hit


class Runs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def counting(x):
    CALLS[0] += 1
    return x * CALLS[0]


def counting_in_a_closure():
    seen = []
    return lambda x: x * len([seen.append(1), *seen])


@functools.cache
def remembered():
    return SCALE


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class Communicator:
    def __reduce__(self):
        return "WORLD"


WORLD = Communicator()

UNSEEN = {
    "Communicator": lambda x: x * bool(WORLD),
    "time.time": lambda x: x * time.time(),
    "pathlib": lambda x: x * len(Path(__file__).read_text()),
    "builtins.eval": lambda x: x * eval("SCALE"),
    "builtins.globals": lambda x: x * globals()["SCALE"],
    "torch.distributed": lambda x: x * dist.get_node_local_rank(1),
    "torch.cuda": lambda x: x * torch.cuda.device_count(),
    "the environment": lambda x: x * len(dict(os.environ)),
    "changes tests.cache.test_key.CALLS": counting,
    "changes something that it holds": counting_in_a_closure(),
    "remembers its results": lambda x: x * remembered(),
    "lock": lambda x: x * LOCK.locked(),
    "no attribute of the model": lambda x: x + SHIFT,
    "torch.autograd.Function": Double.apply,
}


@pytest.mark.parametrize("cause", UNSEEN)
def test_what_cannot_be_checked_is_not_cached(cause, folder, caplog):
    with caplog.at_level(logging.INFO, "parcomp.cache"):
        traced(Runs(UNSEEN[cause]), torch.zeros(4, requires_grad=True))
    assert cause in caplog.text.partition("Runs is not cached")[2]
    assert not list(folder.rglob("*.entry"))


def test_a_question_about_the_machine_is_asked_again(monkeypatch):
    model = Runs(lambda x: x * (1 + dist.is_initialized()))
    alone = traced(model)
    assert traced(model).hit
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert traced(model).text != alone.text
    finally:
        dist.destroy_process_group()


def test_globals_of_a_patch_inside_torch_count(monkeypatch):
    """F.normalize calls the method, below the point at which recording normally stops."""
    monkeypatch.setattr(torch.Tensor, "norm", lambda x, *args, **kwargs: x.abs() * SCALE)
    model = Runs(lambda x: F.normalize(x, dim=0))
    first = traced(model)
    here(monkeypatch, "SCALE", 3.0)
    assert traced(model).text != first.text


def test_an_operators_new_type_is_seen():
    @torch.library.custom_op("parcomp_tests::cached", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    model = Runs(lambda x: operator(x).float())
    operator.register_fake(lambda x: torch.empty_like(x))
    first = traced(model)
    assert traced(model).hit
    operator.register_fake(lambda x: torch.empty_like(x, dtype=torch.float64))
    assert traced(model).text != first.text


def own_attention(module, query, key, value, mask, **options):
    return (query * SCALE).transpose(1, 2), None


@pytest.mark.slow
def test_changes_to_transformers_count(monkeypatch):
    def trace(**config):
        return traced(tiny("llama", num_hidden_layers=1, **config), **tokens(0))

    first = trace()
    assert trace().hit
    assert trace(rms_norm_eps=0.5).text != first.text
    patches = (
        (vars(modeling_llama), "rotate_half", lambda x: x),
        (transformers.loss.loss_utils.LOSS_MAPPING, "ForCausalLM", lambda logits, **_: logits.sum()),
    )
    for table, name, function in patches:
        with monkeypatch.context() as patch:
            patch.setitem(table, name, function)
            assert trace().text != first.text
    assert trace().hit

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "own", own_attention)
    own = trace(attn_implementation="own")
    assert trace(attn_implementation="own").hit
    here(monkeypatch, "SCALE", 3.0)
    changed = trace(attn_implementation="own")
    with switched_off():
        assert own.text != changed.text == trace(attn_implementation="own").text
