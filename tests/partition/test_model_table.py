"""Every model of docs/models.md matches one process, and its row there says what parcomp does with it.

`pytest tests/partition/test_model_table.py --slow --write-docs` writes the rows.
"""

import re

import pytest

from tests.oracle import Trial
from tests.ranks import ROOT
from tests.training.watching import percentage_split
from tests.zoo import ZOO

PAGE = ROOT / "docs" / "models.md"
COLUMNS = [{"shard": 2}, {"shard": 2, "tp": 2}, {"shard": 1, "tp": 4}]
IN_CI = ("GPT-2", "Mixtral")


def cell(name, plan):
    entry = ZOO[name]
    trial = Trial(entry.build(), example=entry.batch(0), **plan)

    def step(model, data_rank):
        loss = model(**entry.batch(2 + 2 * data_rank))["loss"]
        loss.backward()
        return loss.detach()

    trial.check(step)
    if "tp" not in plan:
        return "matches"
    code = trial.model.generated_code
    layers = re.findall(r"def layer(?:_\d+)?_forward.*?\n\n\n", code, re.DOTALL)
    collectives = max(len(re.findall(r"tp\.(all_gather|reduce_scatter|all_reduce)", text)) for text in layers)
    return f"matches; {int(percentage_split(trial.model))}% split, {collectives} collectives"


@pytest.mark.filterwarnings("ignore:parcomp runs this model's own")
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in IN_CI)) for x in ZOO])
@pytest.mark.parametrize(
    "column", [pytest.param(i, id=str(x), marks=[pytest.mark.slow] * (i != 1)) for i, x in enumerate(COLUMNS)]
)
def test_the_model_matches_one_process_as_the_docs_say(ranks, request, column, name):
    plan = COLUMNS[column]
    (found,) = set(ranks.run(plan["shard"] * plan.get("tp", 1), cell, name, plan))
    text = PAGE.read_text()
    row = re.search(rf"^\| {re.escape(name)} \|.*$", text, re.MULTILINE)[0]
    cells = [part.strip() for part in row.split("|")[2:-1]]
    if request.config.getoption("--write-docs"):
        cells[column] = found
        PAGE.write_text(text.replace(row, f"| {' | '.join([name, *cells])} |"))
    assert cells[column] == found
