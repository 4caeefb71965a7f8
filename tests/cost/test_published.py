"""The check against published runs, on made-up runs of a small model."""

import csv
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.published import fit
from benchmarks.published.__main__ import report
from benchmarks.published.plot import plot
from benchmarks.published.pricing import price
from benchmarks.published.runs import ABLATION, AXES, FOUNDRY, LENGTH, OTHERS, SCALING, read_runs
from parcomp import ParcompError

COLUMNS = (
    "model hidden layers heads kv_heads ffn vocab arch gpu nodes inter_node_gbps_per_node seq_len "
    "micro_batch grad_accum shard_degree tp pp cp recompute precision stack metric value note"
)
VALUES = "small,2048,2,16,16,8192,512,gpt,A100-80GB,2,1600,1024,8,2,16,1,1,1,full,bf16,fsdp1-eager,"
RUN = dict(zip(COLUMNS.split(), f"{VALUES}tokens_per_s_per_gpu,1e5,".split(","), strict=True))
AWS = """table,model,nodes,seq_len,global_tokens,shard_degree,tp,offload,stack,tflops_per_gpu
scaling,llama2-7b,16,4096,4194304,32,2,yes,smddp+hybrid+te,100
ablation,llama2-7b,64,4096,4194304,,,,nccl+full-shard,90
length,llama2-7b,16,4096,4194304,,,,smddp+hybrid+te,100
length,llama2-7b,16,8192,4194304,,1,,nccl+native-fsdp,80
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measurements")
    tables = {
        "llm-foundry": [
            {},
            {"seq_len": 16384, "micro_batch": 1},
            {"shard_degree": "", "note": "SHARD_GRAD_OP"},
        ],
        "torchtitan": [
            *({"stack": "fsdp2-compile"}, {"precision": "fp8"}, {"recompute": "selective"}),
            {"cp": 2},
            {"pp": 8, "micro_batch": "", "grad_accum": "", "note": "row=Interleaved 1F1B;local_batch=32"},
        ],
        "megatron": [{"pp": 8, "recompute": "selective", "note": "interleave=3;selective=core"}],
    }
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, RUN)
            writer.writeheader()
            writer.writerows(RUN | row for row in rows)
    (folder / "smp-p4d.csv").write_text(AWS)
    return read_runs(folder)


@pytest.fixture(scope="module")
def priced(runs):
    return list(price(run for run in runs if run.table == FOUNDRY))


def published_at(x, step_s, table=FOUNDRY):
    return replace(x, run=replace(x.run, table=table, value=x.tokens / step_s))


def test_each_run_gets_the_plan_that_describes_it(runs):
    names = "batch", "shard", "kernels", "collectives", "offload", "keep_gathered"
    assert [(run.table, *(getattr(run.plan, name) for name in names)) for run in runs[:-2]] == [
        (SCALING, 16, 32, "triton", "hierarchical", "activations", 0),
        (ABLATION, 2, 512, "torch", "flat", "none", 0),
        (LENGTH, 4, 32, "torch", "flat", "none", 0),
        (FOUNDRY, 8, 16, "torch", "flat", "none", 0),
        (FOUNDRY, 1, 16, "torch", "flat", "none", 0),
        (FOUNDRY, 8, 16, "torch", "flat", "none", 2),
        (OTHERS, 8, 16, "triton", "flat", "none", 0),
        (OTHERS, 8, 16, "triton", "flat", "none", 0),
        (OTHERS, 8, 16, "torch", "flat", "none", 0),
        (AXES, 8, 16, "torch", "flat", "none", 0),
        (AXES, 32, 16, "torch", "flat", "none", "auto"),
        (AXES, 16, 16, "torch", "flat", "none", "auto"),
    ]
    names = "precision", "recompute", "cp", "interleave", "microbatches", "accumulate"
    assert [tuple(getattr(run.plan, name) for name in names) for run in runs[-7:-2]] == [
        ("fp8", "full", 1, 1, "auto", 2),
        ("bf16", 1, 1, 1, "auto", 2),
        ("bf16", "full", 2, 1, "auto", 2),
        ("bf16", "full", 1, 2, 16, 1),
        ("bf16", "none", 1, 3, 2, 1),
    ]


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(ParcompError, match=r"smp-p4d\.csv cannot be read"):
        read_runs(tmp_path)


def test_fit_finds_the_constants_that_made_the_runs(priced):
    true = {"gemm_tflops": 200, "attention_tflops": 150}
    unchanged = {"overlap_slowdown": priced[0].outcome.job.cluster.constants.overlap_slowdown}
    found = fit.fit_gpus([published_at(x, x.predicted_s(true)) for x in priced])
    assert fit.constants_for(priced[0], found) == pytest.approx(true | unchanged, rel=0.05)


@pytest.mark.parametrize(("slower", "holds"), [(1.05, True), (1.07, False)])
def test_report_fails_beyond_its_bounds(priced, capsys, slower, holds):
    tables = (SCALING, FOUNDRY, FOUNDRY)
    made = [published_at(x, x.predicted_s() * slower, table) for x, table in zip(priced, tables, strict=True)]
    assert report(made) == holds
    assert f"{slower - 1:+.1%}" in capsys.readouterr().out
    # A dot for each run, and one for each table in the legend.
    assert len(ElementTree.fromstring(plot(made)).findall("{*}circle")) == 3 + 2
