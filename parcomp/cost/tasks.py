"""What each task of a schedule does, as stages, and how long the host takes to issue it."""

from collections.abc import Hashable
from typing import NamedTuple

from parcomp.cost import network
from parcomp.cost.estimate import Transfer
from parcomp.cost.job import Job
from parcomp.cost.network import Load, Stage
from parcomp.cost.operators import PassTimes, kernel_seconds, price_pass
from parcomp.cost.work import ATEN_CALL, Kernel
from parcomp.ir.graph import val
from parcomp.ir.program import Program, Segment
from parcomp.ir.schedule import Action, Phase, Task
from parcomp.runtime.fp8 import table_of
from parcomp.runtime.shards import DTYPES, MASTER_DTYPE
from parcomp.runtime.storage import Flat

_MASTER = MASTER_DTYPE.itemsize
_COMPUTING = Load(processors=1.0)
# The host's time, in launches: for a side stream's events and views, and for each parameter's `.grad`.
_SIDE_TASK, _PER_PARAMETER = 1.0, 2 * ATEN_CALL


class Priced(NamedTuple):
    stages: tuple[Stage, ...]  # one or more
    host_s: float
    transfers: tuple[Transfer, ...] = ()
    model_flops: float = 0.0


_FREE = Priced((Stage(0.0, Load()),), 0.0)


class Prices:
    """The tasks of one program under one job. Tasks that do the same are priced once."""

    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job, plan = program, job, job.plan
        self._shard = job.number(plan.shard)
        self._on_host = plan.offload in ("optimizer", "all")
        self._launch_s = job.cluster.constants.launch_us * 1e-6
        self._known: dict[Hashable, Priced] = {}
        self._passes: dict[tuple[Segment, Phase], PassTimes] = {}

    def of(self, task: Task) -> Priced:
        action, key = task.action, self._key(task)
        if key not in self._known:
            self._known[key] = _PRICES[action](self, task) if action in _PRICES else _FREE
        return self._known[key]

    def _key(self, task: Task) -> Hashable:
        """By the ids of enums, since they hash slowly and there are thousands of tasks."""
        action = task.action
        if action is Action.GATHER or action is Action.REDUCE:
            unit = self._program.storage.units[task.subject]
            in_fp8 = unit.trained.vectors_at, unit.frozen.vectors_at, self._surveys(task)
            sizes = unit.trained.size, unit.frozen.size, unit.trained.experts, unit.frozen.experts
            return id(action), sizes, len(unit.trained.slots), in_fp8
        if action in _OF_A_STEP:
            return id(action), self._program.steps[task.subject].segment, id(task.phase), task.part
        return id(action)

    def optimizer_seconds(self, lead_s: float) -> float:
        """A fused step reads the gradient, and reads and writes the weight and the state.

        The host prepares it while the GPU, which is `lead_s` behind, finishes backward.
        """
        job, units = self._job, self._program.storage.units
        if not any(self._program.reached):
            return 0.0
        moved = sum(x.trained.own(self._shard) for x in units) * (3 * _MASTER + 2 * job.plan.optimizer_bytes)
        issuing = sum(len(x.trained.slots) for x in units) * _PER_PARAMETER * self._launch_s
        if self._on_host:
            return issuing + moved / network.host_memory_bytes_per_second(job)
        return max(issuing - lead_s, kernel_seconds(Kernel(moved), job))

    def _pass(self, task: Task) -> PassTimes:
        key = self._program.steps[task.subject].segment, task.phase
        if key not in self._passes:
            self._passes[key] = price_pass(*key, self._job)
        return self._passes[key]

    def _compute(self, task: Task) -> Priced:
        priced, start, stop = self._pass(task), task.calls.start, task.calls.stop
        inner = (x.transfer for at, stages in priced.inner.items() if at in task.calls for x in stages)
        return Priced(
            (Stage(priced.device_s[stop] - priced.device_s[start], _COMPUTING),),
            priced.host_s[stop] - priced.host_s[start],
            tuple(filter(None, inner)),
            priced.model_flops * (task.part == 0),
        )

    def _exchange(self, task: Task) -> Priced:
        return self._aside([self._pass(task).exchanges[task.calls.start]])

    def _gather(self, task: Task) -> Priced:
        job, unit = self._job, self._program.storage.units[task.subject]
        stages, usual = self._survey() if self._surveys(task) else [], DTYPES[job.plan.precision].itemsize
        if unit.trained.size and self._on_host:
            stages.append(network.host_copy("reload", unit.trained.own(self._shard) * _MASTER, job))
        for flat, kept in ((unit.trained, _MASTER), (unit.frozen, usual)):
            width, own = usual if flat.vectors_at is None else 1, flat.own(self._shard)
            if own and width != kept:
                stages.append(self._kernel(own * (kept + width)))
            elif flat.experts and flat.expert_shard == 1 < self._shard:
                stages.append(self._kernel(2 * flat.experts * width))  # into the layer's buffer
            for kind, size, ranks in self._sections(flat):
                if ranks > 1:
                    stages.append(
                        network.collective("all_gather", f"{kind}shard", size * width, job, size // ranks)
                    )
        return self._aside(stages)

    def _sections(self, flat: Flat) -> list[tuple[str, int, int]]:
        """For each: how its groups' names begin, its elements, and the ranks that they are split over."""
        both = ("expert ", flat.experts, flat.expert_shard), ("", flat.size - flat.experts, self._shard)
        return [section for section in both if section[1]]

    def _surveys(self, task: Task) -> bool:
        return self._program.storage.fp8 and task.subject == 0 and task.phase is Phase.FORWARD

    def _survey(self) -> list[Stage]:
        """Before a call's first gather, ranks read their slices of what they gather in fp8 for its scales."""
        job, (entries, count, size) = self._job, table_of(self._program.storage)
        if not entries:
            return []
        masters, frozen = (
            sum(x.flat.size for (_, trained), x in entries.items() if trained is kind) * width / self._shard
            for kind, width in ((True, _MASTER), (False, DTYPES[job.plan.precision].itemsize))
        )
        stages = [self._kernel(frozen + masters * (not self._on_host))]
        if self._on_host:
            stages.append(Stage(masters / network.host_memory_bytes_per_second(job), Load()))
        for group, elements in (("shard", size), ("tp", count)):
            if network.group(group, job).ranks > 1:
                stages.append(network.collective("all_reduce", group, elements * _MASTER, job))
        return stages

    def _reduce(self, task: Task) -> Priced:
        job, flat, stages = self._job, self._program.storage.units[task.subject].trained, []
        width, own = DTYPES[job.plan.reduce].itemsize, flat.own(self._shard)
        for kind, size, ranks in self._sections(flat):
            part = size // ranks
            if ranks > 1:
                stages.append(network.collective("reduce_scatter", f"{kind}shard", size * width, job, part))
            stages += [self._kernel(2 * part * width)] * bool(kind)  # the division by ep
            if network.group(f"{kind}replicas", job).ranks > 1:
                stages.append(network.collective("all_reduce", f"{kind}replicas", part * width, job))
        # The mean call of a step: the first widens its gradient to `.grad`, and the others add to that.
        first = 1 / job.plan.accumulate
        widened, added = (width + _MASTER) * (width != _MASTER), width + 2 * _MASTER
        if self._on_host:
            # `.grad` comes up to the device for the sum.
            stages += [network.host_copy("reload", round((1 - first) * own * _MASTER), job)] * (first < 1)
        if moved := own * (first * widened + (1 - first) * added):
            stages.append(self._kernel(moved))
        if self._on_host:
            stages.append(network.host_copy("offload", own * _MASTER, job))
        return self._aside(stages, len(flat.slots) * _PER_PARAMETER)

    def _sum_copies(self, task: Task) -> Priced:
        slots = [slot for _, trained, slot in self._program.storage.slots() if trained and slot.has_copies]
        size = sum(slot.stop - slot.offset for slot in slots) * _MASTER // self._shard
        return self._aside([network.collective("all_reduce", "tp", size, self._job)], len(slots) * ATEN_CALL)

    def _host_copy(self, task: Task) -> Priced:
        values = self._program.steps[task.subject].segment.offloaded
        size = sum(self._job.bytes(val(x)) for x in values)
        return self._aside([network.host_copy(task.action.value, size, self._job)], len(values))

    def _kernel(self, moved: float) -> Stage:
        return Stage(kernel_seconds(Kernel(moved), self._job), _COMPUTING)

    def _aside(self, stages: list[Stage], calls: float = 0.0) -> Priced:
        transfers = tuple(stage.transfer for stage in stages if stage.transfer)
        calls += _SIDE_TASK + len(transfers) + ATEN_CALL * (len(stages) - len(transfers))
        return Priced(tuple(stages) or _FREE.stages, calls * self._launch_s, transfers)


_OF_A_STEP = (Action.COMPUTE, Action.EXCHANGE, Action.OFFLOAD, Action.RELOAD)
_PRICES = {
    Action.COMPUTE: Prices._compute,
    Action.EXCHANGE: Prices._exchange,
    Action.GATHER: Prices._gather,
    Action.REDUCE: Prices._reduce,
    Action.SUM_COPIES: Prices._sum_copies,
    Action.OFFLOAD: Prices._host_copy,
    Action.RELOAD: Prices._host_copy,
}
