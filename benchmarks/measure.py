"""Builds one contender's training step and measures it. It changes its process, so each gets a new one."""

import contextlib
import gc
import importlib.util
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import parcomp
from benchmarks import peers
from benchmarks.cases import Case, Contender
from benchmarks.report import Result
from benchmarks.weights import draw_weights, empty_llama, install
from benchmarks.wire import SeededWire, by_parameter, by_rank
from parcomp.cost.detect import detect
from parcomp.measure.wire import Wire, fake_world, standing_in

#: The cold step, one with optimizer state in place, and one in which a CUDA graph is captured.
WARM_UP = 3
LEARNING_RATE = 1e-5
# What is entered here lasts as long as the process.
_FOR_GOOD = contextlib.ExitStack()


def obstacle(contender: Contender, device: str) -> str | None:
    """Why this contender cannot take part here, if it cannot."""
    if contender.liger and importlib.util.find_spec("liger_kernel") is None:
        return "liger-kernel is not installed"
    if (contender.liger or contender.cuda_graph) and device != "cuda":
        return "needs a GPU"
    return None


def plan_of(case: Case, contender: Contender, device: torch.device) -> parcomp.Plan:
    """Sharded, it gathers as the peers do: flat, which the wire's layout needs, and again for backward."""
    return parcomp.Plan(
        **case.plan_fields(),
        cluster=detect(device, case.gpus_per_node),
        recompute=contender.recompute,
        collectives="flat",
        keep_gathered=0 if case.ranks > 1 else "auto",
    )


def build(case: Case, contender: Contender, device: torch.device) -> tuple[peers.Step, Wire | None]:
    _FOR_GOOD.enter_context(fake_world(case.ranks))
    sharded = case.ranks > 1
    model = empty_llama(case.config)
    weights = draw_weights(model, device, repeat=sharded)
    wire = (
        SeededWire(weights, by_parameter if contender.engine == "parcomp" else by_rank) if sharded else None
    )
    if wire:
        _FOR_GOOD.enter_context(standing_in(wire))

    def loss_of(tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, labels=tokens).loss

    forward: Callable[[Tensor], Tensor] = loss_of
    if contender.engine == "fsdp2":
        peers.fsdp2(install(model, weights), contender)
    elif contender.engine == "whole":
        forward = peers.whole_model_loss(install(model, weights))
    else:
        plan = plan_of(case, contender, device)
        if sharded:
            parcomp.compile(model, plan, seed=0)
            with torch.no_grad():
                for name, parameter in model.named_parameters():
                    parameter.copy_(weights[name])
        else:
            parcomp.compile(install(model, weights), plan)

    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (case.batch, case.length), generator=generator).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=LEARNING_RATE, fused=True, capturable=contender.cuda_graph
    )

    def train() -> Tensor:
        loss = forward(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = train if contender.engine == "parcomp" else peers.with_fastest_attention(train)
    return (peers.Graphed(step, WARM_UP - 1) if contender.cuda_graph else step), wire


def measure(case: Case, contender: Contender, device: torch.device) -> tuple[Result, peers.Step]:
    cuda = device.type == "cuda"
    synchronize = torch.cuda.synchronize if cuda else torch.cpu.synchronize
    synchronize()  # Also creates the CUDA context, which is nobody's cost.
    start = time.perf_counter()
    step, wire = build(case, contender, device)
    gc.collect()
    synchronize()
    setup_s = time.perf_counter() - start

    seconds, losses = [], []
    for index in range(WARM_UP + case.steps):
        # A replayed CUDA graph allocates nothing, so the peak has to include the step that captures it.
        if index == WARM_UP - 1:
            gc.collect()
            if cuda:
                torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = step()
        synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())

    result = Result(
        contender.name,
        step_ms=[1000 * s for s in seconds[WARM_UP:]],
        losses=losses,
        cold_s=setup_s + seconds[0],
        machine=f"{torch.cuda.get_device_name() if cuda else 'CPU'}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}",
    )
    if cuda:
        result.peak_gib = (torch.cuda.max_memory_allocated() - (wire.nbytes if wire else 0)) / 2**30
    return result, step


def top_kernels(step: peers.Step, device: torch.device, count: int = 25) -> str:
    """Where one step's time goes: by CUDA kernel, or on a CPU by operator."""
    cuda = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as profiler:
        step().item()
    rows = [
        ((event.self_device_time_total if cuda else event.self_cpu_time_total) / 1000, event.count, event.key)
        for event in profiler.key_averages()
        if (event.device_type == DeviceType.CUDA) == cuda and not event.is_user_annotation
    ]
    rows = sorted((row for row in rows if row[0] > 0), reverse=True)
    total = (sum(row[0] for row in rows), sum(row[1] for row in rows), "in all")
    return "\n".join(f"  {ms:9.2f} ms {calls:6d}x  {key[:100]}" for ms, calls, key in (*rows[:count], total))
