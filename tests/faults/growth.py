"""Trains on batches whose sizes keep changing, and reads what memory the process holds."""

import gc
import random
import sys
from itertools import chain
from typing import NamedTuple
from unittest import mock

import torch

import parcomp
from parcomp.monitor.memory import proc_bytes
from tests.faults.small import Small, batch
from tests.training.watching import live_bytes


class Held(NamedTuple):
    blocks: int  # of Python's allocator
    resident: int
    tensors: int
    reserved: int


def held(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    gc.collect()
    sys._clear_type_cache()  # It fills with the names of attributes, up to some thousands.
    host = sys.getallocatedblocks(), proc_bytes("/proc/self/status", "VmRSS") or 0
    if device.type == "cuda":
        return Held(*host, torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    return Held(*host, live_bytes(), 0)


# A pipeline remembers its microbatches for the last 1,024 sizes. The warm-up fills a smaller cache.
@mock.patch("parcomp.staged_executables._MOST_COUNTED", 16)
def check_no_growth(steps, warm_up, **plan):
    model = parcomp.compile(Small(), parcomp.Plan(batch=16, seq_len=64, **plan), example=batch(0))
    optimizer, sizes = torch.optim.AdamW(model.parameters(), fused=True), random.Random(model.data_rank)

    def train(shapes):
        for rows, length in shapes:
            model.num_items([batch(0, rows, length)])
            model(*batch(rows, rows, length)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return held(next(model.parameters()).device)

    def drawn(count):
        """No two in a row are alike, which would begin CUDA graphs."""
        return ((sizes.randint(1, 8) + step % 2 * 8, sizes.randint(2, 64)) for step in range(count))

    # The largest, and those so small that they may need a trace of their own.
    before = train(chain([(16, 64), (1, 64), (1, 3), (1, 2)], drawn(warm_up)))
    after = train(drawn(steps))
    shown = f"{before} grew to {after}"
    assert after.tensors <= before.tensors and after.reserved <= before.reserved, shown
    # One object that each step left behind would be `steps` blocks.
    assert after.blocks - before.blocks < steps // 2, shown
    assert after.resident - before.resident < 2**24, shown
