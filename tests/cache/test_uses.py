"""What `compile` and `explain` keep beside their traces."""

from pathlib import Path

import torch
from torch import nn

import parcomp
from tests.training.watching import calls_to, traces


def test_generated_code_is_a_file_that_is_never_run(folder):
    def compiled():
        return parcomp.compile(nn.Linear(4, 4), parcomp.Plan(precision="fp32"), example=(torch.zeros(2, 4),))

    model = compiled()
    (path,) = (folder / "code").iterdir()
    assert path.read_text() == model.generated_code
    path.write_text("raise SystemExit")
    assert compiled().generated_code == path.read_text()

    with calls_to("parcomp.dispatch", "run") as run:
        model(torch.zeros(2, 4))
    assert Path(run.call_args.args[0].forward.__code__.co_filename) == path


def test_a_second_explain_neither_traces_nor_searches():
    def explained():
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
        with traces() as capture, calls_to("parcomp.planner.search", "search") as search:
            report = parcomp.explain(model, parcomp.Plan(nodes=2), example=(torch.zeros(8, 256),))
        return (report.plan, report.step_s, report.peak_bytes), (capture.call_count, search.call_count)

    (cold, work), (warm, no_work) = explained(), explained()
    assert cold == warm and all(work) and no_work == (0, 0)
