"""A search is repeated only when something that it depends on has changed."""

from dataclasses import replace

from torch import nn

from parcomp import Plan
from parcomp.cache.choices import remembered
from tests.cache.tracing import switched_off, traced


class Planner:
    """Its outcomes are a plan and that plan's time."""

    def __init__(self):
        self.searches, self.seconds = 0, 1.5

    def price(self, plan):
        return plan, [self.seconds]

    def best(self, model, asked, setting="p4d"):
        def search():
            self.searches += 1
            return self.price(replace(asked, shard=4, collectives="flat"))

        return remembered(traced(model).trace, asked, setting, search, self.price, lambda outcome: outcome)


def test_the_winner_is_priced_again_and_not_searched_for():
    planner, asked = Planner(), Plan(batch=2, split={"weight": "none"})
    assert planner.best(nn.Linear(4, 4), asked) == planner.best(nn.Linear(4, 4), asked)
    assert planner.searches == 1


def test_another_model_plan_machine_or_price_is_searched_anew():
    planner, model = Planner(), nn.Linear(4, 4)
    planner.best(model, Plan())
    planner.best(nn.Linear(4, 8), Plan())
    planner.best(model, Plan(batch=2))
    planner.best(model, Plan(), "p5")
    planner.seconds = 2.0
    planner.best(model, Plan())
    with switched_off():
        planner.best(model, Plan())
    assert planner.searches == 6
