"""Finds the constants under which the cost model's own formulas give the times that were measured."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from parcomp.cost.job import Job
from parcomp.plan import Plan
from parcomp.plan.cluster import Cluster

# In logarithms. A formula with a maximum in it is flat on one side, so the search starts on both.
_STARTS = (0.0, math.log(30), -math.log(30))
_LEAST, _MOST = math.log(1e-4), math.log(1e9)
_DIGITS = 4


@dataclass(frozen=True)
class Sample:
    what: str
    seconds: float
    predicted: Callable[[Cluster], float]


def job_on(cluster: Cluster, ranks: int = 1) -> Job:
    """What a formula takes, where no program is priced: so many ranks in one shard group."""
    return Job(Plan(shard=ranks, kernels="triton", collectives="flat"), cluster, ranks, {})


def fit(cluster: Cluster, fields: Sequence[str], samples: Sequence[Sample]) -> Cluster:
    """The cluster with the values of these fields that have the least squared error, as ratios."""

    def moved(logs: Sequence[float], digits: int = 17) -> Cluster:
        numbers = (float(f"{math.exp(x):.{digits}g}") for x in logs)
        values: dict[str, Any] = dict(zip(fields, numbers, strict=True))
        return replace(cluster, **values)

    given = np.log([max(value_of(cluster, field), 1e-3) for field in fields])
    found = [
        least_squares(
            lambda logs: errors(moved(logs), samples),
            np.clip(given + shifts, _LEAST + 1, _MOST - 1),
            bounds=(_LEAST, _MOST),
        )
        for shifts in itertools.product(_STARTS, repeat=len(fields))
    ]
    # The first start is the given cluster, which wins where the samples do not tell.
    best = min(found, key=lambda result: round(result.cost, 8))
    return moved(best.x, _DIGITS)


def errors(cluster: Cluster, samples: Sequence[Sample]) -> list[float]:
    return [math.log(sample.predicted(cluster) / sample.seconds) for sample in samples]


def value_of(cluster: Cluster, field: str) -> Any:
    return getattr(cluster.constants if hasattr(cluster.constants, field) else cluster, field)
