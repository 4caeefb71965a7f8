"""An SMP v2 configuration loads as a plan, and every key of it is accounted for or refused."""

import dataclasses
import json
import warnings

import pytest
import yaml
from typer.testing import CliRunner

import parcomp
from parcomp import Plan, PlanError
from parcomp.cli.app import app
from parcomp.cli.plan_flags import Flags
from parcomp.cli.search import _opened
from parcomp.plan import resolve
from parcomp.plan.machine import Machine
from parcomp.plan.sagemaker import translate
from tests.models import tiny_config
from tests.ranks import ROOT

NINE = {
    "hybrid_shard_degree": 16,
    "sm_activation_offloading": True,
    "activation_loading_horizon": 3,
    "fsdp_cache_flush_warnings": False,
    "allow_empty_shards": True,
    "tensor_parallel_degree": 2,
    "context_parallel_degree": 4,
    "expert_parallel_degree": 8,
    "random_seed": 12345,
}


def distribution(parameters, **modelparallel):
    inner = {"enabled": True, "parameters": parameters} | modelparallel
    return {"torch_distributed": {"enabled": True}, "smdistributed": {"modelparallel": inner}}


def written(folder, values, name="smp.json"):
    (folder / name).write_text(json.dumps(values) if name.endswith("json") else yaml.safe_dump(values))
    return folder / name


def loaded(source):
    with pytest.warns(UserWarning, match="SMP v2") as said:
        plan = Plan.load(source)
    assert [warning.filename for warning in said] == [__file__]
    return plan, str(said[0].message)


@pytest.mark.parametrize("name", ["smp.json", "smp.yaml", None])
@pytest.mark.parametrize(
    "values",
    [NINE, distribution(NINE), {"distribution": distribution(NINE)}, {"enabled": True, "parameters": NINE}],
    ids=["bare", "distribution", "estimator", "modelparallel"],
)
def test_all_nine_keys_are_mapped_and_told(tmp_path, values, name):
    plan, account = loaded(written(tmp_path, values, name) if name else values)
    assert plan == Plan(shard=16, tp=2, cp=4, ep=8, offload_horizon=3)
    outcomes = ["shard=16", "no field", "offload_horizon=3", "no field", "no field", "tp=2", "cp=4", "ep=8"]
    for (key, value), outcome in zip(NINE.items(), [*outcomes, "no field: pass it as seed="], strict=True):
        assert f"\n  {key}={value} -> {outcome}" in account
    assert ("torch_distributed" in account) == ("torch_distributed" in json.dumps(values))


@pytest.mark.parametrize(
    ("degree", "tp", "shard"), [(0, 1, 64), (0, 4, 16), (None, 4, 16), (1, 1, 1), (1, 4, 1), (8, 4, 8)]
)
def test_the_shard_degree_means_what_it_does_in_smp(degree, tp, shard):
    plan, account = loaded({"hybrid_shard_degree": degree, "tensor_parallel_degree": tp})
    assert resolve(plan, world=64, on_gpu=True, node=8).shard == shard
    assert ("shard='auto'" in account) == (not degree)


@pytest.mark.parametrize("switch", [True, False])
def test_the_offloading_switch_neither_starts_nor_forbids_offload(switch):
    assert loaded({"sm_activation_offloading": switch})[0] == Plan()


def test_an_expert_degree_leaves_all_ranks_to_shard_over():
    plan = resolve(loaded({"expert_parallel_degree": 2})[0], world=8, on_gpu=True)
    assert (plan.ep, plan.shard) == (2, 8)


def test_plan_fields_may_stand_beside_the_keys(tmp_path):
    own = {"batch": 4, "recompute": "full", "cluster": "ours.toml"}
    plan, _ = loaded(written(tmp_path, distribution({"hybrid_shard_degree": 8}) | own))
    assert plan == Plan(shard=8, batch=4, recompute="full", cluster=str(tmp_path / "ours.toml"))


def test_keys_and_values_may_be_spelt_as_hyperparameters_are():
    typed = {key.replace("_", "-").title(): str(value) for key, value in NINE.items()}
    assert loaded({"ModelParallel": {"Enabled": "True", "parameters": typed}})[0] == loaded(NINE)[0]


def test_no_plan_field_is_taken_for_a_key():
    values = {field.name: 1 for field in dataclasses.fields(Plan)}
    assert translate(values) == (values, ())


def test_only_the_first_rank_tells(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with warnings.catch_warnings(action="error"):
        assert Plan.load({"hybrid_shard_degree": 8}) == Plan(shard=8)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hybrid_shard_degre": 8}, "nearest is 'hybrid_shard_degree'"),
        ({"hybrid_shard_degree": -1}, "hybrid_shard_degree=-1 .* from 0 up"),
        ({"hybrid_shard_degree": "eight"}, "a whole number"),
        ({"hybrid_shard_degree": True}, "hybrid_shard_degree=True is not valid"),
        ({"tensor_parallel_degree": 0}, "tensor_parallel_degree=0 .* from 1 up"),
        ({"activation_loading_horizon": 2.5}, "activation_loading_horizon=2.5"),
        ({"allow_empty_shards": "maybe"}, "true or false"),
        ({"random_seed": "x"}, "random_seed='x'"),
        ({"hybrid_shard_degree": 8, "shard": 8}, "same setting"),
        ({"hybrid_shard_degree": 8, "lr": 1}, "'lr' is not a plan field"),
        (distribution({"random_seed": 1}) | {"random_seed": 2}, "given twice"),
        (distribution({"batch": 4}), "'batch' is not a key .* under 'parameters'.* top level"),
        (distribution(NINE, params={}), "nearest is 'parameters'"),
        (distribution(NINE, enabled=False), "enabled=False"),
        (distribution([8]), r"parameters is \[8\]"),
        (distribution({"tensor_parallel_degree": 2, "partitions": 2}), "'partitions' belongs to SMP v1"),
        (distribution({}) | {"mpi": {"enabled": True}}, "SMP v1"),
    ],
)
def test_what_cannot_be_mapped_is_refused_by_name(tmp_path, values, message):
    with pytest.raises(PlanError, match=f"smp.json: .*{message}"):
        Plan.load(written(tmp_path, values))


def test_the_command_line_tells_on_standard_error(tmp_path):
    path = written(tmp_path, distribution(NINE | {"hybrid_shard_degree": 4}))
    tiny_config().save_pretrained(tmp_path / "model")
    command = ["explain", str(tmp_path / "model"), str(path), "--seq-len", "16", "--json"]
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 2 and "ep=8 times tp=2 does not divide" in refused.stderr
    result = CliRunner().invoke(app, [*command, "--cp", "1", "--ep", "1", "--tp", "1"])
    assert result.exit_code == 0, result.stderr
    plan = json.loads(result.stdout)["plan"]
    assert (plan["shard"], plan["offload_horizon"]) == (4, 3)
    assert [key for key in NINE if result.stderr.count(f"{key}=") != 1] == []


def test_search_keeps_a_tensor_parallel_degree_that_is_given(tmp_path):
    for parameters, tp in (({"tensor_parallel_degree": 1}, 1), ({"hybrid_shard_degree": 8}, "auto")):
        assert _opened(Flags({}), str(written(tmp_path, distribution(parameters)))).tp == tp


# Nodes, shard, tp, offload and batch, from AWS's table of reference configurations.
REFERENCES = {
    "llama2-7b": (1, 8, 1, "none", 4),
    "llama2-70b": (32, 256, 1, "none", 2),
    "gpt3-175b": (64, 128, 4, "activations", 6),
}
PLANS = ROOT / "examples" / "plans"


def test_the_reference_plans_are_aws_own():
    found = {}
    for path in PLANS.iterdir():
        plan = parcomp.Plan.load(path)
        plan = Machine.described(plan).resolve(plan)
        assert (plan.cluster, plan.seq_len, plan.recompute, plan.precision) == ("p4d", 4096, "full", "bf16")
        found[path.stem] = plan.nodes, plan.shard, plan.tp, plan.offload, plan.batch
    assert found == REFERENCES


@pytest.mark.slow
@pytest.mark.parametrize("model", REFERENCES)
def test_a_reference_plan_fits(model):
    result = CliRunner().invoke(app, ["explain", model, str(PLANS / f"{model}.toml"), "--json"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["fits"] and report["gpus"] == 8 * REFERENCES[model][0]
    print(
        {
            key: report[key]
            for key in ("peak_bytes", "budget_bytes", "step_s", "tokens_per_s_per_gpu", "notes")
        }
    )
