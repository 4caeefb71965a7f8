"""A case is a model, a plan and what the ranks do with them. It prints as the Python that makes it again."""

import itertools
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.differential.models import HEADS, STEMS, Blueprint
from tests.differential.parts.registry import FAMILIES


class Call(NamedTuple):
    """Data ranks take their own from each tuple, in turn."""

    rows: tuple[int, ...] = (3,)
    lengths: tuple[int, ...] = (5,)
    detours: tuple[bool, ...] = (False,)
    seeded: tuple[str, ...] = ("all",)  # the outputs that get a gradient: "all", "first" or "last"
    mode: str = "train"  # or "eval", or "no_grad"


class Round(NamedTuple):
    """Calls that are live together, and their backward."""

    calls: tuple[Call, ...] = (Call(),)
    backward: str = "together"  # or "in order", or "reversed"
    then: str = "accumulate"  # or "no_sync", which defers this backward's all-reduce; "step"; "zero"


class Case(NamedTuple):
    model: Blueprint
    world: int = 1
    plan: dict = {}  # noqa: RUF012
    rounds: tuple[Round, ...] = (Round(),)
    input_grad: bool = False
    example: bool = True
    placement: int = 0  # if not 0, the seed of a planner that keeps, recomputes and offloads at random

    @property
    def data_size(self):
        return self.world // (self.plan.get("tp", 1) * self.plan.get("cp", 1) * self.plan.get("pp", 1))


# By what they are meant to try: the world, and the degrees in it.
LAYOUTS = {
    "one rank": [(1, {})],
    "shard": [(2, {"shard": 2})],
    "replicas": [(2, {"shard": 1})],
    "tp": [(2, {"tp": 2})],
    "cp": [(2, {"cp": 2, "shard": 2}), (2, {"cp": 2, "shard": 1})],
    "pp": [(2, {"pp": 2})],
    "ep": [(2, {"ep": 2, "shard": 2}), (2, {"ep": 2, "shard": 1}), (2, {"ep": 2, "cp": 2, "shard": 2})],
    "three ranks": [(3, {"shard": 1} | {x: 3}) for x in ("shard", "tp", "cp", "pp", "ep")],
    "four ranks": [
        (4, {"shard": 2}),
        (4, {"shard": 4, "nodes": 2, "collectives": "hierarchical"}),
        *((4, {x: 2, "shard": shard}) for x in ("tp", "cp", "pp", "ep") for shard in (1, 2)),
        *((4, {"tp": 2, x: 2, "shard": shard}) for x in ("cp", "ep") for shard in (1, 2)),
        *((4, {"pp": 2, x: 2, "shard": shard}) for x, shard in (("tp", 1), ("cp", 1), ("cp", 2))),
        *((4, {x: 4}) for x in ("tp", "cp", "pp")),
    ],
}
MOST_ROWS, SPLITS = 6, ("column", "row", "none")
FROZEN = ("words.*", "project.*", "shared.*", "head.weight", "layers.0.*", "layers.1.*", "layers.*", "*.a.*")
_ONLY_DRAWING = settings(
    phases=[Phase.generate],
    database=None,
    deadline=None,
    derandomize=False,
    suppress_health_check=list(HealthCheck),
)


def one_of(*options):
    return st.sampled_from(options)


def some(strategy, least, most):
    return st.integers(least, most).flatmap(lambda n: st.tuples(*[strategy] * n))


@st.composite
def blueprints(draw, degrees, family):
    # A few families at a time: with all of them, nearly every model would have a part that mixes its rows.
    families = ["matrices", "attention", *draw(some(st.sampled_from(list(FAMILIES)), 2, 4))]
    names = st.sampled_from(families).flatmap(lambda family: st.sampled_from(FAMILIES[family]))
    steps = st.tuples(names, one_of(0, 0, 0, 1, 2), st.integers(0, 4))
    needed = ["experts" if "ep" in degrees else "matrices", *[family] * bool(family)]
    kinds = []
    for _ in range(draw(one_of(1, 2, 2))):
        kind = list(draw(some(steps, 1, 3)))
        for name in (draw(st.sampled_from(FAMILIES.get(x, [x]))) for x in needed):
            kind.insert(draw(st.integers(0, len(kind))), (name, 0, 1))
        kinds.append(tuple(kind))
    stages = degrees.get("pp", 1) * degrees.get("interleave", 1)
    count = max(stages, draw(st.integers(1, 4)))
    layers = tuple(draw(st.sampled_from(kinds)) for _ in range(count))
    is_reordered = draw(one_of(False, False, False, True))
    return Blueprint(
        layers,
        # That one leaves the main input unread, and so `cp` without the sequence that it looks for.
        stem=draw(st.sampled_from([x for x in STEMS if x != "as given" or "cp" not in degrees])),
        head=draw(st.sampled_from(list(HEADS))),
        order=(*draw(st.permutations(range(count))), draw(st.integers(0, 3))) if is_reordered else (),
        residual=draw(one_of(True, True, False)),
        frozen=draw(st.just(()) | some(st.sampled_from(FROZEN), 1, 3)),
    )


@st.composite
def plans(draw, degrees):
    options = {
        "recompute": ("auto", "none", "full", 1),
        "offload": ("auto", "none", "activations", "optimizer", "all"),
        "kernels": ("auto",) if "ep" in degrees else ("auto", "auto", "torch"),
        "offload_horizon": (2, 1, 3),
        "keep_gathered": ("auto", 0, 1),
        "prefetch": ("auto", 1, 2),
        "gradient_buffers": ("auto", 1, 2),
        "batch": (None, None, MOST_ROWS),
    }
    if "cp" in degrees:
        options["cp_attention"] = "auto", "gather"
    if "tp" in degrees and "ep" not in degrees:
        pins = ("layers.0", "layers.*", "layers.*.part0", "head", "project")
        options["split"] = None, *(draw(st.dictionaries(one_of(*pins), one_of(*SPLITS), max_size=2)),) * 2
    if "pp" in degrees:
        options |= {"microbatches": ("auto", "auto", "auto", "auto", 1, 2, 3), "interleave": (1, 1, 2)}
    chosen = {name: draw(st.sampled_from(values)) for name, values in options.items()}
    return degrees | {name: x for name, x in chosen.items() if x != options[name][0]}


@st.composite
def schedules(draw):
    # Each size of 1, mode and branch is one more trace, so most cases have none.
    least = draw(one_of(2, 2, 2, 1))
    modes = draw(one_of(("train",), ("train",), ("train", "eval", "no_grad")))
    detours = some(st.booleans(), 1, 2) if draw(one_of(False, False, True)) else st.just((False,))
    calls = st.builds(
        Call,
        rows=some(st.integers(least, MOST_ROWS), 1, 2),
        lengths=some(st.integers(least, 11), 1, 2),
        detours=detours,
        seeded=some(one_of("all", "all", "first", "last"), 1, 2),
        mode=st.sampled_from(modes),
    )
    backward, then = (
        one_of("together", "in order", "reversed"),
        one_of("accumulate", "no_sync", "step", "zero"),
    )
    return draw(some(st.builds(Round, some(calls, 1, 2), backward, then), 1, 3))


@st.composite
def cases(draw, layout, family):
    world, degrees = draw(st.sampled_from(LAYOUTS[layout]))
    plan = draw(plans(degrees))
    return Case(
        draw(blueprints(plan, family)),
        world,
        plan,
        draw(schedules()),
        input_grad=draw(one_of(False, False, True)),
        example=bool({*degrees} & {"tp", "cp", "ep", "pp"}) or draw(st.booleans()),
        placement=0 if "pp" in plan else draw(st.just(0) | st.integers(0, 99)),
    )


def drawn(layout, start=0, family=None):
    """Cases without end, which follow from the arguments. Each layer has `family`, or a part of that family.

    They come from many short runs. A long one mostly varies its earlier cases, which is too little news for
    what a case costs, and each run begins with the simplest case there is.
    """
    for number in itertools.count():
        found = []

        @seed(f"{layout} {family} {start} {number}")
        @settings(_ONLY_DRAWING, max_examples=8)
        @given(cases(layout, family))
        def collect(found, case):
            found.append(case)

        collect(found)
        yield from found[1:]
