"""State that is easy to overlook reaches the trace that is priced: it misses, or is never cached."""

import builtins
import dataclasses
import enum
import importlib.util
import logging
import sys

import pytest
import safetensors
import torch
from safetensors.torch import save_file
from torch import nn

from parcomp.cache.owners import Owner, owner
from tests.cache.tracing import switched_off, traced

SCALE = 2.0
LOG = logging.getLogger("tests.cache.model")


class Runs(nn.Module):
    def __init__(self, function, held=None):
        super().__init__()
        self.function, self.held = function, held

    def forward(self, x):
        return self.function(x) if self.held is None else self.function(x, self.held)


def assert_seen(build, change):
    first = traced(build())
    change()
    second = traced(build())
    with switched_off():
        assert first.text != second.text == traced(build()).text


class Task(enum.Enum):
    LM = "lm", 0.5

    def __new__(cls, label, weight):
        member = object.__new__(cls)
        member._value_, member.weight = label, weight
        return member


class Slotted:
    __slots__ = ("weight",)

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return Slotted, ()


HOLDERS = {
    "an Enum's member": Task.LM,
    "a made dataclass": dataclasses.make_dataclass("Made", [("n", int)])(1),
    "a slot that a copy leaves out": Slotted(),
    "a logger": LOG,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_attribute_counts(holder, monkeypatch):
    def weigh(weight):
        monkeypatch.setattr(HOLDERS[holder], "weight", weight, raising=False)

    weigh(2.0)
    assert_seen(lambda: Runs(lambda x, held: x * held.weight, HOLDERS[holder]), lambda: weigh(3.0))


def test_a_callback_inside_a_torch_function_is_followed(monkeypatch):
    loss = nn.TripletMarginWithDistanceLoss(distance_function=lambda a, b: (a - b).sum(-1) * SCALE)
    model = Runs(lambda x, loss: loss(x, x * 2, x * 3), loss)
    assert_seen(lambda: model, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


def test_a_name_among_the_builtins_counts(monkeypatch):
    monkeypatch.setattr(builtins, "GAIN", 2.0, raising=False)
    model = Runs(lambda x: x * GAIN)  # noqa: F821
    assert_seen(lambda: model, lambda: monkeypatch.setattr(builtins, "GAIN", 3.0))


@pytest.mark.parametrize(
    "is_verbose", [lambda: logging.getLogger("tests.cache.model").isEnabledFor(10), lambda: LOG.level == 10]
)
def test_a_loggers_level_counts(is_verbose, caplog):
    caplog.set_level(logging.INFO, LOG.name)
    assert_seen(lambda: Runs(lambda x: x * 2 if is_verbose() else x), lambda: LOG.setLevel(logging.DEBUG))


def test_a_file_that_an_extension_reads_counts(tmp_path):
    def write(scale):
        save_file({"a": torch.ones(1)}, path, metadata={"scale": scale})

    path = str(tmp_path / "a.safetensors")
    write("2")
    model = Runs(lambda x: x * float(safetensors.safe_open(path, "np").metadata()["scale"]))
    assert_seen(lambda: model, lambda: write("3"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes modules where pip would put them, and unloads those before, as a new process would."""
    (root := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(**sources):
        for name, source in sources.items():
            (root / f"{name}.py").write_text(source)
        for path in root.glob("*.py"):
            sys.modules.pop(path.stem, None)
        importlib.invalidate_caches()
        return root

    yield install
    install()


CACHED = """
import functools, os
scale = functools.cache(lambda: float(os.environ["MINE"]))
scale()
def forward(x): return x * scale()
"""
LATE = """
def forward(x):
    from mine_flags import SCALE
    return x * SCALE
"""
OPTIONAL = """
def forward(x):
    try:
        from mine_constants import SCALE
    except ImportError:
        SCALE = 2.0
    return x * SCALE
"""
PACKAGES = {
    "a remembered result": {"mine": CACHED},
    "a late import": {"mine": LATE, "mine_flags": "import os; SCALE = float(os.environ['MINE'])"},
    "a re-export": {
        "mine": LATE,
        "mine_flags": "from mine_constants import SCALE",
        "mine_constants": "SCALE = 2.0",
    },
    "a failed import": {"mine": OPTIONAL},
}


@pytest.mark.parametrize("package", PACKAGES)
def test_an_installed_package_is_the_users(package, install, monkeypatch):
    def change():
        monkeypatch.setenv("MINE", "3")
        install(mine_constants="SCALE = 3.0")

    monkeypatch.setenv("MINE", "2")
    install(**PACKAGES[package])
    assert_seen(lambda: Runs(importlib.import_module("mine").forward), change)


def test_a_second_copy_of_a_module_has_globals_of_its_own(install):
    def load_again():
        spec = importlib.util.spec_from_file_location("mine", root / "mine.py")
        copies.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(copies[-1])
        copies[-1].SCALE = 3.0

    root = install(mine="SCALE = 2.0\ndef forward(x): return x * SCALE")
    copies = [importlib.import_module("mine")]
    assert_seen(lambda: Runs(copies[-1].forward), load_again)


def test_a_checkout_of_a_library_is_the_users():
    files = ("/env/site-packages/peft/layer.py", "/home/me/peft/layer.py")
    assert [owner({"__name__": "peft.layer", "__file__": x}) for x in files] == [Owner.LIBRARY, Owner.USER]
