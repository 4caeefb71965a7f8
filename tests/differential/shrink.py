"""Makes a failing case smaller. Hypothesis's own shrinker needs hundreds of tries, and each takes seconds."""

from tests.differential.cases import Call, Case, Round
from tests.differential.models import Blueprint

DEGREES = ("shard", "tp", "cp", "ep", "pp", "nodes", "collectives")


def shrink(case, fails):
    """Takes each simplification with which `fails` still holds. One that did not help is not tried again."""
    tried = set()
    while True:
        for change, smaller in simpler(case):
            if smaller != case and change not in tried:
                if fails(smaller):
                    case = smaller
                    break
                tried.add(change)
        else:
            return case


def simpler(case):
    """Pairs of a change and the case after it, with those that gain the most first."""
    model, rounds = case.model, case.rounds
    yield "one rank", case._replace(world=1, plan=without(case.plan, *DEGREES, "microbatches", "interleave"))
    yield "one plain call", case._replace(rounds=(Round(),))
    yield (
        "degrees alone",
        case._replace(plan={x: n for x, n in case.plan.items() if x in DEGREES}, placement=0),
    )
    yield "layers alone", case._replace(model=Blueprint(model.layers))
    for index, round in enumerate(rounds):
        yield ("only", round), case._replace(rounds=(round,))
        for call in round.calls:
            yield ("only", call), case._replace(rounds=(Round((call,)),))
            for field, default in Call._field_defaults.items():
                calls = tuple(x._replace(**{field: default}) for x in round.calls)
                yield (
                    (field, index),
                    case._replace(rounds=swapped(rounds, index, round._replace(calls=calls))),
                )
    for index in reversed(range(len(model.layers)) if len(model.layers) > 1 else ()):
        layers = swapped(model.layers, index)
        yield ("layers", layers), case._replace(model=model._replace(layers=layers))
    for step in dict.fromkeys(step for layer in model.layers for step in layer):
        for new in ((), (("linear", 0, 0),)):
            layers = tuple(
                tuple(y for x in layer for y in (new if x == step else [x])) for layer in model.layers
            )
            yield (step, new), case._replace(model=model._replace(layers=layers))
    for field, default in Blueprint._field_defaults.items():
        yield field, case._replace(model=model._replace(**{field: default}))
    for field in (x for x in case.plan if x not in DEGREES):
        yield field, case._replace(plan=without(case.plan, field))
    for field in ("input_grad", "example", "placement"):
        yield field, case._replace(**{field: Case._field_defaults[field]})


def without(plan, *fields):
    return {name: x for name, x in plan.items() if name not in fields}


def swapped(items, index, *new):
    return *items[:index], *new, *items[index + 1 :]
