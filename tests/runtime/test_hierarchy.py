"""Hierarchical collectives, with several nodes on one machine."""

import contextlib
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import parcomp
from parcomp.measure.wire import fake_world
from parcomp.runtime import collectives
from parcomp.runtime.mesh import build_mesh, join_world
from parcomp.runtime.routes import route_of
from tests.gpu.races import two_steps
from tests.models import tiny
from tests.oracle import Trial, compare, weights
from tests.ranks import ROOT, clean_environment, on_ranks
from tests.runtime.small import small_pieces, twice
from tests.training.plain_models import Gpt, Mlp, build, call

slow = pytest.mark.slow


def hierarchical(nodes, shard=4, **plan):
    return {"collectives": "hierarchical", "nodes": nodes, "shard": shard, **plan}


@contextlib.contextmanager
def recording():
    """Yields the gathers and reductions as (larger tensor, smaller, ranks), and names any other write."""
    seen = []

    def record(*args):
        *tensors, group = args
        seen.append((*sorted(tensors, key=len, reverse=True), dist.get_process_group_ranks(group)))

    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.is_view, f"{op} is no view"
            return op(*args, **kwargs or {})

    with mock.patch.multiple(collectives, all_gather=record, reduce_scatter_mean=record), Writes():
        yield seen


def is_in_place(whole, part, ranks):
    return part.data_ptr() == whole.data_ptr() + ranks.index(dist.get_rank()) * part.nbytes


@on_ranks(4)
@small_pieces()
def test_both_levels_run_on_the_buffer_itself_in_their_groups_and_nothing_is_copied():
    route = route_of(build_mesh(join_world(), parcomp.Plan(**hierarchical(2, shard=4))))
    rank, whole = dist.get_rank(), torch.empty(512)
    inside, across = [[0, 1], [2, 3]][rank // 2], [[0, 2], [1, 3]][rank % 2]
    with recording() as gathers:
        route.gather(whole, route.pieces(whole))
    with recording() as reductions:
        route.reduce(route.landing(whole), whole)
    assert [(len(x), ranks) for x, _, ranks in gathers] == [(64, across), (128, inside)] * 4
    assert [(len(x), ranks) for x, _, ranks in reductions] == [(128, inside)] * 4 + [(64, across)] * 4
    assert all(is_in_place(*x) for x in gathers + reductions[:5])
    assert all(
        x.untyped_storage() is whole.untyped_storage() for *pair, _ in gathers + reductions for x in pair
    )


@pytest.mark.parametrize(
    ("world", "nodes"), [(4, 2), *(pytest.param(*x, marks=slow) for x in [(6, 2), (6, 3), (8, 2), (8, 4)])]
)
@on_ranks()
@small_pieces()
def test_a_rank_reduces_the_slice_that_it_gives_to_a_gather_for_any_number_of_stages(world, nodes):
    route = route_of(build_mesh(join_world(), parcomp.Plan(**hierarchical(nodes, shard=world))))
    for size, stages in ((8 * world, 1), (16 * world, 2), (96 * world, 4)):
        want, whole = torch.arange(size, dtype=torch.float32), torch.empty(size)
        assert route.stages(size) == stages
        route.gather(whole, route.pieces(want))
        assert torch.equal(whole, want)
        whole += world * size * dist.get_rank()
        route.reduce(mean := route.landing(whole), whole)
        assert torch.equal(mean, torch.cat(route.pieces(want)) + world * size * (world - 1) / 2)


@on_ranks(4)
@small_pieces()
def test_training_matches_one_process():
    model = build(Gpt)
    model.blocks[1].qkv.requires_grad_(False)
    trial = Trial(model, keep_logits=True, **hierarchical(2))
    assert model.forward._shards.mesh.in_node_group is not None
    trial.train(twice(Gpt), call(Gpt, 2))


@slow
@pytest.mark.parametrize(
    ("world", "plan"),
    [
        (6, hierarchical(2, shard=6)),
        (6, hierarchical(3, shard=6, offload="optimizer")),
        (8, hierarchical(4, shard=4)),
        (8, hierarchical(2, shard=4, tp=2)),
        (8, hierarchical(2, shard=4, tp=2, offload="optimizer")),
    ],
)
@on_ranks()
@small_pieces()
def test_a_language_model_trains_with_replicas_or_tensor_parallelism(world, plan):
    # With tp=2, both ranks hold the one KV head.
    model = tiny(tie_word_embeddings=True, num_key_value_heads=1 if "tp" in plan else 2)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    trial = Trial(model, **plan)
    assert trial.model.forward._shards.mesh.in_node_group is not None
    trial.train(*two_steps(0, "cpu"))


@on_ranks(4)
@small_pieces()
def test_weights_and_gradients_travel_in_bf16():
    trial = Trial(build(Gpt), precision="bf16", reduce="bf16", keep_logits=True, **hierarchical(2))
    trial.check_in_bf16(twice(Gpt))


@on_ranks(4)
@small_pieces()
def test_a_meta_model_gets_the_same_weights_under_either_layout():
    def initialised(**plan):
        with torch.device("meta"):
            model = Gpt()
        return weights(parcomp.compile(model, parcomp.Plan(**plan), seed=3))

    flat = initialised(collectives="flat")
    compare("weights", initialised(**hierarchical(2)), flat, dict.fromkeys(flat, 0))


@on_ranks(4)
def test_a_group_inside_a_node_or_with_one_rank_in_each_has_one_level():
    for plan in (hierarchical(1, shard=4), hierarchical(4, shard=4), hierarchical(2, shard=2)):
        assert build_mesh(join_world(), parcomp.Plan(**plan)).in_node_group is None


@on_ranks(4)
def test_uneven_nodes_are_refused_on_every_rank():
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2" if dist.get_rank() < 2 else "1"),
        pytest.raises(parcomp.PlanError, match="ranks in a node: 2 against 1"),
    ):
        parcomp.compile(build(Mlp), parcomp.Plan(collectives="hierarchical"))


@on_ranks(1)
@small_pieces()
def test_one_process_plays_a_rank_of_many_nodes():
    dist.destroy_process_group()
    with fake_world(64):
        model = parcomp.compile(build(Gpt), parcomp.Plan(keep_logits=True, **hierarchical(8, shard=32)))
        with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather:
            call(Gpt)(model, 0)
        groups = {tuple(dist.get_process_group_ranks(each.args[2])) for each in gather.call_args_list}
        assert groups == {(0, 8, 16, 24), tuple(range(8))}
        assert all(p.grad is not None for p in model.parameters())


@slow
def test_two_torchrun_agents_are_two_nodes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m torch.distributed.run --nnodes=2 --nproc-per-node=2 --master-addr=127.0.0.1"
    agents = [
        subprocess.Popen(
            [sys.executable, *f"{launch} --master-port={port} --node-rank={node} -m {__name__}".split()],
            cwd=ROOT,
            env=clean_environment() | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(2)
    ]
    try:
        output = "".join(agent.communicate(timeout=280)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()  # not a kill, so that torchrun ends its ranks
    assert [agent.returncode for agent in agents] == [0, 0], output
    assert all(f"rank {r} matches, with {[r % 2, r % 2 + 2]} across nodes" in output for r in range(4)), (
        output
    )


if __name__ == "__main__":
    with small_pieces():
        join_world()
        trial = Trial(build(Gpt), collectives="hierarchical", keep_logits=True)
        trial.train(call(Gpt), call(Gpt, 1))
    across = dist.get_process_group_ranks(trial.model.forward._shards.mesh.across_nodes_group)
    print(f"rank {trial.rank} matches, with {across} across nodes\n", end="", flush=True)
