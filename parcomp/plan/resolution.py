"""Check a plan against one world and model, or refuse it with the values that would hold.

A field that is still `auto` here, since the planner had no sizes to choose by, gets a safe value.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from parcomp.errors import PlanError
from parcomp.plan import limits
from parcomp.plan.fields import AXES, Plan

# Microbatches for each rank of a pipeline, where nothing says more. A fifth of the call is then idle.
_MICROBATCHES_A_RANK = 4
_BY_SIZES, _GIVE_SIZES = "is chosen by the sizes of a call", "set seq_len, and batch or global_tokens"
_Remedy = Callable[[int], str]  # how to get a world that is a multiple of so many ranks


def resolve(
    plan: Plan,
    *,
    world: int,
    on_gpu: bool,
    node: int | None = None,
    layers: int | None = None,
    heads: int | None = None,
    supports_bf16: bool = True,
    is_real: bool = True,
) -> Plan:
    """The plan that runs on `world` ranks. Resolving the result again changes nothing.

    Where known, `node` is the number of ranks on one machine, `layers` the model's number of layers, and
    `heads` the number of attention heads that it has to deal out. `supports_bf16` describes the GPU.
    Unless the job `is_real`, its ranks come from the plan's `nodes`.
    """

    def start(ranks: int) -> str:
        if is_real or not node:
            return f"start a multiple of {ranks} ranks with torchrun"
        return f"set nodes={math.lcm(ranks, node) // node}"

    def more(ranks: int) -> str:
        return start(ranks * pp)

    pp = _pp(plan, world, start)
    world //= pp  # From here on, the ranks of one place in the pipeline.
    tp = _tp(plan, world, tp_degrees(world, on_gpu, node), heads, more)
    cp = _beside_tp("cp", plan, world, tp, more)
    _check_ep(plan)
    _beside_tp("ep", plan, world, tp, more)
    _check_layer_counts(plan, layers)
    if on_gpu and not supports_bf16:
        _refuse_bf16(plan)
    if plan.precision == "fp8" and plan.kernels == "torch":
        raise PlanError(
            "precision='fp8' needs parcomp's kernels, and kernels='torch' asks for plain operators. "
            "Use kernels='auto', or precision='bf16'."
        )
    plan = replace(
        plan,
        shard=_shard(plan, world, tp, more),
        keep_gathered=_keep_gathered(plan, layers),
        prefetch=1 if plan.prefetch == "auto" else plan.prefetch,
        gradient_buffers=2 if plan.gradient_buffers == "auto" else plan.gradient_buffers,
        kernels="triton" if plan.kernels == "auto" else plan.kernels,
        collectives="flat" if plan.collectives == "auto" else plan.collectives,
    )
    if plan.precision == "auto":
        plan = replace(plan, precision="bf16" if on_gpu and supports_bf16 else "fp32")
    try:
        return _with_microbatches(_split_global_tokens(plan, data_size=world // (tp * cp)))
    except PlanError as error:
        if plan.pp != 1:
            raise
        wider = [
            *((f"tp={n}", n * cp) for n in tp_degrees(world, on_gpu, node) if tp < n <= (heads or world)),
            *((f"cp={n}", tp * n) for n in divisors(world // tp) if n > cp),
        ]
        for change, ranks in wider:
            if world % ranks == 0 and _splits(plan, world // ranks):
                raise PlanError(
                    f"{error} With {change} there are {world // ranks} data ranks, which works."
                ) from None
        raise


def without_open_degrees(plan: Plan) -> Plan:
    """With 1 for each degree that is left to the planner, so that the rest can be checked without a model."""
    fixed: dict[str, Any] = {name: 1 for name in AXES if getattr(plan, name) == "auto"}
    fixed |= {"microbatches": "auto", "interleave": 1} if plan.pp == "auto" else {}
    return replace(plan, **fixed, global_tokens=None) if fixed else plan


def check_priceable(plan: Plan) -> None:
    for field, most in limits.PRICED.items():
        if (n := getattr(plan, field) or 0) > most:
            raise PlanError(f"{field}={n} is more than can be priced. Use at most {most:,}.")


def settled(value: int | str | None) -> int:
    """A field of a resolved plan, as the number that it is."""
    assert isinstance(value, int)
    return value


def _check_layer_counts(plan: Plan, layers: int | None) -> None:
    stages = settled(plan.pp) * plan.interleave
    if layers is not None and stages > max(1, layers):
        times = f" times interleave={plan.interleave}" * (plan.interleave > 1)
        raise PlanError(
            f"pp={plan.pp}{times} is more stages than the model has layers, {layers}. A pipeline is cut "
            "between the members of the model's outermost ModuleList or Sequential. Use fewer stages."
        )
    if isinstance(plan.recompute, int) and layers is not None and plan.recompute > layers:
        raise PlanError(
            f"recompute={plan.recompute} is more layers than the model has. "
            f"Use a count from 0 to {layers}, 'none', 'full' or 'auto'."
        )
    if isinstance(plan.keep_gathered, int) and layers is not None and plan.keep_gathered > layers:
        raise PlanError(
            f"keep_gathered={plan.keep_gathered} is more layers than the model has. "
            f"Use a count from 0 to {layers}, or 'auto'."
        )


def _keep_gathered(plan: Plan, layers: int | None) -> int | Literal["auto"]:
    """A pipeline keeps all, since it would otherwise gather them for each microbatch."""
    if plan.keep_gathered != "auto":
        return plan.keep_gathered
    return 0 if plan.pp == 1 else "auto" if layers is None else layers


def _pp(plan: Plan, world: int, more: _Remedy) -> int:
    if not isinstance(plan.pp, int):
        cause, otherwise = _BY_SIZES, _GIVE_SIZES
    elif world % plan.pp:
        cause, otherwise = f"does not divide the world size, {world}", more(plan.pp)
    elif plan.pp == 1 and (plan.interleave > 1 or plan.microbatches not in ("auto", 1)):
        field = "interleave" if plan.interleave > 1 else "microbatches"
        raise PlanError(
            f"{field}={getattr(plan, field)} is for a pipeline, and pp=1. Set pp, or leave {field} unset."
        )
    else:
        return plan.pp
    raise PlanError(f"pp={plan.pp!r} {cause}. Use pp={_either(divisors(world))}, or {otherwise}.")


def _with_microbatches(plan: Plan) -> Plan:
    if plan.pp == 1:
        return plan
    if plan.microbatches == "auto":
        usual = _MICROBATCHES_A_RANK * settled(plan.pp)
        return replace(plan, microbatches=min(usual, plan.batch or usual))
    if plan.batch is not None and plan.microbatches > plan.batch:
        raise PlanError(
            f"microbatches={plan.microbatches} is more than the {plan.batch} rows of a call (batch). "
            f"Use microbatches={plan.batch} or fewer, or a larger batch."
        )
    return plan


def _refuse_bf16(plan: Plan) -> None:
    for name in ("precision", "reduce"):
        if getattr(plan, name) == "bf16":
            raise PlanError(f"{name}='bf16' needs a GPU with bf16, and this one has none. Use {name}='fp32'.")


def tp_degrees(world: int, on_gpu: bool, node: int | None) -> tuple[int, ...]:
    """Those that the machine allows. On GPUs a group stays inside a node, where the fast links are."""
    return divisors(math.gcd(world, node) if on_gpu and node else world)


def _tp(plan: Plan, world: int, possible: tuple[int, ...], heads: int | None, more: _Remedy) -> int:
    works = tuple(n for n in possible if n <= (heads or world))
    if isinstance(plan.tp, int) and plan.tp in works:
        return plan.tp
    if not isinstance(plan.tp, int):
        cause, otherwise = _BY_SIZES, f", or {_GIVE_SIZES}"
    elif world % plan.tp:
        cause = f"does not divide {_world(plan, world)}"
        otherwise = f", or {more(plan.tp)}"
    elif plan.tp not in possible:
        cause, otherwise = "does not divide the ranks of a node, so its groups would cross nodes", ""
    else:
        cause = f"is more ranks than the model's attention has heads, {heads}"
        otherwise = ", or keep attention whole with split={MODULE: 'none'}"
    raise PlanError(f"tp={plan.tp!r} {cause}. Use tp={_either(works)}{otherwise}.")


def _beside_tp(name: str, plan: Plan, world: int, tp: int, more: _Remedy) -> int:
    """The degree `cp` or `ep`, which takes its ranks from those that `tp` leaves."""
    degree, works = getattr(plan, name), divisors(world // tp)
    if degree in works:
        return int(degree)
    if isinstance(degree, int):
        cause = f"{f'times tp={tp} ' * (tp > 1)}does not divide {_world(plan, world)}"
        otherwise = more(degree * tp)
    else:
        cause, otherwise = _BY_SIZES, _GIVE_SIZES
    raise PlanError(f"{name}={degree!r} {cause}. Use {name}={_either(works)}, or {otherwise}.")


def _world(plan: Plan, ranks: int) -> str:
    return f"the world size{f' over pp={plan.pp}' * (plan.pp != 1)}, {ranks}"


def _check_ep(plan: Plan) -> None:
    if plan.ep == 1:
        return
    if isinstance(plan.ep, int) and plan.pp != 1:
        raise PlanError(f"ep={plan.ep} does not run in a pipeline, and pp={plan.pp}. Use ep=1 or pp=1.")
    if isinstance(plan.ep, int) and plan.kernels == "torch":
        raise PlanError(
            f"ep={plan.ep} needs parcomp's kernels, and kernels='torch' asks for plain operators. "
            "Use kernels='auto', or ep=1."
        )


def call_ranks(plan: Plan) -> int:
    """How many ranks compute one call together, under a resolved plan."""
    return settled(plan.tp) * settled(plan.cp) * settled(plan.pp)


def _shard(plan: Plan, world: int, tp: int, more: _Remedy) -> int:
    if plan.shard == "auto":
        return world // tp
    if world % (plan.shard * tp):
        times = f" times tp={tp}" * (tp > 1)
        raise PlanError(
            f"shard={plan.shard}{times} does not divide {_world(plan, world)}. Use "
            f"shard={_either(divisors(world // tp))}, or {more(plan.shard * tp)}."
        )
    return plan.shard


def divisors(number: int) -> tuple[int, ...]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


def _split_global_tokens(plan: Plan, data_size: int) -> Plan:
    """Make global_tokens = batch * accumulate * seq_len * data_size hold exactly."""
    tokens = plan.global_tokens
    if tokens is None:
        return plan
    if plan.seq_len is None:
        raise PlanError(f"global_tokens={tokens} cannot be split into rows without seq_len. Set seq_len too.")

    unit = plan.seq_len * data_size * (plan.batch or 1) * plan.accumulate
    factors = f"seq_len={plan.seq_len} x {data_size} data rank{'s' * (data_size > 1)}"
    factors += f" x batch={plan.batch}" if plan.batch else ""
    factors += f" x accumulate={plan.accumulate}" if plan.accumulate > 1 else ""
    # accumulate=1 is the default, so it cannot be told from an accumulate that is left to follow.
    if plan.batch and plan.accumulate > 1:
        if tokens != unit:
            raise PlanError(
                f"global_tokens={tokens} is not {factors}. "
                f"Use global_tokens={unit}, or leave batch or accumulate unset."
            )
        return plan

    times, rest = divmod(tokens, unit)
    if rest:
        nearest = tuple(n * unit for n in (times, times + 1) if n)
        raise PlanError(
            f"global_tokens={tokens} is not a multiple of {unit} ({factors}). "
            f"Use global_tokens={_either(nearest)}."
        )
    return replace(plan, accumulate=times) if plan.batch else replace(plan, batch=times)


def _splits(plan: Plan, data_size: int) -> bool:
    try:
        _split_global_tokens(plan, data_size)
    except PlanError:
        return False
    return True


def _either(values: tuple[object, ...]) -> str:
    *others, last = map(repr, values)
    return f"{', '.join(others)} or {last}" if others else last
