"""Fits the constants that no data sheet gives: the links' to NCCL's tests, the GPUs' to training runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.published.pricing import Priced
from benchmarks.published.runs import rows
from parcomp import Plan
from parcomp.cost import network
from parcomp.cost.job import Job
from parcomp.plan import cluster_of
from parcomp.plan.hardware import GPUS

# Errors beyond this count by their size, not their square, so that one slow run cannot pull a constant.
_ROBUST = 0.03


class Constant(NamedTuple):
    name: str
    gpus: tuple[str, ...]

    @property
    def shipped(self) -> float:
        return getattr(GPUS[self.gpus[0]], self.name)


_A100S, _HOPPERS = ("A100-40GB", "A100-80GB"), ("H100-80GB", "H200-141GB")
CONSTANTS = (
    Constant("gemm_tflops", ("A100-40GB",)),
    Constant("gemm_tflops", ("A100-80GB",)),
    Constant("eager_gemm_tflops", _HOPPERS),
    Constant("eager_attention_tflops", _A100S),
    Constant("eager_attention_tflops", _HOPPERS),
    Constant("overlap_slowdown", _A100S + _HOPPERS),
)

# The tests that each link's constants come from: a source's prefix, a cluster's prefix, and their preset.
LINKS = (
    ("aiconfigurator", "a100", "p4d", ("nvlink_gb_per_s", "nvlink_latency_us")),
    ("aiconfigurator", "h", "p5", ("nvlink_gb_per_s", "nvlink_latency_us")),
    ("aws-efa-eks", "p4d", "p4d", ("network_latency_us",)),
    ("crazyguitar", "p5", "p5", ("network_latency_us",)),
)
# Bytes. A layer's collectives are larger, and smaller tests would fit the latency of other protocols.
_SMALLEST_TEST = 2**24


def constants_for(run: Priced, values: Mapping[Constant, float]) -> dict[str, float]:
    """As fields of a Cluster, where a rate holds for the run's own kernels."""
    plan = run.run.plan
    return {
        constant.name.removeprefix("eager_"): value
        for constant, value in values.items()
        if cluster_of(plan.cluster).gpu in constant.gpus
        if plan.kernels == "torch" or not constant.name.startswith("eager_")
    }


def fit_gpus(runs: Sequence[Priced]) -> dict[Constant, float]:
    """Every run weighs the same. It starts from the shipped values, which a constant with no run keeps."""

    def residuals(values: Sequence[float]) -> list[float]:
        chosen = dict(zip(CONSTANTS, values, strict=True))
        return [np.log1p(run.error(constants_for(run, chosen))) for run in runs]

    matters = [[bool(constants_for(x, {constant: 1})) for constant in CONSTANTS] for x in runs]
    found = _solve(residuals, [constant.shipped for constant in CONSTANTS], jac_sparsity=matters)
    return dict(zip(CONSTANTS, found, strict=True))


def fit_rates(runs: Sequence[Priced]) -> dict[str, float]:
    """Of one kind of GPU, as `parcomp calibrate` would give them."""
    names, usual = ("gemm_tflops", "fp8_tflops", "attention_tflops"), runs[0].outcome.job.cluster.constants

    def residuals(values: Sequence[float]) -> list[float]:
        return [np.log1p(run.error(dict(zip(names, values, strict=True)))) for run in runs]

    return dict(zip(names, _solve(residuals, [getattr(usual, name) for name in names]), strict=True))


def fit_link(
    folder: Path, source: str, system: str, preset: str, names: Sequence[str]
) -> tuple[list[float], float]:
    """The constants, and the mean error of the tests with them."""
    tests = [
        row
        for row in rows(folder / "collectives.csv")
        if row["source"].startswith(source) and row["cluster"].startswith(system)
        # NCCL picks an all-reduce's algorithm, and the switch may do its sums. p4d's was forced to a ring.
        if int(row["bytes"]) >= _SMALLEST_TEST and (row["op"] != "all_reduce" or "ring" in row["source"])
    ]

    def residuals(values: Sequence[float]) -> list[float]:
        cluster = replace(cluster_of(preset), **dict(zip(names, values, strict=True)))
        found = []
        for row in tests:
            ranks = int(row["cluster"][-4]) if row["cluster"].endswith("gpu") else 8 * int(row["nodes"])
            job = Job(Plan(shard=ranks, collectives="flat"), cluster, ranks, {})
            # A ring's all-reduce is a reduce-scatter and an all-gather.
            passes = 1 + (row["op"] == "all_reduce")
            seconds = passes * network.collective("all_gather", "shard", int(row["bytes"]), job).seconds
            found.append(np.log(seconds * 1e6 / float(row["time_us"])))
        return found

    found = _solve(residuals, [getattr(cluster_of(preset).constants, name) for name in names])
    return found, float(np.mean(np.abs(np.expm1(residuals(found)))))


def _solve(residuals: Callable[..., list[float]], start: list[float], **options: object) -> list[float]:
    """Over factors of the starting values, which keeps all positive and of one scale."""
    solution = least_squares(
        lambda factors: residuals(factors * start),
        np.ones(len(start)),
        bounds=(0.01, 10),
        loss="soft_l1",
        f_scale=_ROBUST,
        diff_step=1e-3,
        xtol=1e-3,
        ftol=1e-4,
        **options,
    )
    return [float(x) for x in solution.x * start]
