"""Mixtures of experts."""

import torch
import torch.nn.functional as F

from tests.differential.parts.registry import EXPERTS, WIDTH, linear, part, weight


def mixture(name, chosen, early=False, balanced=False):
    """In both forms that transformers has had, and with its grouped GEMM: torch's traces only in bf16."""

    def apply(m, x, y, s):
        from transformers.integrations import moe  # noqa: F401

        grouped, flat = torch.ops.transformers.grouped_mm_fallback, x.tanh().flatten(0, 1)
        shares = m.router(flat).softmax(-1)
        scales, choices = shares.topk(chosen)
        keys, order = choices.reshape(-1).sort()
        ends = keys.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        gate, up = grouped(flat[order // chosen], m.wide, ends).chunk(2, -1)
        rows = grouped(F.silu(gate) * up, m.narrow.transpose(1, 2), ends)
        if early:
            places = torch.empty_like(order)
            places[order] = torch.arange(order.shape[0])
            slots = (rows * scales.reshape(-1)[order].unsqueeze(-1))[places].view(-1, chosen, WIDTH)
        else:
            slots = torch.empty_like(rows).index_copy(0, order, rows).view(-1, chosen, WIDTH)
            slots = slots * scales.unsqueeze(-1)
        if balanced:
            s.penalties.append(shares.mean(0).square().sum())
        return y + 4 * slots.sum(1).view(x.shape)

    matrices = {"wide": weight(EXPERTS, WIDTH, 24), "narrow": weight(EXPERTS, WIDTH, 12)}
    part("experts", name, apply, router=linear(outputs=EXPERTS), **matrices)


mixture("mixture", 2)
mixture("mixture, weighted early", 2, early=True)
mixture("mixture with a balancing loss", 3, balanced=True)
mixture("one expert a token", 1)
