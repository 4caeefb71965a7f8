"""A pool of long-lived worker processes that run a function as the ranks of a real process group.

Importing torch in four fresh processes costs more than most tests do, so the workers outlive the tests.
"""

import contextlib
import faulthandler
import functools
import gc
import inspect
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_WORLD = 8
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

# What a worker keeps from call to call, such as a compiled model. It is emptied with the process group.
kept = {}


class RankError(Exception):
    """A rank hung, died, or raised something that cannot be sent between processes."""


def clean_environment():
    """This process's environment for a single-threaded child that belongs to no job."""
    dropped = (*LAUNCHER_VARIABLES, "TRITON_INTERPRET")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def rank_environment(backend, rank):
    # Different hash seeds expose any schedule that depends on the order of a set.
    environment = clean_environment() | {"PYTHONHASHSEED": str(rank + 1)}
    if backend == "gloo":
        return environment | {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": str(rank)}
    # NCCL refuses two ranks on one card unless it takes them to be on different hosts.
    return environment | {
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"parcomp-test-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


class Worker:
    """The pool's end of one worker process."""

    def __init__(self, backend, rank, folder):
        self.rank = rank
        self.stack_file = folder / f"stack-{rank}"
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.ranks", backend, str(theirs.fileno()), str(self.stack_file)],
                cwd=ROOT,
                env=rank_environment(backend, rank),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.connection = Connection(ours.detach())

    def stack(self):
        self.process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        return self.stack_file.read_text() if self.stack_file.exists() else ""

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Ranks:
    """Workers, each started when a call first needs it. More than four are for slow tests."""

    def __init__(self, backend="gloo", timeout=240.0, grace=15.0):
        self.backend = backend
        self.timeout = timeout  # seconds for one call
        self.grace = grace  # seconds that the other ranks get once one has failed
        self.workers = []
        self.folder = tempfile.TemporaryDirectory(prefix="parcomp-ranks-")
        self.groups_made = 0
        self.world = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.folder.cleanup()

    def run(self, world, fn, /, *args, **kwargs):
        """Call the module-level `fn` on `world` ranks, and return their results in rank order.

        The first exception is raised here, with every failed rank's traceback as a note. The default
        process group lasts until the world changes or a call fails.
        """
        if not 1 <= world <= MAX_WORLD:
            raise ValueError(f"world must be 1 to {MAX_WORLD}, not {world}")
        call = pickle.dumps((fn, args, kwargs))
        folder = Path(self.folder.name)
        self.workers += [Worker(self.backend, rank, folder) for rank in range(len(self.workers), world)]
        if world != self.world:
            self.world, self.groups_made = world, self.groups_made + 1
        store = str(folder / f"store-{self.groups_made}")
        try:
            for worker in self.workers[:world]:
                with contextlib.suppress(OSError):  # a dead worker is reported with the replies
                    worker.connection.send((store, worker.rank, world, call))
            results, failures, sound = self._collect(self.workers[:world])
        except BaseException:
            self.stop()
            raise
        if not failures:
            return [pickle.loads(results[rank]) for rank in range(world)]
        self.world = None
        if not sound or self.backend == "nccl":
            self.stop()
        error = failures[0][0]
        for _, note in failures:
            error.add_note(note)
        raise error

    def _collect(self, workers):
        """Results by rank, failures in order of time, and whether every worker can take another call."""
        waiting = {worker.connection: worker for worker in workers}
        results, failures, sound = {}, [], True
        deadline = time.monotonic() + self.timeout
        while waiting and (ready := wait(list(waiting), max(0.0, deadline - time.monotonic()))):
            for connection in ready:
                worker = waiting.pop(connection)
                try:
                    payload, trace, when = connection.recv()
                except (EOFError, OSError):
                    sound = False
                    error = RankError(f"rank {worker.rank} died with exit code {worker.process.wait()}")
                    failures.append((0.0, error, f"{error}\n{worker.stack()}"))
                    continue
                if trace is None:
                    results[worker.rank] = payload
                else:
                    failures.append((when, pickle.loads(payload), f"on rank {worker.rank}:\n{trace}"))
            if failures:
                deadline = min(deadline, time.monotonic() + self.grace)
        for worker in waiting.values():
            error = RankError(f"rank {worker.rank} did not finish in time")
            failures.append((time.time(), error, f"{error}; it was at:\n{worker.stack()}"))
        failures.sort(key=lambda failure: failure[0])
        return results, [failure[1:] for failure in failures], sound and not waiting

    def stop(self):
        """End the workers; a later call starts new ones."""
        for worker in self.workers:
            worker.kill()
        self.workers, self.world = [], None


def on_ranks(world=None, pool="ranks"):
    """Make a test's own body run on the ranks. Without `world`, the test's `world` parameter gives it."""

    def decorate(body):
        @functools.wraps(body)
        def test(request, **arguments):
            request.getfixturevalue(pool).run(world or arguments["world"], run_body, test, arguments)

        request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([request, *inspect.signature(body).parameters.values()])
        return test

    return decorate


def run_body(test, arguments):
    test.__wrapped__(**arguments)


def describe(error):
    """The traceback; for a bare `assert`, which pytest does not rewrite in a worker, the variables too."""
    text = traceback.format_exc()
    if type(error) is AssertionError and not error.args:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        for name, value in frame.f_locals.items():
            with contextlib.suppress(Exception):
                text += f"  {name} = {value!r:.300}\n"
    return text


def portable(error):
    """`error` pickled, or a stand-in where it would not survive the trip."""
    if isinstance(error, Exception):
        with contextlib.suppress(Exception):
            payload = pickle.dumps(error)
            pickle.loads(payload)
            return payload
    return pickle.dumps(RankError(f"{type(error).__name__}: {error}"))


def exit_with_parent(parent):
    """A worker blocked in a collective would otherwise outlive a test run that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(backend, connection):
    """A worker's life: join the group that each call names, run the call, reply."""
    import torch
    import torch.distributed as dist

    def leave_group():
        kept.clear()
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()

    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False  # matmuls already default to true fp32
    joined = None
    while True:
        try:
            store, rank, world, call = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            if store != joined or not dist.is_initialized():
                leave_group()
                dist.init_process_group(backend, store=dist.FileStore(store), rank=rank, world_size=world)
                joined = store
            fn, args, kwargs = pickle.loads(call)
            torch.manual_seed(0)
            connection.send((pickle.dumps(fn(*args, **kwargs)), None, None))
            continue
        except BaseException as error:
            connection.send((portable(error), describe(error), time.time()))
        if backend == "gloo":
            # Closing our sockets frees the ranks that wait for us, which saves restarting them.
            leave_group()


if __name__ == "__main__":
    from tests import ranks  # under its own name, so that its exceptions unpickle in the parent

    with open(sys.argv[3], "w") as stack_file:
        faulthandler.enable(stack_file)
        faulthandler.register(signal.SIGUSR1, stack_file)
        threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
        ranks.serve(sys.argv[1], Connection(int(sys.argv[2])))
