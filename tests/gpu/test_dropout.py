"""On a GPU, recomputation replays dropout, including the masks that fused attention draws for itself."""

import pytest

import parcomp
from tests.models import tiny
from tests.oracle import compare, norm
from tests.ranks import on_ranks
from tests.training.test_dropout import GPT2_DROPOUT, check_backward_uses_the_masks_of_forward, seeded_steps

pytestmark = pytest.mark.gpu


@on_ranks(2, pool="gpu_ranks")
def test_backward_uses_the_masks_of_forward():
    check_backward_uses_the_masks_of_forward(shard=2, precision="fp32", recompute="full")


@pytest.mark.parametrize(
    ("family", "options", "precision"),
    [
        ("gpt2", GPT2_DROPOUT, "fp32"),
        ("gpt2", GPT2_DROPOUT, "bf16"),
        ("llama", {"attention_dropout": 0.3}, "bf16"),
    ],
)
@on_ranks(1, pool="gpu_ranks")
def test_recompute_replays_dropout(family, options, precision):
    keeping, recomputing = (
        parcomp.compile(tiny(family, **options), parcomp.Plan(precision=precision, recompute=recompute))
        for recompute in ("none", "full")
    )
    (_, want), (_, got), (_, reseeded) = (
        seeded_steps(keeping, 1),
        seeded_steps(recomputing, 1),
        seeded_steps(keeping, 2),
    )
    # In bf16, sums in another order move a gradient by a few last places; other masks, by far more.
    allowed = (
        {name: 4 * 2**-8 * norm(gradient) for name, gradient in want.items()} if precision == "bf16" else None
    )
    compare("gradients", got, want, allowed)
    with pytest.raises(AssertionError):
        compare("gradients", reseeded, want, allowed)
