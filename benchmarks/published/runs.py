"""Reads the published runs, each as a model, the plan that describes it, and its measured throughput."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parcomp import Cluster, ParcompError, Plan
from parcomp.cli.presets import PRESETS
from parcomp.plan import cluster_of
from parcomp.plan.hardware import GPUS

SCALING, FOUNDRY = "AWS scaling", "llm-foundry"
ABLATION, LENGTH, OTHERS = "AWS ablation", "AWS length", "torchtitan"
AXES = "tp, cp and pp"
OWN = "parcomp on one H100"
FITTED = (SCALING, FOUNDRY)

# Eager FSDP as it comes: one layer gathered ahead, and two gradients in flight.
_EAGER: dict[str, Any] = {
    "cuda_graphs": "none",
    "kernels": "torch",
    "collectives": "flat",
    "offload": "none",
    "precision": "bf16",
    "reduce": "bf16",
    "keep_gathered": 0,
    "prefetch": 1,
    "gradient_buffers": 2,
}


@dataclass(frozen=True)
class Shape:
    name: str
    family: str  # "llama" or "gpt"
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int

    def config(self) -> dict[str, Any]:
        if self.family == "llama":
            names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size"
            sizes = self.hidden, self.layers, self.heads, self.kv_heads, self.ffn
            like = PRESETS.get(self.name, PRESETS["llama2-7b"])
            return like | dict(zip(names.split(), sizes, strict=True), vocab_size=self.vocab)
        sizes = {"n_embd": self.hidden, "n_layer": self.layers, "n_head": self.heads, "n_inner": self.ffn}
        # One table of positions serves every length: its size moves a step's time by under 0.1%.
        rest = {"vocab_size": self.vocab, "n_positions": 2048, "activation_function": "gelu"}
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return {"model_type": "gpt2", **sizes, **rest, **dropouts}


@dataclass(frozen=True)
class Run:
    table: str
    model: Shape
    plan: Plan  # with every field settled, and a Cluster
    metric: str  # "tokens_per_s_per_gpu", "tflops_per_gpu" or "step_s"
    value: float
    stack: str
    is_capped: bool = False  # whether its GPUs are H100s held to 500 W, whose rates no data sheet gives


def read_runs(folder: Path) -> list[Run]:
    try:
        runs = _read(folder)
    except (KeyError, TypeError, ValueError) as error:
        raise ParcompError(f"{folder} has a table that lacks a column or a value: {error}") from None
    if missing := set(FITTED) - {run.table for run in runs}:
        raise ParcompError(f"{folder} has no runs of {' or '.join(sorted(missing))}.")
    return runs


def _read(folder: Path) -> list[Run]:
    runs = [*_aws(list(rows(folder / "smp-p4d.csv"))), *map(_foundry, rows(folder / "llm-foundry.csv"))]
    others = [row for name in ("torchtitan.csv", "megatron.csv") for row in rows(folder / name)]
    return [*runs, *map(_other, others), *_own()]


def rows(path: Path) -> Iterator[dict[str, str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from csv.DictReader(file)
    except OSError as error:
        raise ParcompError(
            f"{path} cannot be read: {error.strerror}. Name the measurements' folder."
        ) from None


def preset_shape(name: str) -> Shape:
    names = (
        "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
    )
    return Shape(name, "llama", *(PRESETS[name][key] for key in names.split()))


def _aws(table: list[dict[str, str]]) -> Iterator[Run]:
    """Only the scaling table states its shard degrees. Hybrid rows of the others take the largest of them."""
    scaling = [row for row in table if row["table"] == "scaling"]
    for row in table:
        nodes, length, tp = int(row["nodes"]), int(row["seq_len"]), int(row["tp"] or 1)
        same = [other for other in scaling if other["model"] == row["model"]]
        if row["table"] == "length" and any(x["tflops_per_gpu"] == row["tflops_per_gpu"] for x in same):
            continue  # A scaling row again.
        data = nodes * 8 // tp
        usual = data if "full-shard" in row["stack"] else min(data, max(int(x["shard_degree"]) for x in same))
        plan = Plan(
            **_EAGER
            | {"collectives": "hierarchical" if "smddp" in row["stack"] else "flat"}
            # Transformer Engine fuses about what parcomp's kernels do.
            | {"kernels": "triton" if "te" in row["stack"].split("+") else "torch"}
            | {"offload": "activations" if row["offload"] == "yes" else "none"},
            shard=int(row["shard_degree"] or usual),
            tp=tp,
            batch=int(row["global_tokens"]) // (length * data),
            seq_len=length,
            recompute="full",
            cluster=cluster_of("p4d"),
            nodes=nodes,
        )
        name = {"scaling": SCALING, "ablation": ABLATION, "length": LENGTH}[row["table"]]
        value = float(row["tflops_per_gpu"])
        yield Run(name, preset_shape(row["model"]), plan, "tflops_per_gpu", value, row["stack"])


def _foundry(row: dict[str, str]) -> Run:
    run = _run(
        FOUNDRY, row, Cluster(gpu=row["gpu"], network_gbps=int(row["inter_node_gbps_per_node"] or 3200))
    )
    if "SHARD_GRAD_OP" in row["note"]:  # Nothing is gathered again for backward.
        return replace(run, plan=replace(run.plan, keep_gathered=run.model.layers))
    return run


def _other(row: dict[str, str]) -> Run:
    """By the nearest plan. parcomp has neither asynchronous tp nor their selective policies."""
    cluster = cluster_of("dgx-h100" if row["gpu"].startswith("H100") else "dgx-a100")
    if "HBM2e" in row["gpu"]:
        cluster = replace(cluster, hbm_gb_per_s=GPUS["H100-80GB"].hbm_gb_per_s * 2400 / 3350)
    note = dict(x.partition("=")[::2] for x in row["note"].split(";"))
    pp, cp = int(row["pp"]), int(row["cp"])
    # torch.compile fuses about what parcomp's kernels do, and only those have fp8.
    is_fused = row["stack"].endswith("compile") or row["precision"] == "fp8"
    fields: dict[str, Any] = {"kernels": "triton" if is_fused else "torch", "reduce": "fp32", "cp": cp}
    fields |= {"precision": "fp8"} if row["precision"] == "fp8" else {}
    fields |= {"cp_attention": "gather"} if cp > 1 else {}
    # Megatron's is of attention's scores alone, which no fused attention keeps. torchtitan's is about half.
    if row["recompute"] == "selective" and "selective" not in note:
        fields["recompute"] = int(row["layers"]) // 2
    if pp > 1:
        interleave = int(note.get("interleave", 2 if "Interleaved" in row["note"] else 1))
        count = int(row["grad_accum"] or pp * interleave)  # torchtitan's default is one for each stage.
        batch = int(note.get("local_batch") or int(row["micro_batch"]) * count)
        fields |= {"pp": pp, "interleave": interleave, "microbatches": count, "keep_gathered": "auto"}
        row = row | {"micro_batch": str(batch), "grad_accum": "1"}
    run = _run(AXES if pp * cp * int(row["tp"]) > 1 else OTHERS, row, cluster)
    return replace(run, plan=replace(run.plan, **fields), is_capped="500W" in row["gpu"])


def _own() -> Iterator[Run]:
    """From docs/benchmarks.md. Its stand-in wire is a copy in the GPU's own memory."""
    cluster = Cluster(gpu="H100-80GB", nvlink_gb_per_s=GPUS["H100-80GB"].hbm_gb_per_s / 2)
    for name, ranks, recompute, step_s in (
        ("llama3.2-1b", 1, "auto", 0.2633),
        ("llama2-7b", 8, "full", 1.4399),
    ):
        fields = {"kernels": "triton", "reduce": "fp32", "recompute": recompute, "shard": ranks}
        plan = Plan(
            **_EAGER | fields, batch=4, seq_len=4096, cluster=replace(cluster, gpus_per_node=ranks), nodes=1
        )
        yield Run(OWN, preset_shape(name), plan, "step_s", step_s, "parcomp")


def _run(table: str, row: dict[str, str], cluster: Cluster) -> Run:
    sizes = (int(row[key]) for key in ("hidden", "layers", "heads", "kv_heads", "ffn", "vocab"))
    nodes, tp = int(row["nodes"]), int(row["tp"])
    plan = Plan(
        **_EAGER,
        shard=int(row["shard_degree"] or nodes * cluster.gpus_per_node // tp),
        tp=tp,
        batch=int(row["micro_batch"]),
        seq_len=int(row["seq_len"]),
        accumulate=int(row["grad_accum"]),
        recompute="full" if row["recompute"] == "full" else "none",
        cluster=cluster,
        nodes=nodes,
    )
    shape = Shape(row["model"], row["arch"], *sizes)
    return Run(table, shape, plan, row["metric"], float(row["value"]), row["stack"])
