"""Starts ranks on this machine, calls a function on each, and ends them all whatever happens."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from parcomp.errors import ParcompError

Result = TypeVar("Result")

_POLL_S = 0.05
# One rank's failure makes its peers fail. This is how long they get, so that the cause can be picked out.
_GRACE_S = 1.0
_LOG_LINES, _STACK_LINES = 30, 10
_NOT_INHERITED = ("MASTER_", "TORCHELASTIC_", "NCCL_COMM_ID", "NCCL_HOSTID", "TORCH_ALLOW_TF32")


class RankFailure(Exception):
    """A rank died, hung, or raised something other than a refusal."""


@dataclass(frozen=True)
class Reply:
    """What a rank leaves behind: a value, a refusal, or the traceback of any other exception."""

    value: Any = None
    refusal: ParcompError | None = None
    crash: str | None = None


def launch(call: Callable[[], Result], ranks: int, gpus: int, timeout: float) -> list[Result]:
    """Each rank's result of the picklable `call`, made in a process group: gloo if `gpus` is 0."""
    with tempfile.TemporaryDirectory(prefix="parcomp-") as name, contextlib.ExitStack() as running:
        folder = Path(name)
        try:
            torch.save(call, folder / "call")
        except (pickle.PicklingError, AttributeError, TypeError, OSError, RuntimeError) as error:
            raise ParcompError(f"cannot save the model's values and example for the ranks: {error}") from None
        processes = []
        for rank in range(ranks):
            processes.append(_start(folder, rank, environment(rank, ranks, gpus), "nccl" if gpus else "gloo"))
            running.callback(_end, processes[-1])
        return _collect(folder, processes, timeout)


def environment(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    variables = {"OMP_NUM_THREADS": str(max(1, min(4, cores // ranks)))}
    variables |= {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    variables |= {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "LOCAL_RANK": str(rank % gpus if gpus else rank),
        "GLOO_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    if not gpus:
        return variables | {"CUDA_VISIBLE_DEVICES": ""}
    variables |= {"NCCL_SOCKET_IFNAME": loopback, "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
    if ranks > gpus:  # NCCL refuses two ranks on one card unless it takes them to be on different hosts.
        variables["NCCL_HOSTID"] = f"parcomp-{rank}"
    return variables


def _start(folder: Path, rank: int, variables: dict[str, str], backend: str) -> subprocess.Popen[bytes]:
    with open(folder / f"log-{rank}", "wb") as log:
        # In a session of its own, a rank hears no Ctrl-C, and its children can be ended with it.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "parcomp.verify.worker", str(folder), backend],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def _collect(folder: Path, processes: list[subprocess.Popen[bytes]], timeout: float) -> list[Any]:
    replies: dict[int, Reply] = {}
    deadline = time.monotonic() + timeout
    while len(replies) < len(processes) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        for rank in range(len(processes)):
            if rank not in replies and (path := folder / f"reply-{rank}").exists():
                reply = replies[rank] = pickle.loads(path.read_bytes())
                if reply.refusal or reply.crash:
                    deadline = min(deadline, time.monotonic() + _GRACE_S)
        for rank, process in enumerate(processes):
            if (code := process.poll()) is not None:
                how = (
                    f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
                )
                raise RankFailure(f"rank {rank} died {how}.{_log(folder, rank)}")
    for rank, reply in replies.items():
        if reply.crash:
            raise RankFailure(f"rank {rank} failed:\n{reply.crash}")
    for reply in replies.values():
        if reply.refusal:
            raise reply.refusal
    if late := [rank for rank in range(len(processes)) if rank not in replies]:
        for rank in late:
            processes[rank].send_signal(signal.SIGUSR1)  # It answers by writing its stack.
        time.sleep(_GRACE_S)
        raise RankFailure(
            f"no result from rank {', '.join(map(str, late))} after {timeout:g} s. "
            "If the machine is only slow, raise --timeout." + "".join(_stack(folder, rank) for rank in late)
        )
    return [replies[rank].value for rank in range(len(processes))]


def _log(folder: Path, rank: int) -> str:
    lines = (folder / f"log-{rank}").read_text(errors="replace").strip().splitlines()
    return "\n  ".join([f"\nRank {rank} last wrote:", *lines[-_LOG_LINES:]]) if lines else ""


def _stack(folder: Path, rank: int) -> str:
    path = folder / f"stack-{rank}"
    frames = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
    return "\n".join([f"\nRank {rank} was at, innermost first:", *frames[:_STACK_LINES]]) if frames else ""
