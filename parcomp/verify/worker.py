"""A rank's process: joins the group, makes the call that `launch` saved, and replies in a file."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any


def serve(folder: Path, backend: str) -> None:
    rank = int(os.environ["RANK"])
    # Before torch's import, which takes seconds: the launcher may die or ask for a stack meanwhile.
    faulthandler.enable(all_threads=False)
    stack = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    watcher = threading.Thread(target=_exit_with_launcher, daemon=True)
    watcher.start()

    from parcomp.errors import ParcompError
    from parcomp.verify.launch import Reply

    try:
        reply = Reply(value=_call(folder, backend, rank))
    except ParcompError as error:
        reply = Reply(refusal=error)
    except Exception:
        reply = Reply(crash=traceback.format_exc().rstrip())
    draft = folder / f"draft-{rank}"
    draft.write_bytes(pickle.dumps(reply))
    draft.rename(folder / f"reply-{rank}")
    watcher.join()  # Leaving would break a collective that a peer has not finished.


def _call(folder: Path, backend: str, rank: int) -> Any:
    import torch
    import torch.distributed as dist

    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.allow_tf32 = False  # Matrix products already default to true fp32.
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store")), rank=rank, world_size=size)
    return torch.load(folder / "call", weights_only=False, mmap=True)()


def _exit_with_launcher() -> None:
    """The launcher holds the other end of standard input, which closes even if it is killed."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2])
