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
from tests.kernels.oracle import ACTIVATIONS, force_triton, kernel_module


def call_every_operator(batch, length):
    def new(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    for width in (128, 16384):
        x, weight = new(batch, length, width), new(width)
        kernels.rms_norm_backward(x, x, weight, kernels.rms_norm(x, weight, 1e-5)[1], 0.0, True, x)
        rstd = kernels.rms_norm(x, weight, 1e-5, add_to_input=x)[1]
        kernels.rms_norm_backward_and_output(x, x, weight, rstd, 0.0, True, x)
        kernels.layer_norm_backward(x, x, weight, *kernels.layer_norm(x, weight, weight, 1e-5)[1:], True)
    for activation in ACTIVATIONS:
        gate_up = new(batch, length, 2 * 11008)
        kernels.gated_backward(kernels.gated(gate_up, activation), gate_up, activation)
    kernels.gated_backward_and_output(kernels.gated(gate_up, "silu"), gate_up, "silu")
    if triton.runtime.driver.active.get_current_target().arch == 90:
        for activation in ACTIVATIONS:
            module, arguments = kernel_module("linear_gated"), (new(batch, length, 512), new(2000, 512))
            module.launch_backward(module.launch(*arguments, activation, 132), *arguments, activation, 132)
    table = new(1, length, 64)
    q, k, v = kernels.split_rotary(new(batch, length, 48 * 64), table, table, 32, 8)
    kernels.split_rotary(new(batch, length, 48 * 64), table, table, 32, 8, overwrite=True)
    kernels.split_rotary_backward(q, k, v, table, table)
    kernels.rotary_backward(kernels.rotary(q, table, table), table, table)
    x, labels = new(batch, length, 8), torch.zeros(batch, length, dtype=torch.int64)
    for vocab in (50257, 128256):
        dw = kernels.linear_cross_entropy(x, new(vocab, 8), None, labels, -100, True, True)[3]
    for part in (None, None), ([1, 50257, 16753], lambda tensor: tensor.expand(3, -1)):
        kernels.linear_cross_entropy(x, new(16753, 8), None, labels, -100, True, True, 0.125, 30.0, *part)
    kernels.scale_gradient(dw, torch.tensor(0.5), torch.bfloat16)
    call_every_chain(batch, length)
    call_every_expert(batch * length)


def call_every_expert(tokens):
    dtype = torch.bfloat16
    x, weight = torch.zeros(tokens, 2048, dtype=dtype), torch.zeros(6, 1536, 2048, dtype=dtype)
    order, places, ends = kernels.route(torch.zeros(tokens, 4, dtype=torch.int64), 6)
    rows, scales = kernels.permute(x, order, places), torch.zeros(4 * tokens)
    kernels.unpermute(kernels.reorder(rows, order, places), order, places)
    gate_up = kernels.grouped_linear(rows, weight, ends)
    kernels.gated_rows_backward_and_output(
        kernels.gated_rows(gate_up, scales, "silu"), gate_up, scales, "silu"
    )
    kernels.grouped_input_grad(gate_up, weight, ends)
    kernels.grouped_weight_grad(gate_up, rows, ends, out=torch.empty(weight.shape))


def call_every_chain(batch, length):
    x, weight = (
        torch.zeros(batch, length, 1600, dtype=torch.bfloat16),
        torch.zeros(1600, dtype=torch.bfloat16),
    )
    kernels.activation_backward_and_output(kernels.activation(x, "gelu_tanh"), x, "gelu_tanh", True)
    kernels.dropout_backward(*kernels.dropout_add(x, x, 0.1), 0.1, True)
    kernels.join_gradients([x, x, x])
    kernels.linear_bias_grad(x)
    rstd = kernels.rms_norm_add(x, weight, x, 1e-5)[1]
    kernels.layer_norm_backward_and_output(x, x, weight, rstd, rstd, True, weight)
    kernels.embedding_grad(x, torch.zeros(batch, length, dtype=torch.int64), 9, out=torch.zeros(9, 1600))
    table = x.new_zeros(1, length, 128)
    inputs = x.new_zeros(batch, length, 32 * 128), weight[:128], weight[:128], table, table
    q, k = kernels.norm_rotary(*inputs, 16, 8, 1e-5)
    kernels.norm_rotary_backward(q, k, k, *inputs, 1e-5, 0.0, True)


def call_with_64_bit_sizes():
    x = torch.empty(2, 2**19 + 1, 32, 128, dtype=torch.bfloat16, device="meta")
    kernels.rotary(x, x[:, :, 0], x[:, :, 0])
    kernels.scale_gradient(x, x.new_empty((), dtype=torch.float32), x.dtype)
    far_apart = x.flatten(1)[:, :128]
    kernels.gated_backward(kernels.gated(far_apart, "silu"), far_apart, "silu")
    rstd = kernels.rms_norm(far_apart, far_apart[0], 1e-5)[1]
    kernels.rms_norm_backward(far_apart, far_apart, far_apart[0], rstd, 0.0, True, far_apart)


def main():
    launch, built = triton.JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        built[kernel.hash] = kernel
        for value, (name, kind) in zip(args, kernel.src.signature.items(), strict=False):
            assert kind != "i32" or value < 2**31, f"{kernel.name} takes {name}={value} in 32 bits"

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
            "shared_bytes": kernel.metadata.shared,
            "bulk_loads": kernel.asm["ptx"].count("cp.async.bulk"),
            "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", kernel.asm["ptx"])),
            "scalar_loads": len(re.findall(r"ld\.global\S*\.b16", kernel.asm["ptx"])),
            "recompiled": kernel not in first,
        }
        for kernel in built.values()
    ]
    call_with_64_bit_sizes()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
