"""The benchmark's cases. docs/benchmarks.md describes them."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from benchmarks import models
from benchmarks.contest import Case, Contender, Target


def parcomp(suffix: str = "", fp8: bool = False, **plan: Any) -> Contender:
    return Contender(f"parcomp{suffix}", "parcomp", fp8, plan=plan)


def eager(suffix: str = "", **rest: Any) -> Contender:
    return Contender(f"fsdp2{suffix}", "fsdp2", **rest)


def compiled(suffix: str = "", fp8: bool = False, **rest: Any) -> Contender:
    return Contender(f"{'torchao' if fp8 else 'fsdp2-compile'}{suffix}", "fsdp2", fp8, compiled=True, **rest)


def whole(suffix: str = "", **rest: Any) -> tuple[Contender, ...]:
    graphed = Contender(f"compile-graph{suffix}", "whole", cuda_graph=True, **rest)
    return ladder(graphed, Contender(f"compile{suffix}", "whole", **rest))


def ladder(*rungs: Contender) -> tuple[Contender, ...]:
    """Settings from the fastest to the safest. Each is the reserve for the one before it."""
    return (rungs[0], *(replace(b, reserve_for=a.name) for a, b in pairwise(rungs)))


def by_layer(*counts: int, **rest: Any) -> tuple[Contender, ...]:
    return ladder(*(compiled(f"-{n}", recompute=n, **rest) for n in counts))


def by_operator(*budgets: float, **rest: Any) -> tuple[Contender, ...]:
    return ladder(*(compiled(f"-budget-{x}", activation_budget=x, **rest) for x in budgets))


def one_rank(*, liger: bool = True, **rest: Any) -> tuple[Contender, ...]:
    """Keeping the bf16 weights for backward is FSDP2's fastest setting there, and dropping them its
    leanest. The compiled peer competes on speed and Liger on memory, so each has the one that suits it.
    """
    with_liger = (eager("-liger", liger=True, **rest),) * liger
    plain = eager(optional=True, **rest)
    return (parcomp(), *whole(**rest), compiled(reshard=False, **rest), *with_liger, plain)


# Under causal attention no real token sees padding that follows it, so these peers need no mask at all.
PADDED = (
    parcomp(),
    *whole(),
    *whole("-flex", attention="flex"),
    compiled("-varlen", attention="varlen", reshard=False, optional=True),
    compiled("-masked", attention="masked", reshard=False, optional=True),
    eager("-liger", liger=True, optional=True),
    eager(optional=True),
)
PACKED = (
    parcomp(),
    *whole("-flex", attention="flex"),
    *whole("-varlen", attention="varlen"),
    compiled("-masked", attention="masked", reshard=False),
    compiled("-flex", attention="flex", reshard=False, optional=True),
    eager("-liger-varlen", liger=True, attention="varlen", optional=True),
    eager(attention="masked", optional=True),
)
# The loop over experts reads the router on the host, so it cannot be one compiled graph. "batched_mm" copies
# an expert's weights for each of a token's slots, which only the tiny case has the memory for.
EXPERTS = (
    parcomp(),
    compiled("-grouped", experts="grouped_mm", reshard=False),
    eager("-grouped", experts="grouped_mm", reshard=False),
    eager("-loop", experts="eager", reshard=False),
)
BATCHED = (compiled("-batched", experts="batched_mm"), eager("-batched", experts="batched_mm"))
NO_OFFLOAD = parcomp("-no-offload", offload="none")
ALL_RECOMPUTED = (compiled(recompute="full", optional=True), eager(recompute="full", optional=True))
BUDGET_7B = (parcomp(), NO_OFFLOAD, *by_operator(0.37, 0.3), *by_layer(21, 22, 24), *ALL_RECOMPUTED)
BUDGET_70B = (parcomp(), NO_OFFLOAD, *by_layer(72, 73, 76), ALL_RECOMPUTED[0])
FP8 = (
    parcomp("-fp8", fp8=True),
    parcomp(),
    *by_operator(0.45, 0.37, 0.3, fp8=True),
    *by_layer(19, 21, 23, 26, fp8=True),
)
SHORT = (
    parcomp(),
    compiled("-kept", reshard=False),
    compiled("-kept-prefetch", reshard=False, prefetch=2),
    compiled(optional=True),
)
# The wire's delay is on top of this card's host link, so nothing is offloaded.
OVERLAP_7B = (
    parcomp(offload="none"),
    *by_operator(0.45, 0.37, 0.3, prefetch=1),
    *ladder(*(compiled(f"-kept-{n}", recompute=n, reshard=False) for n in (26, 29))),
)


def both(speed: float) -> tuple[Target, ...]:
    return Target(speed), Target(speed, NO_OFFLOAD.name)


# Each 7b and 70b step is long enough to bring the card to its power limit.
LONG: dict[str, Any] = {"budget_gib": 38, "warm_up": 2}
ONE_B = Case("1b", models.LLAMA_3_2_1B, 4, 4096, 1, 12, one_rank(), (Target(1.06, memory=0.9),))
SEVEN_B = Case("7b", models.LLAMA_2_7B, 4, 4096, 8, 3, BUDGET_7B, both(1.2), interleave=2, **LONG)
SEVEN_B_SHORT = Case("7b-short", models.LLAMA_2_7B, 1, 2048, 64, 15, SHORT, (Target(1.4),))
LEVEL = (Target(1.0),)
TINY = Case("tiny", models.TINY_TIED, 4, 128, 1, 3, (*one_rank()[:-1], eager()), LEVEL, warm_up=3)
TINY_SHARDED = replace(
    TINY,
    name="tiny-sharded",
    config=models.TINY,
    ranks=4,
    contenders=(parcomp(recompute=2), eager(recompute="full"), compiled(recompute=2, prefetch=2)),
)


def variant(case: Case, name: str, *contenders: Contender, **changes: Any) -> Case:
    return replace(case, name=name, contenders=contenders or case.contenders, **changes)


CASES = {
    case.name: case
    for case in (
        variant(ONE_B, "1b", *one_rank(), compiled("-liger", liger=True)),
        variant(ONE_B, "1b-padded", *PADDED, rows="padded", targets=(Target(1.3),)),
        variant(ONE_B, "1b-packed", *PACKED, rows="packed", targets=(Target(1.3),)),
        variant(ONE_B, "qwen3", config=models.QWEN3_1B, targets=LEVEL),
        variant(
            ONE_B, "gemma2", *one_rank(attention="flex"), config=models.GEMMA2_1B, batch=2, targets=LEVEL
        ),
        variant(ONE_B, "qwen3-moe", *EXPERTS, config=models.QWEN3_MOE, targets=(Target(1.1),)),
        Case("gpt2-xl", models.GPT2_XL, 8, 1024, 1, 24, one_rank(liger=False), LEVEL, interleave=0),
        Case(
            "135m",
            models.SMOLLM2_135M,
            8,
            2048,
            1,
            20,
            one_rank(),
            (*LEVEL, Target(3, against="fsdp2-compile")),
        ),
        SEVEN_B,
        variant(
            SEVEN_B,
            "7b-fp8",
            *FP8,
            targets=(Target(1.3, "parcomp-fp8", against="parcomp"), Target(1.0, "parcomp-fp8")),
        ),
        variant(
            SEVEN_B,
            "7b-full",
            parcomp(recompute="full"),
            compiled(recompute="full"),
            ALL_RECOMPUTED[1],
            targets=(),
        ),
        SEVEN_B_SHORT,
        Case(
            "70b",
            models.LLAMA_2_70B,
            2,
            4096,
            256,
            2,
            BUDGET_70B,
            both(1.15),
            interleave=0,
            host_gib=64,
            **LONG,
        ),
        variant(
            SEVEN_B, "7b-overlap", *OVERLAP_7B, ranks=16, steps=2, targets=(), interleave=0, network="p4d"
        ),
        variant(SEVEN_B_SHORT, "7b-short-overlap", steps=3, targets=(), interleave=0, network="p4d"),
        # These check the benchmark itself, on any machine. Their times mean nothing.
        TINY,
        TINY_SHARDED,
        variant(TINY, "tiny-padded", *PADDED, rows="padded"),
        variant(TINY, "tiny-packed", *PACKED, rows="packed"),
        variant(TINY, "tiny-qwen3", config=models.TINY_QWEN3),
        variant(TINY, "tiny-qwen3-moe", *EXPERTS, *BATCHED, config=models.TINY_QWEN3_MOE),
        variant(TINY, "tiny-gemma2", *one_rank(attention="flex"), config=models.TINY_GEMMA2),
        variant(TINY, "tiny-gpt2", *one_rank(liger=False), config=models.TINY_GPT2),
        variant(
            TINY_SHARDED, "tiny-fp8", parcomp("-fp8", fp8=True), parcomp(), compiled(fp8=True, recompute=1)
        ),
        variant(TINY_SHARDED, "tiny-overlap", ranks=16, interleave=0, network="p4d"),
    )
}
