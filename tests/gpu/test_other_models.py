"""On one GPU: experts, LoRA and plain modules."""

from importlib.util import find_spec

import pytest

from tests.models import ragged, tiny, tokens, with_lora
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks
from tests.training.plain_models import ConvNet, Gpt, InPlace, Mlp, RunningBuffers, build, call

pytestmark = pytest.mark.gpu


@on_ranks(1, pool="gpu_ranks")
def test_mixtral_matches_in_fp32():
    Trial(tiny("mixtral"), precision="fp32").train(one_batch(ragged))


@on_ranks(1, pool="gpu_ranks")
def test_experts_match_in_bf16():
    # Every token goes to every expert, so that rounding cannot change a token's route.
    Trial(tiny("qwen3_moe", num_experts_per_tok=4), precision="bf16").check_in_bf16(
        one_batch(tokens, length=32)
    )


@pytest.mark.skipif(not find_spec("peft"), reason="needs peft")
@on_ranks(1, pool="gpu_ranks")
def test_lora_matches_in_bf16():
    Trial(with_lora(tiny()), precision="bf16", recompute="full").check_in_bf16(one_batch(tokens, length=32))


@pytest.mark.parametrize("kind", [Gpt, Mlp, ConvNet, InPlace, RunningBuffers])
@on_ranks(1, pool="gpu_ranks")
def test_plain_module_matches_on_inputs_from_the_host(kind):
    Trial(build(kind), precision="fp32", recompute="full", keep_logits=True).train(call(kind), call(kind, 1))
