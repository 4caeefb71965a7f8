"""The Triton kernels without a GPU. Each mode changes Triton for a whole process, so each gets its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.oracle import kernel_module

pytest.importorskip("triton")
HERE = Path(__file__).parent


def run_python(*arguments, **variables):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=HERE.parents[1], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built():
    return json.loads(run_python("-m", "tests.kernels.offline", TRITON_INTERPRET="0"))


def test_kernels_pass_their_twins_tests_in_the_interpreter():
    names = "norms", "rotary", "gated", "linear_gated", "cross_entropy", "cross_entropy_parts"
    names += "chains", "norm_rotary", "embedding", "experts"
    files = [HERE / f"test_{name}.py" for name in names]
    run_python("-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *files, TRITON_INTERPRET="1")


@pytest.mark.parametrize("arch", [80, 90])
def test_every_kernel_compiles(built, arch):
    names = "norm_forward", "norm_backward", "rotary", "gated", "cross_entropy_rows", "scale"
    names += "activation", "dropout", "strips", "norm_rotary_triton", "embedding"
    names += "permute", "gated_rows", "grouped"
    modules = map(kernel_module, names)
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    defined |= {"linear_gated_kernel"} if arch == 90 else set()
    assert {kernel["name"] for kernel in built if kernel["arch"] == arch and kernel["cubin_bytes"]} == defined


def test_kernels_load_16_bytes_at_a_time(built):
    # A few scalar loads fetch a token's angles or a narrow weight. A tile's would number at least 8.
    built = [kernel for kernel in built if not kernel["bulk_loads"]]
    assert [kernel for kernel in built if not kernel["wide_loads"] or kernel["scalar_loads"] >= 8] == []


def test_a_new_batch_or_length_compiles_nothing(built):
    assert [kernel for kernel in built if kernel["recompiled"]] == []


def test_twins_run_without_triton():
    run_python(
        "-c",
        "import sys; sys.modules['triton'] = None; import torch; from parcomp import kernels;"
        "assert kernels.gated(torch.ones(2, 8), 'silu').shape == (2, 4)",
    )


def test_the_gated_gemm_fits_hoppers_shared_memory(built):
    sizes = [kernel["shared_bytes"] for kernel in built if kernel["name"] == "linear_gated_kernel"]
    assert sizes and max(sizes) <= 227 * 1024


def test_the_grouped_gemms_fit_any_gpus_shared_memory(built):
    sizes = [kernel["shared_bytes"] for kernel in built if kernel["name"].startswith("grouped")]
    assert sizes and max(sizes) <= 99 * 1024
