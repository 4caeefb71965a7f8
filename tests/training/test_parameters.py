"""A compiled model's parameters look as they did, serve stock optimizers, and start from the right values."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parcomp
from tests.models import on_meta, tiny, tiny_config, tokens
from tests.oracle import ADAMW, Trial, compare, one_batch, weights, whole
from tests.ranks import on_ranks
from tests.training.plain_models import ConvNet, FewRows, Gpt, Mlp, build, call

slow = pytest.mark.slow


def outline(model):
    parameters = [(n, p.shape, p.ndim, p.numel(), p.requires_grad) for n, p in model.named_parameters()]
    return parameters, [(name, tensor.shape) for name, tensor in model.state_dict().items()]


@pytest.mark.parametrize("shard", [1, 2])
@on_ranks(2)
def test_names_shapes_order_and_ties_are_those_of_the_original(shard):
    model = tiny("qwen2", tie_word_embeddings=True)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    kind, before, values = type(model), outline(model), weights(model)
    parcomp.compile(model, parcomp.Plan(shard=shard))
    assert isinstance(model, kind)
    assert outline(model) == before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(isinstance(p, nn.Parameter) and type(p) is not nn.Parameter for p in model.parameters())
    assert all(torch.equal(weight, values[name]) for name, weight in weights(model).items())


def grouped(model):
    named = dict(model.named_parameters())
    decayed = [name for name, p in named.items() if p.ndim >= 2 and "places" not in name]
    rest = [p for name, p in named.items() if name not in decayed]
    groups = [
        {"params": [named[name] for name in decayed]},
        {"params": rest, "weight_decay": 0.0, "lr": 1e-3},
    ]
    return torch.optim.AdamW(groups, **ADAMW)


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        ("llama", {"tp": 2}),
        pytest.param("llama", {"shard": 2}, marks=slow),
        pytest.param("llama", {"shard": 1}, marks=slow),
        pytest.param("llama", {"cp": 2}, marks=slow),
        pytest.param("llama", {"pp": 2}, marks=slow),
        pytest.param("llama", {"shard": 2, "offload": "optimizer"}, marks=slow),
        pytest.param("mixtral", {"ep": 2}, marks=slow),
    ],
    ids=str,
)
@on_ranks(2)
def test_groups_by_ndim_and_by_name_are_the_originals_under_every_plan(family, plan):
    groups = []

    def make(model):
        def kind(name, parameter):
            return 0 if parameter.ndim < 2 else 1 if "embed" in name else 2

        named = [[x for x in model.named_parameters() if kind(*x) == n] for n in range(3)]
        options = {"weight_decay": 0.0}, {"lr": 1e-3}, {}
        optimizer = torch.optim.AdamW(
            [{"params": x} | own for x, own in zip(named, options, strict=True)], **ADAMW
        )
        groups.append([group["param_names"] for group in optimizer.param_groups])
        return optimizer

    trial = Trial(tiny(family), example=tokens(0) | {"num_items_in_batch": 1.0}, **plan)
    assert outline(trial.model) == outline(trial.oracle.model)
    trial.train(one_batch(tokens), optimizer=make)
    assert groups[0] == groups[1] and all(groups[0])


@pytest.mark.parametrize(("kind", "shard"), [(Gpt, 2), (FewRows, 2), (FewRows, 1)])
@on_ranks(2)
def test_stock_optimizers_match_and_keep_the_parameter_objects(kind, shard):
    trial = Trial(build(kind), shard=shard, keep_logits=True)
    objects = list(trial.model.parameters())
    for make in (
        grouped,
        lambda model: torch.optim.AdamW(model.parameters(), **ADAMW, foreach=True),
        lambda model: torch.optim.AdamW(model.parameters(), **ADAMW, fused=True),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1),
    ):
        optimizer = trial.train(call(kind), call(kind, 1), optimizer=make)
        trial.adopt_weights()
    assert all(a is b for a, b in zip(objects, trial.model.parameters(), strict=True))
    assert all(whole(optimizer.state[p]["momentum_buffer"]).shape == p.shape for p in objects)


@pytest.mark.parametrize("shard", [1, 2])
@on_ranks(2)
def test_ranks_with_different_weights_start_from_rank_zero(shard):
    trial = Trial(build(Mlp, seed=dist.get_rank()), twin=build(Mlp, seed=0), shard=shard)
    trial.check_weights()
    trial.check(call(Mlp))


def meta_weights(shard, seed):
    torch.manual_seed(dist.get_rank() + 10 * shard)  # which must not matter
    with torch.device("meta"):
        model = Gpt()
    return weights(parcomp.compile(model, parcomp.Plan(shard=shard), seed=seed))


def test_meta_model_depends_on_the_seed_and_not_on_the_plan(ranks):
    (expected,), (reseeded,) = ranks.run(1, meta_weights, 1, 5), ranks.run(1, meta_weights, 1, 6)
    assert not torch.equal(expected["blocks.0.qkv.weight"], reseeded["blocks.0.qkv.weight"])
    assert not torch.equal(expected["blocks.0.qkv.weight"], expected["blocks.1.qkv.weight"])
    for world, shard in [(4, 4), (4, 2), (3, 3), (2, 1), (2, 2)]:
        for got in ranks.run(world, meta_weights, shard, 5):
            compare(f"shard={shard} of {world}", got, expected, dict.fromkeys(expected, 0))


def check_initialised_like(model, normal):
    """Constants and buffers are equal; random weights have the same mean and spread, up to chance."""
    for (name, got), want in zip(weights(model).items(), normal.parameters(), strict=True):
        if want.std() == 0:
            assert torch.equal(got, want), name
        else:
            error = 6 * want.std() / want.numel() ** 0.5
            assert abs(got.std() - want.std()) < error, name
            assert abs(got.mean() - want.mean()) < 1.5 * error, name
            assert torch.equal(got == 0, want == 0), name  # such as the padding token's row
    buffers = dict(normal.named_buffers())
    compare("buffers", dict(model.named_buffers()), buffers, dict.fromkeys(buffers, 0))


def initialised_by_transformers(family, shard):
    from transformers import AutoModelForCausalLM

    model = parcomp.compile(on_meta(family, pad_token_id=0), parcomp.Plan(shard=shard), seed=1)
    check_initialised_like(model, AutoModelForCausalLM.from_config(tiny_config(family, pad_token_id=0)))
    return weights(model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_meta_transformers_model_gets_its_own_initialiser_and_buffers(ranks, family):
    sharded, _ = ranks.run(2, initialised_by_transformers, family, 2)
    (alone,) = ranks.run(1, initialised_by_transformers, family, 1)
    compare("weights", sharded, alone, dict.fromkeys(alone, 0))


@on_ranks(2)
def test_meta_batch_norm_gets_its_running_statistics():
    with torch.device("meta"):
        model = ConvNet()
    check_initialised_like(parcomp.compile(model, parcomp.Plan(shard=2), seed=1), ConvNet())


@pytest.mark.parametrize("name", ["temperature", "table"])
@on_ranks(2)
def test_meta_tensor_that_nothing_initialises_is_named(name):
    with torch.device("meta"):
        model = Mlp()
        if name == "temperature":
            model.temperature = nn.Parameter(torch.ones(3))
        else:
            model.register_buffer("table", torch.arange(3.0), persistent=False)
    with pytest.raises(parcomp.ParcompError, match=name):
        parcomp.compile(model, parcomp.Plan(shard=2), seed=1)
    assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())


@on_ranks(2)
def test_meta_initialisation_that_cannot_be_repeated_is_refused():
    import peft

    with torch.device("meta"):
        rescaled, mixed = Mlp(), Mlp()
        nn.init.zeros_(rescaled.head.weight)
    mixed.head = nn.Linear(16, 5)
    adapted = peft.get_peft_model(on_meta(), peft.IA3Config(target_modules=["q_proj"]))
    for model, cause in ((rescaled, r"head\.weight was written"), (mixed, "are not"), (adapted, "ia3_l")):
        with pytest.raises(parcomp.ParcompError, match=cause):
            parcomp.compile(model, parcomp.Plan(shard=2), seed=1)


@on_ranks(2)
def test_initialiser_that_fails_on_one_rank_fails_on_all():
    with torch.device("meta"):
        model = Mlp()
    model.reset_parameters = lambda: 1 / dist.get_rank()
    with pytest.raises((ZeroDivisionError, parcomp.ParcompError), match="by zero"):
        parcomp.compile(model, parcomp.Plan(shard=2), seed=1)
