"""fp8 training: exactly the emulation's on a plain model, and within its error on language models."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from torch import nn

import parcomp
from parcomp import executables, kernels
from parcomp.ir.program import Placement
from parcomp.passes import place
from parcomp.runtime.fp8 import Surveyor
from tests.fp8.yardstick import check_in_fp8, emulated_gradients, in_fp8
from tests.models import padded, ragged, randomise, tiny, tokens, with_lora
from tests.oracle import ADAMW, Mismatch, Trial, clip_and_step, compare, gradients, one_batch
from tests.ranks import on_ranks
from tests.runtime.graphs import replaying
from tests.runtime.small import offloading_everything, small_pieces
from tests.training.watching import collectives

slow = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = nn.Linear(32, inner), nn.Linear(inner, 32, bias=False)

    def forward(self, x):
        y = self.down(self.up(x).relu())
        return x - y if self.up.out_features % 16 else x + y  # A GEMM in bf16 would add before it rounds.


class Plain(nn.Module):
    """Nothing in it is fused, so it rounds wherever the emulation does."""

    def __init__(self, inners=(48, 48)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList(map(Block, inners)), nn.Linear(32, 16)
        self.order = range(len(inners))
        randomise(self)

    def forward(self, x):
        x = x.to(self.head.weight.dtype)
        for index in self.order:
            x = self.blocks[index](x)
        return self.head(x)


def plain_step(rows):
    def step(model, data_rank):
        x = torch.randn(rows + data_rank, 32, generator=torch.Generator().manual_seed(data_rank))
        model(x).float().square().sum().backward()

    return step


def check_exactly(trial, step):
    """The emulation leaves the gradients of other weights in bf16."""
    trial.zero_grad()
    step(trial.model, trial.rank)
    got = gradients(trial.model)
    trial.adopt_weights()
    want = emulated_gradients(trial, step)
    shares = {name: 1e-5 if name in in_fp8(trial.model) else 2**-7 for name in want}
    compare("gradients", got, want, {name: shares[name] * want[name].norm().item() for name in want})


@pytest.fixture(scope="module")
def plain():
    return Trial(Plain(), example=(torch.zeros(5, 32),), precision="fp8")


@pytest.mark.parametrize("rows", [2, 16, 37])
def test_a_plain_model_gets_the_emulations_gradients(plain, rows):
    assert in_fp8(plain.model) == {f"blocks.{i}.{x}.weight" for i in range(2) for x in ("up", "down")}
    check_exactly(plain, plain_step(rows))


def test_no_rows_and_all_zeros_give_finite_gradients(plain):
    for x in (torch.zeros(0, 32), torch.zeros(3, 32)):
        plain.zero_grad()
        (0 * plain.model(x)).sum().backward()
        assert not any(gradient.any() for gradient in gradients(plain.model).values())


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_what_is_not_finite_stays_so(plain, bad):
    x = torch.ones(3, 32)
    plain.zero_grad()
    plain.model(x).backward(torch.ones(3, 16).index_fill(1, torch.tensor(3), bad))
    assert not any(gradients(plain.model)[name].isfinite().all() for name in in_fp8(plain.model))


@on_ranks(2)
def test_scales_follow_every_change_of_a_weight_on_any_rank():
    trial = Trial(Plain(), example=(torch.zeros(5, 32),), precision="fp8", shard=2)
    step, weight = plain_step(7), trial.model.blocks[0].up.weight
    check_exactly(trial, step)
    stale = trial.model.forward._shards.surveyor.survey()
    weight.local.data.mul_(40.0 if trial.rank == 0 else 1.0)  # No version counter sees this.
    check_exactly(trial, step)
    with mock.patch.object(Surveyor, "survey", lambda _: stale), pytest.raises(Mismatch):
        check_exactly(trial, step)
    weight.local.data[:1] = torch.nan if trial.rank == 0 else 0.0
    assert trial.model(torch.ones(2, 32)).isnan().all()


@on_ranks(2)
def test_ranks_that_would_gather_in_different_formats_all_get_a_plan_error():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    example = (torch.zeros(5, 32, dtype=torch.bfloat16),) if torch.distributed.get_rank() else None
    with pytest.raises(parcomp.PlanError, match="gathered in fp8"):
        parcomp.compile(model, parcomp.Plan(precision="fp8", shard=2), example=example)


@pytest.mark.parametrize("example", [(torch.zeros(5, 32),), None])
def test_a_layer_that_does_not_qualify_stays_in_bf16(example):
    model = Plain((48, 40))
    for parameter in model.parameters():  # Without an example, a weight is rounded to bf16 on its way to fp8.
        parameter.data = parameter.data.bfloat16().float()
    trial = Trial(model, example=example, precision="fp8")
    assert in_fp8(trial.model) == {"blocks.0.up.weight", "blocks.0.down.weight"}
    check_exactly(trial, plain_step(9))
    assert ("matrices" in trial.model.generated_code) == (example is not None)
    assert (
        "Left in bf16, since its shape, [40, 32], is not in multiples of 16: up."
        in trial.model.generated_code
    )


def test_a_model_with_nothing_for_fp8_is_warned_of():
    with pytest.warns(UserWarning, match="no matrix of this model qualifies"):
        parcomp.compile(Plain((40,)), parcomp.Plan(precision="fp8"))


@slow
@on_ranks(2)
def test_a_weight_that_layers_share_gets_all_its_gradients():
    model = Plain()
    model.blocks[1].up.weight, model.order = model.blocks[0].up.weight, (0, 1, 1, 0)
    trial = Trial(model, example=(torch.zeros(5, 32),), precision="fp8", shard=2)
    check_in_fp8(trial, plain_step(9))


@slow
def test_layers_that_run_as_graphs_see_each_calls_scales():
    with replaying() as seen:
        trial = Trial(tiny(), precision="fp8")
        for seed in range(4):
            check_in_fp8(trial, one_batch(tokens, seed))
            trial.model.model.layers[0].mlp.down_proj.weight.local.data.mul_(2.0)
    assert seen and all(seen)


def test_a_later_signature_may_read_a_gathered_weight_in_another_way():
    class Peeking(Plain):
        def forward(self, x, peek=False):
            return self.blocks[0].up.weight.t() * 2 if peek else super().forward(x)

    x = torch.zeros(5, 32)
    trial = Trial(Peeking(), example=(x,), precision="fp8")
    got, want = trial.model(x, peek=True), trial.oracle.model(x, peek=True)
    got.sum().backward()
    torch.testing.assert_close(got.float(), want, rtol=2**-4, atol=1e-5)
    assert (gradients(trial.model)["blocks.0.up.weight"] == 2).all()


@pytest.fixture(scope="module")
def llama():
    return Trial(tiny(), precision="fp8")


def test_llama_is_within_the_emulations_error(llama):
    check_in_fp8(llama, one_batch(ragged))
    for fused in (
        "rms_norm_to_fp8",
        "gated_to_fp8",
        "gated_backward_to_fp8_and_output",
        "split_rotary_backward_to_fp8",
    ):
        assert f"kernels.{fused}(" in llama.model.generated_code
    assert "kernels.linear(" not in llama.model.generated_code


def doubled(name, position):
    real = getattr(kernels, name)
    return lambda *args, **kwargs: real(*args[:position], 2 * args[position], *args[position + 1 :], **kwargs)


FAULTS = {
    "fp8_linear": doubled("fp8_linear", 3),
    "fp8_linear_input_grad": doubled("fp8_linear_input_grad", 1),
    "fp8_linear_weight_grad": doubled("fp8_linear_weight_grad", 3),
    "fp8_transpose": lambda weight: weight.view(weight.shape[::-1]),
    "gated_backward_fp8_scale": lambda *_, **__: torch.tensor(2.0**-30),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_bounds_expose_a_planted_fault(llama, name):
    with mock.patch.object(kernels, name, FAULTS[name]), pytest.raises(Mismatch):
        check_in_fp8(llama, one_batch(ragged))


def gradients_under(ranks_of_data, context=contextlib.nullcontext, **plan):
    """The mean over so many batches, which the data ranks share out."""
    with context(), small_pieces():
        model = parcomp.compile(tiny("qwen2", layers=3), parcomp.Plan(precision="fp8", **plan))
        own = range(model.data_rank, ranks_of_data, model.data_size)
        for seed in own:
            (model(**ragged(seed)).loss / len(own)).backward()
    return gradients(model)


@pytest.fixture(scope="module")
def on_one_rank(ranks):
    return ranks.run(1, gradients_under, 4, recompute="none")[0]


@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (4, {"shard": 4, "nodes": 2, "collectives": "hierarchical", "offload": "all", "recompute": "full"}),
        pytest.param(4, {"shard": 2, "keep_gathered": 1}, marks=slow),
        pytest.param(2, {"shard": 1, "context": offloading_everything}, marks=slow),
        pytest.param(2, {"shard": 2, "prefetch": 2, "recompute": 1}, marks=slow),
    ],
)
def test_any_sharding_and_placement_gives_one_ranks_gradients(ranks, on_one_rank, world, plan):
    for got in ranks.run(world, gradients_under, 4, **plan):
        compare(
            "gradients", got, on_one_rank, {name: 1e-6 * x.norm().item() for name, x in on_one_rank.items()}
        )


@slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_whatever_is_kept_recomputed_or_offloaded_the_bits_are_the_same(family):
    apply, chance, seen = place.apply_placements, random.Random(0), {}

    def at_random(segment, placements):
        free = (x for x, p in placements.items() if p is Placement.KEEP and segment.name == "layer")
        return apply(segment, placements | {x: chance.choice(list(Placement)) for x in free})

    with (
        mock.patch.object(place, "apply_placements", at_random),
        mock.patch.object(executables.Executables, "at", lambda self, *_, **__: self._build(())),
    ):
        model = parcomp.compile(tiny(family), parcomp.Plan(precision="fp8", recompute="none"))
        for _ in range(12):
            model.zero_grad()
            model(**tokens(0)).loss.backward()
            seen[model.generated_code] = gradients(model)
    first, *others = seen.values()
    assert len(others) > 8
    for found in others:
        compare("gradients", found, first, dict.fromkeys(first, 0.0))


@slow
@on_ranks(2)
def test_layers_are_gathered_in_one_byte_an_element_whatever_the_call():
    model = parcomp.compile(tiny(), parcomp.Plan(precision="fp8", shard=2))
    batch = padded(0, "left") if model.data_rank else tokens(0, rows=2, length=5)
    with collectives("gather") as gathered, collectives("all_reduce") as reduced:
        model(**batch).loss.backward()
    layer = model.forward._shards.storage.units[1].trained.size
    assert [(x.dtype, len(x)) for x in gathered if x.dtype != torch.bfloat16] == [(torch.uint8, layer)] * 4
    assert [x.dtype for x in reduced].count(torch.int32) == 1


@pytest.mark.parametrize(
    ("world", "family", "options", "plan"),
    [
        pytest.param(2, "llama", {}, {"tp": 2}, marks=slow),
        pytest.param(4, "qwen2", {"tie_word_embeddings": True}, {"tp": 2, "shard": 2}, marks=slow),
        pytest.param(4, "llama", {"intermediate_size": 128}, {"tp": 4, "recompute": "full"}, marks=slow),
        pytest.param(2, "gpt2", {}, {"shard": 2, "reduce": "bf16"}, marks=slow),
        pytest.param(2, "gpt2", {}, {"tp": 2}, marks=slow),
        pytest.param(2, "llama", {}, {"cp": 2}, marks=slow),
        pytest.param(3, "llama", {}, {"cp": 3}, marks=slow),
        pytest.param(2, "gemma2", {}, {"shard": 2, "recompute": "full"}, marks=slow),
        pytest.param(2, "qwen3", {"intermediate_size": 100}, {"shard": 2}, marks=slow),
        pytest.param(2, "phi3", {}, {"shard": 2, "offload": "optimizer"}, marks=slow),
    ],
)
@on_ranks()
def test_families_are_within_the_emulations_error_after_a_step(world, family, options, plan):
    trial = Trial(tiny(family, **options), precision="fp8", **plan)
    optimizer = torch.optim.AdamW(trial.model.parameters(), **ADAMW)
    for seed in range(2):
        check_in_fp8(trial, one_batch(ragged, seed))
        clip_and_step(trial.model, optimizer)
    assert (
        "fp8_linear_weight_grad" in trial.model.generated_code
        and "from_fp8" not in trial.model.generated_code
    )


@slow
@pytest.mark.parametrize("plan", [{"shard": 1}, {"shard": 2, "offload": "optimizer"}])
@on_ranks(2)
def test_frozen_weights_are_in_fp8_beside_their_adapters(plan):
    trial = Trial(with_lora(tiny()), precision="fp8", **plan)
    check_in_fp8(trial, one_batch(ragged))
    assert "frozen.matrices" in trial.model.generated_code
    assert "fp8_linear_weight_grad" not in trial.model.generated_code
