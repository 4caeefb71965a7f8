"""Attention's Triton kernels without a GPU: run in the interpreter, and compiled for A100 and H100.

Triton chooses between the two when it is imported, so each runs in a process of its own.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from parcomp.kernels import attention_kernels, attention_triton, share_attention, share_attention_backward
from parcomp.kernels.attention import attention, attention_backward
from parcomp.kernels.attention_tilings import HOPPER_TILINGS, TILINGS
from tests.kernels.test_attention import DROPPED, MASKED, PLAIN, Case, cases, check
from tests.kernels.test_attention_share import DROPPED as DROPPED_SHARE
from tests.kernels.test_attention_share import SHARED, check_shares, choosing_triton

triton = pytest.importorskip("triton")

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
LEFT_TO_GPUS = {"one row", "one kv head", "misaligned", "broadcast", "window as long as the row"}
EVERYTHING = replace(DROPPED["everything"], length=80)


def process(interpret):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret))):
            pool.submit(always_choose_triton).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def interpreter():
    yield from process(interpret=True)


@pytest.fixture(scope="module")
def compiler():
    yield from process(interpret=False)


def always_choose_triton():
    torch.use_deterministic_algorithms(True)  # New tensors hold NaN, so reading unwritten memory shows.
    import_module("parcomp.kernels.attention")._choose_path = lambda *_: attention_triton.TRITON


def interpret(case, dtype, apart=False, check=check):
    # Only `for` loops are pipelined on a GPU, but the interpreter cannot turn their bounds into integers.
    def scalar_range(*bounds):
        return range(*(bound if isinstance(bound, int) else bound.handle.data.item() for bound in bounds))

    tilings = {key: (*row[:2], row[2]._replace(apart=apart)) for key, row in TILINGS.items()}
    with (
        mock.patch.object(attention_kernels, "range", scalar_range, create=True),
        mock.patch.dict(TILINGS, tilings),
        np.errstate(over="ignore"),
        choosing_triton(),
    ):
        check(case, dtype, "triton")


def assert_launchable(name, kind, value):
    """Only a real launch would notice that a compiled parameter cannot hold its argument."""
    assert value is not None or kind == "constexpr", f"{name} is None, and compiled as {kind}"
    assert kind != "i32" or value < 2**31, f"{name} overflows i32"


def compile_for(capability, dtype, calls, shared=False):
    """The shared memory and use of tf32 of each distinct kernel that these calls would launch."""
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=int
    )
    triton.runtime.driver.set_active(driver)
    binaries = {}

    def build(kernel, grid):
        def launch(*arguments, **options):
            binary = kernel.warmup(*arguments, grid=grid, **options)
            for (name, kind), value in zip(binary.src.signature.items(), arguments, strict=False):
                assert_launchable(name, kind, value)
            binaries[binary.hash] = binary.metadata.shared, ".tf32" in binary.asm["ptx"]

        return launch

    tilings = HOPPER_TILINGS if capability == 90 else {}
    with mock.patch.object(triton.JITFunction, "__getitem__", build), mock.patch.dict(TILINGS, tilings):
        for case in calls:
            q, k, v, grad = case.tensors(dtype, "cpu")
            arguments = case.arguments("cpu")
            if shared:
                with choosing_triton():
                    own = q[:, : case.length // 2]
                    found = share_attention(own, k, v, *arguments, chunks=(1, 2))
                    share_attention_backward(own, own, k, v, *found, *arguments, chunks=(1, 2))
            else:
                attention_backward(grad, q, k, v, *attention(q, k, v, *arguments), *arguments)
    return list(binaries.values())


def small(case):
    """The interpreter takes milliseconds a tile."""
    length, window = min(case.length, 50), -(-case.window // 3)
    return replace(case, length=length, window=window, heads=2, groups=case.groups // 2)


@cases({name: small(case) for name, case in (PLAIN | MASKED).items() if name not in LEFT_TO_GPUS})
def test_kernels_match_a_dense_mask(interpreter, case):
    interpreter(interpret, case, torch.float32)


@pytest.mark.parametrize("dim", [8, 96, 256])
def test_half_precision_tilings_match_a_dense_mask(interpreter, dim):
    # The interpreter has no arithmetic in bf16. fp16 takes the same tilings and casts.
    interpreter(interpret, replace(MASKED["everything"], dim=dim, length=140, batch=1), torch.float16)


@cases(
    {
        "documents": Case(packed=True),
        "left padding": Case(padding="left"),
        "bidirectional right padding": Case(padding="right", causal=False),
        "window": Case(window=110, padding="left"),
    }
)
def test_tiles_that_need_no_mask_are_found_among_the_others(interpreter, case):
    interpreter(interpret, replace(case, length=200, heads=1, groups=1), torch.float32)


def test_more_heads_than_run_together_and_keys_apart_from_values(interpreter):
    interpreter(interpret, Case(batch=1, length=20, heads=10, groups=5, softcap=2.0), torch.float32, True)


def test_dropout_is_the_same_in_all_three_kernels(interpreter):
    interpreter(interpret, replace(DROPPED["everything"], length=128, dim=128), torch.float16)


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(
    ("size", "dim"), [(2, 64), pytest.param(2, 128, marks=pytest.mark.slow), (2, 256), (4, 128)]
)
def test_kernels_compile_and_fit_shared_memory(compiler, capability, size, dim):
    dtype = {2: torch.bfloat16, 4: torch.float32}[size]
    binaries = compiler(compile_for, capability, dtype, [replace(EVERYTHING, dim=dim, dropout=0.0)])
    assert len(binaries) == 3 + (HOPPER_TILINGS if capability == 90 else TILINGS)[size, dim][2].apart
    assert all(shared <= SHARED_BYTES[capability] and not tf32 for shared, tf32 in binaries)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "documents and holes")) for x in SHARED]
)
def test_shares_of_the_queries_add_up_to_the_whole(interpreter, name):
    case = replace(SHARED[name], batch=1, heads=2, groups=1)
    interpreter(interpret, case, torch.float32, False, check_shares)


@pytest.mark.slow
def test_a_shares_dropout_is_the_same_in_all_three_kernels(interpreter):
    interpreter(interpret, DROPPED_SHARE, torch.float32, False, check_shares)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_for_a_share_of_the_queries(compiler, capability):
    calls = [replace(EVERYTHING, dim=128, length=length, window=20) for length in (64, 80)]
    binaries = compiler(compile_for, capability, torch.bfloat16, calls, True)
    assert len(binaries) == 3 + (HOPPER_TILINGS if capability == 90 else TILINGS)[2, 128][2].apart
    assert all(shared <= SHARED_BYTES[capability] for shared, _ in binaries)


def test_kernels_compile_with_every_option_off(compiler):
    assert len(compiler(compile_for, 90, torch.bfloat16, [PLAIN["causal"]])) == 3


def test_a_new_length_window_or_seed_compiles_nothing(compiler):
    calls = [replace(EVERYTHING, length=length, window=length // 2) for length in (4, 34, 64)]
    calls += [replace(EVERYTHING, length=1, padding="row"), replace(EVERYTHING, causal=False, window=0)]
    assert len(compiler(compile_for, 90, torch.bfloat16, calls)) == 3
