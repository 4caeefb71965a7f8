"""What the compiler chooses: Megatron's scheme for a Llama layer, unless the plan pins something else."""

import networkx as nx
import pytest
import torch

import parcomp
from parcomp import PlanError
from parcomp.ir.exchanges import is_collective
from parcomp.ir.graph import packet
from parcomp.ir.launch import launches
from parcomp.ir.operators import ops
from parcomp.ir.schedule import Action, Phase
from tests.lowering import layer, lower
from tests.models import on_meta, ragged, tiny, tokens
from tests.oracle import Trial, one_batch
from tests.ranks import on_ranks
from tests.training.watching import collectives, live_bytes

ROWS, LENGTH, HIDDEN = 4, 64, 64


def measure(layers, tp):
    """The elements that one call sends, by pass and kind, and the bytes that forward keeps for backward."""
    model = parcomp.compile(tiny(layers=layers, num_key_value_heads=4), parcomp.Plan(shard=1, tp=tp))
    batch, sent = tokens(0, ROWS, LENGTH), {}

    def count(phase, run):
        with collectives("gather") as a, collectives("reduce_scatter") as b, collectives("all_reduce") as c:
            result = run()
        sent.update(
            {(phase, kind): sum(x.numel() for x in seen) for kind, seen in zip("gsr", (a, b, c), strict=True)}
        )
        return result

    model(**batch).loss.backward()
    before = live_bytes()
    loss = count("forward", lambda: model(**batch).loss)
    kept = live_bytes() - before
    count("backward", loss.backward)
    return sent, kept


def one_layer(ranks, tp):
    """What a second layer adds."""
    (sent_1, kept_1), (sent_2, kept_2) = (ranks.run(tp, measure, layers, tp)[0] for layers in (1, 2))
    return {key: sent_2[key] - sent_1[key] for key in sent_1}, kept_2 - kept_1


def test_a_llama_layer_sends_what_megatron_sends_and_keeps_a_share_of_the_memory(ranks):
    """With sequence parallelism Megatron gathers and reduce-scatters the residual stream twice in each pass,
    gathers both blocks' inputs again for their weight gradients, and sums the gradients of the two norms.
    """
    _, alone = one_layer(ranks, 1)
    sent, kept = one_layer(ranks, 4)
    stream, votes = ROWS * LENGTH * HIDDEN, 9  # Under any plan, ranks say which parameters they reached.
    assert [sent["forward", kind] for kind in "gsr"] == [2 * stream, 2 * stream, 0]
    assert [sent["backward", kind] for kind in "gsr"] == [4 * stream, 2 * stream, 2 * HIDDEN + votes]
    assert alone > 8 * stream * 4
    assert kept == pytest.approx(alone / 4, rel=0.002)


@pytest.fixture(scope="module")
def large():
    """Two layers of Llama-3-70B, at tp=16: two ranks for each KV head."""
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256}
    model = on_meta(hidden=8192, intermediate_size=28672, **sizes)
    return lower(model, keywords=tokens(0, length=32), tp=16, rank=5, precision="bf16")


def test_the_choice_is_the_same_at_full_size(large):
    shapes = {slot.name.split(".")[-2]: slot.shape for _, _, slot in large.program.storage.slots()}
    assert shapes == {
        **dict.fromkeys(("embed_tokens", "lm_head"), (8016, 8192)),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "norm"), (8192,)),
        "q_proj": (512, 8192),
        "k_proj": (128, 8192),
        "v_proj": (128, 8192),
        "o_proj": (8192, 512),
        "gate_proj": (1792, 8192),
        "up_proj": (1792, 8192),
        "down_proj": (8192, 1792),
    }
    assert [packet(x) for x in layer(large).forward if is_collective(x)] == [
        ops.all_gather,
        ops.reduce_scatter,
    ] * 2


def test_backwards_collectives_run_beside_gemms_in_the_schedule(large):
    calls = launches(layer(large), layer(large).backward)
    tasks = [
        task for task in large.tasks if task.phase is Phase.BACKWARD and task.subject == 1 and task.calls
    ]
    beside = []
    for exchange in (task for task in tasks if task.action is Action.EXCHANGE):
        ordered = {exchange, *nx.ancestors(large.dag, exchange), *nx.descendants(large.dag, exchange)}
        free = [calls[i].kernel for task in tasks if task not in ordered for i in task.calls]
        beside.append((calls[exchange.calls[0]].kernel, *free))
    block = [("all_gather",), ("all_gather", "linear_input_grad"), ("reduce_scatter", "linear_weight_grad")]
    assert beside == block * 2


def split_dims(model):
    parts = {name.removeprefix("model.").removesuffix(".weight"): p for name, p in model.named_parameters()}
    return {
        name: next((dim for dim, n in enumerate(p.ownership.boxes[0].sizes) if n < p.shape[dim]), None)
        for name, p in parts.items()
    }


@on_ranks(2)
def test_pins_fix_and_forbid_splits_by_module_name():
    pins = {"*.mlp": "none", "model.layers.1.mlp": "row", "*.0.self_attn.o_proj": "column", "lm_head": "none"}
    trial = Trial(tiny(), tp=2, split=pins | {"model.embed_tokens": "column"})
    trial.check(one_batch(ragged))
    dims = split_dims(trial.model)
    assert [dims[f"layers.{i}.mlp.{name}_proj"] for i in (0, 1) for name in ("gate", "down")] == [
        None,
        None,
        1,
        1,
    ]
    assert [dims[f"layers.{i}.self_attn.o_proj"] for i in (0, 1)] == [0, 1]
    assert (dims["embed_tokens"], dims["lm_head"]) == (1, None)
    assert (
        "replicated, as the plan's split asks: model.layers.0.mlp.gate_proj.weight"
        in trial.model.generated_code
    )


@on_ranks(2)
def test_attention_with_too_few_heads_can_be_kept_whole():
    model = tiny(layers=1, num_attention_heads=1, num_key_value_heads=1)
    trial = Trial(model, tp=2, split={"*.self_attn": "none"})
    trial.check(one_batch(ragged))
    assert split_dims(trial.model)["layers.0.mlp.up_proj"] == 0


def test_a_pin_that_cannot_hold_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.Linear(3, 8))
    with pytest.raises(PlanError, match=r"'column' in '0'.* Use 'none' or 'row'"):
        lower(model, torch.zeros(5, 8), tp=4, split={"0": "column"})
    storage = lower(model, torch.zeros(5, 8), tp=4, split={"0": "row"}).program.storage
    assert storage.units[0].trained.slots[0].shape == (3, 2)


class Indirect(torch.nn.Module):
    """It reads one module's weight itself, and flattens the tokens around another."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 64), torch.nn.Linear(64, 16, bias=False)

    def forward(self, x):
        wide = self.up(x.flatten(0, 1)).view(*x.shape[:2], -1)
        return x + torch.nn.functional.linear(wide.tanh(), self.down.weight)


@pytest.mark.parametrize(
    ("split", "dims"),
    [
        (None, [0, 1]),
        ({"0.up": "none", "0.down": "none"}, [None, None]),
        ({"0": "column", "0.up": "row"}, [1, 0]),
    ],
)
def test_a_pin_follows_its_modules_weights(split, dims):
    storage = lower(torch.nn.Sequential(Indirect()), torch.zeros(4, 6, 16), tp=2, split=split).program.storage
    assert [slot.split and slot.split.dim for _, _, slot in storage.slots() if len(slot.shape) == 2] == dims


def test_pins_that_want_a_tied_weight_in_two_ways_are_refused():
    model = torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.Linear(16, 32, bias=False))
    model[1].weight = model[0].weight
    with pytest.raises(PlanError, match="another use of weight needs it otherwise"):
        lower(model, torch.zeros(4, 6, dtype=torch.long), tp=2, split={"0": "column", "1": "column"})
