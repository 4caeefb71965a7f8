"""Compiles the operators' launches for GPUs that are not there, and prints what was built as JSON.

It replaces Triton's driver, so it runs as a program: `python -m tests.kernels.offline`.
"""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from parcomp import kernels
from tests.kernels.oracle import ACTIVATIONS, force_triton


def call_every_operator(batch, length):
    def new(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    for width in (128, 16384):
        x, weight = new(batch, length, width), new(width)
        kernels.rms_norm_backward(x, x, weight, kernels.rms_norm(x, weight, 1e-5)[1], 0.0, True, x)
        kernels.layer_norm_backward(x, x, weight, *kernels.layer_norm(x, weight, weight, 1e-5)[1:], True)
    for activation in ACTIVATIONS:
        gate_up = new(batch, length, 2 * 11008)
        kernels.gated_backward(kernels.gated(gate_up, activation), gate_up, activation)
    table = new(1, length, 64)
    q, k, v = kernels.split_rotary(new(batch, length, 48 * 64), table, table, 32, 8)
    kernels.split_rotary_backward(q, k, v, table, table)
    kernels.rotary_backward(kernels.rotary(q, table, table), table, table)
    labels = torch.zeros(batch, length, dtype=torch.int64)
    dw = kernels.linear_cross_entropy(new(batch, length, 8), new(50257, 8), None, labels, -100, True, True)[3]
    kernels.scale_gradient(dw, torch.tensor(0.5), torch.bfloat16)


def main():
    launch, built = triton.JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        built[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    force_triton(setattr)
    for arch in (80, 90):
        driver = SimpleNamespace(
            get_current_device=lambda arch=arch: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
        )
        triton.runtime.driver.set_active(driver)
        call_every_operator(2, 16)
    first = list(built.values())
    for batch, length in ((1, 1), (3, 7)):
        call_every_operator(batch, length)
    report = [
        {
            "name": kernel.name,
            "arch": kernel.metadata.target.arch,
            "cubin_bytes": len(kernel.asm["cubin"]),
            "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])),
            "recompiled": kernel not in first,
        }
        for kernel in built.values()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
