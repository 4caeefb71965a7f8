"""The training loop, which is the same under every plan."""

import os
from collections.abc import Iterator
from itertools import islice

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

FIRST_RANK = os.environ.get("RANK", "0") == "0"
console = Console(quiet=not FIRST_RANK, highlight=False, markup=False, soft_wrap=True)


def train(model: nn.Module, batches: Iterator[Tensor], steps: int, lr: float) -> list[float]:
    """Trains a compiled causal language model behind a progress bar. Returns the loss of each step."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=max(1, steps // 10))
    losses: list[float] = []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        bar = progress.add_task("compiling", total=steps)
        for step in range(1, steps + 1):
            micro_batches = [
                {"input_ids": ids, "labels": ids} for ids in islice(batches, model.plan.accumulate)
            ]
            items = model.num_items(micro_batches)
            total = 0.0
            for batch in micro_batches:
                loss = model(**batch, num_items_in_batch=items).loss
                loss.backward()
                total += loss.detach()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()

            losses.append(mean_over_ranks(total))
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
            if step in (1, steps) or step % max(1, steps // 10) == 0:
                console.print(f"step {step:5d}   loss {losses[-1]:.4f}   gradient norm {norm.item():.2f}")
    return losses


def mean_over_ranks(value: Tensor) -> float:
    if not dist.is_initialized():
        return value.item()
    dist.all_reduce(value)
    return value.item() / dist.get_world_size()


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
