"""Whatever the planner keeps, recomputes or offloads, the gradients are the unmodified model's."""

import re
from unittest import mock

import pytest
import torch

import parcomp
from tests.models import padded, ragged, tiny, tokens
from tests.oracle import Trial, compare_gradients, one_batch, two_live_calls
from tests.planner.chance import at_random
from tests.ranks import on_ranks
from tests.training.test_dropout import GPT2_DROPOUT, seeded_steps
from tests.training.watching import from_every_rank, traces

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("world", "family", "plan"),
    [
        (2, "llama", {"shard": 2, "prefetch": 2, "gradient_buffers": 1}),
        (2, "qwen3", {"tp": 2, "offload_horizon": 1}),
        pytest.param(4, "gpt2", {"tp": 2, "shard": 2, "keep_gathered": 2}, marks=slow),
        pytest.param(2, "mixtral", {"shard": 2, "offload_horizon": 3}, marks=slow),
        pytest.param(1, "gemma2", {"kernels": "torch"}, marks=slow),
    ],
)
@on_ranks()
def test_any_placement_gives_the_same_gradients(world, family, plan):
    with mock.patch("parcomp.executables.place", at_random):
        trial = Trial(tiny(family, layers=3), memory="1GiB", recompute="none", **plan)
        codes = set()
        for length in range(9, 15):
            trial.check(one_batch(tokens, length, length=length))
            codes.add(trial.model.generated_code)
        trial.check(two_live_calls(lambda rank: [ragged(rank), ragged(rank + 2)]))
    assert len(codes) == 6 and all("host.offload" in code and "recomputed" in code for code in codes)


@on_ranks(1)
def test_any_placement_replays_dropout():
    model = tiny("gpt2", **GPT2_DROPOUT)
    _, expected = seeded_steps(parcomp.compile(model, parcomp.Plan(recompute="none")), 1)
    with mock.patch("parcomp.executables.place", at_random):
        model = parcomp.compile(tiny("gpt2", **GPT2_DROPOUT), parcomp.Plan(memory="1GiB"))
        compare_gradients(seeded_steps(model, 1)[1], expected)
    assert "host.offload" in model.generated_code


@on_ranks(2)
def test_each_size_of_call_gets_its_own_placement_from_one_trace():
    trial = Trial(tiny(layers=4), shard=2, memory="3.5MiB")
    recomputed = []
    with traces() as capture:
        for length in (8, 96, 8):
            trial.check(one_batch(tokens, rows=4, length=length))
            recomputed.append(trial.model.generated_code.count("recomputed"))
        assert capture.call_count == 1
    assert recomputed[0] == recomputed[2] < recomputed[1]
    with pytest.raises(
        parcomp.PlanError, match=r"batch=4, seq=2048 does not fit.* over its memory of 3.5 MiB"
    ):
        trial.model(**tokens(0, rows=4, length=2048), num_items_in_batch=1)
    trial.check(one_batch(tokens))


@slow
@on_ranks(3)
def test_tensor_parallel_ranks_with_uneven_parts_place_alike():
    for budget in ("1.9MiB", "2.1MiB", "2.3MiB"):
        trial = Trial(tiny(layers=4, intermediate_size=100), tp=3, memory=budget)
        trial.check(one_batch(padded, where="left", rows=5, length=101))
        assert len(set(re.findall(r"def (layer\w*)_forward", trial.model.generated_code))) > 1


@on_ranks(2)
def test_rank_0_chooses_for_all():
    """Its example is large enough to need sharding, and the other rank's is not."""
    example = tokens(0, rows=8, length=96) if torch.distributed.get_rank() == 0 else tokens(0, 2, 4)
    trial = Trial(tiny(layers=4), example=example, memory="4.5MiB")
    assert from_every_rank(trial.model.plan) == [trial.model.plan] * 2 and trial.model.plan.shard == 2
    trial.check(one_batch(tokens))


@on_ranks(2)
def test_global_tokens_makes_the_planner_split_a_row_between_ranks():
    trial = Trial(tiny(), tp="auto", chosen_tp=2, seq_len=16, global_tokens=16)
    plan = trial.model.plan
    assert (plan.tp, plan.shard, plan.batch, plan.accumulate, trial.model.data_size) == (2, 1, 1, 1, 1)
    trial.check(one_batch(tokens, rows=1, length=16))


@on_ranks(2)
def test_a_plan_that_cannot_fit_is_refused_on_every_rank_with_one_that_does():
    model, asked = tiny(), {"shard": 1, "batch": 2, "seq_len": 16, "memory": "1.2MiB"}
    with pytest.raises(parcomp.PlanError, match=r"KiB over its memory of 1.2 MiB.* fits is shard=2;"):
        parcomp.compile(model, parcomp.Plan(**asked))
    Trial(model, **asked | {"shard": 2}).check(one_batch(tokens, rows=2))


@on_ranks(1)
def test_a_dump_folder_gets_the_pictures_of_what_ran(tmp_path):
    with mock.patch.dict("os.environ", PARCOMP_DUMP_DIR=str(tmp_path / "dump")):
        model = parcomp.compile(tiny(), parcomp.Plan())
    files = {file.suffix: file for file in (tmp_path / "dump").iterdir()}
    assert sorted(files) == [".dot", ".html", ".json", ".py"]
    assert files[".py"].read_text() == model.generated_code


@on_ranks(1)
def test_a_model_in_eval_mode_is_planned_for_training():
    """As from_pretrained leaves it. Its logits would not fit, and a training call does not build them."""
    model = tiny(vocab_size=4096, hidden=16, layers=1).eval()
    trial = Trial(model, batch=4, seq_len=128, memory="10MiB")
    assert not any(module.training for module in model.modules())
    with pytest.raises(parcomp.PlanError, match="does not fit"):
        model(**tokens(0, rows=4, length=128))
    for each in trial.models:
        each.train()
    trial.check(one_batch(tokens, rows=4, length=128))


@on_ranks(1)
def test_a_call_that_finds_gradients_leaves_room_for_them():
    trial = Trial(tiny(layers=4), offload="none", memory="4.6MiB")
    codes = []
    for _ in range(2):
        trial.run(one_batch(tokens, rows=4, length=64))
        codes.append(trial.model.generated_code)
    trial.check_gradients()
    assert codes[0] != codes[1]
