"""The Trainer on NCCL ranks learns what the stock one does on a CPU, and resumes."""

import pytest
import torch

import parcomp
from tests.models import tiny
from tests.ranks import on_ranks
from tests.trainer.runs import check_same_run, launched, ours, stock, texts

pytestmark = pytest.mark.gpu


@on_ranks(2, pool="gpu_ranks")
def test_a_resumed_run_matches_the_stock_trainer(tmp_path):
    settings = {"use_cpu": not torch.cuda.is_available(), "save_strategy": "steps", "save_steps": 3}
    options = {"plan": parcomp.Plan(shard=2, precision="fp32"), "train_dataset": texts(16)}
    with launched():
        ours(tiny(), tmp_path, settings, **options).train()
        got = ours(tiny(), tmp_path / "again", settings, **options)
        got.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    with launched(alone=True):
        want = stock(tiny(), tmp_path / "stock", 2, train_dataset=texts(16))
        want.train()
    for trainer in (got, want):  # A resumed run's closing line averages its own steps alone.
        del trainer.state.log_history[-1]
    check_same_run(got, want)
