"""One script runs unchanged under `python` and under `torchrun`, and exits cleanly."""

import subprocess
import sys

import pytest

from tests.ranks import ROOT, clean_environment

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize(("launcher", "world"), [([], 1), (TORCHRUN, 2)], ids=["python", "torchrun"])
def test_script_trains_and_exits_cleanly(launcher, world):
    with subprocess.Popen(
        [sys.executable, *launcher, "-m", "tests.training.script"],
        cwd=ROOT,
        env=clean_environment() | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=240)
        finally:
            process.terminate()  # not a kill, so that torchrun ends its ranks
    assert process.returncode == 0, output
    assert all(f"rank {rank} of {world} matches" in output for rank in range(world)), output
