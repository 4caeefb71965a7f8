"""Runs tests/faults/job.py as processes of their own, since these faults end them."""

import contextlib
import re
import socket
import subprocess
import sys

from tests.ranks import ROOT, rank_environment

_GATHER = r"in the all-gather of the weights of layers\.3, in call 2"
# What rank 0 has to say, by what happens to rank 1.
SAYS = {
    "skip": (
        "the ranks are out of step",
        r"rank 0 on \S+: at the start of the backward of call 2",
        r"rank 1 on \S+: at the start of call 3",
    ),
    "stall": (rf"rank 0 waited for 3 s for rank 1 {_GATHER}", r"rank 1 on \S+: .*job.py:\d+ in stall"),
    "die": (rf"for rank 1 {_GATHER}", "rank 1: no answer"),
    "raise": (rf"rank 0 on \S+: {_GATHER}", "rank 1.* raised OutOfMemoryError: .* predicted a peak"),
    "refuse": ("for rank 1 at the start of call 2", "rank 1.* raised PlanError: batch=4 is declared"),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def started(arguments, environment, log, stdin=subprocess.DEVNULL):
    with open(log, "w") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=stdin, stdout=output, stderr=output
        )
    with process:
        try:
            yield process
        finally:
            process.terminate()  # not a kill, so that torchrun ends its ranks


class Pair:
    """Two ranks with no launcher, so that nothing but parcomp ends one when the other fails."""

    def __init__(self, stack, backend, fault, folder):
        self.fault, self.folder = fault, folder
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = [
            stack.enter_context(
                started(
                    ["-m", "tests.faults.job", fault, folder],
                    rank_environment(backend, rank) | job | {"RANK": str(rank)},
                    folder / f"log-{rank}",
                    subprocess.PIPE,
                )
            )
            for rank in range(2)
        ]

    def check(self, seconds):
        """Lets them run. Rank 0 fails, says why, and has read no number of a step that went wrong."""
        for process in self.processes:
            process.stdin.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in self.processes[: 1 if self.fault == "stall" else 2]:
                    process.wait(seconds)
            codes = [process.poll() for process in self.processes]
        finally:
            for process in self.processes:
                process.kill()
        logs = [(self.folder / f"log-{rank}").read_text() for rank in range(2)]
        shown = f"exit codes {codes}\n" + "\n\n".join(logs)
        assert codes[0] == 1 and (codes[1] or self.fault == "stall"), shown
        for pattern in SAYS[self.fault]:
            assert re.search(pattern, logs[0]), f"{pattern}\n{shown}"
        assert sorted(x.name for x in self.folder.glob("rank-*")) == ["rank-0-step-0", "rank-1-step-0"], shown
