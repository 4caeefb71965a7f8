"""A rank that dies or hangs ends the check with a message, and no rank outlives it."""

import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from parcomp.verify.launch import RankFailure, environment, launch
from tests.ranks import ROOT, clean_environment
from tests.verify.factories import die_on_rank_1, hang


def test_a_dead_rank_is_named_and_not_the_peer_that_missed_it():
    with pytest.raises(RankFailure, match=r"(?s)rank 1 died with exit code 7.*last words"):
        launch(die_on_rank_1, ranks=2, gpus=0, timeout=120)


def test_a_late_rank_is_ended_and_says_where_it_was(tmp_path):
    with pytest.raises(RankFailure, match=r"(?s)no result from rank 0 after 2 s.*was at.*File"):
        launch(functools.partial(hang, tmp_path), ranks=1, gpus=0, timeout=2)


def test_ctrl_c_leaves_no_process_or_file(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    arguments = ["verify", "tests.verify.factories:hanging", "--shard", "1", "--device", "cpu"]
    with subprocess.Popen(
        [sys.executable, "-m", "parcomp", *arguments],
        cwd=ROOT,
        env=clean_environment() | {"PID_FOLDER": str(tmp_path), "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        while not (marks := list(tmp_path.glob("pid-*"))):
            assert command.poll() is None, command.stderr.read()
            time.sleep(0.1)
        command.send_signal(signal.SIGINT)
        said = command.communicate(timeout=30)[1]
    assert command.returncode == 130 and "Traceback" not in said
    assert not list(scratch.glob("parcomp-*"))
    with pytest.raises(ProcessLookupError):
        os.kill(int(marks[0].name.removeprefix("pid-")), 0)


def test_ranks_pass_for_different_hosts_only_where_they_share_a_card(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    shared = [environment(rank, ranks=4, gpus=2) for rank in range(4)]
    assert [own["LOCAL_RANK"] for own in shared] == ["0", "1", "0", "1"]
    assert len({own["NCCL_HOSTID"] for own in shared}) == 4
    assert shared[0]["NCCL_SOCKET_IFNAME"] in ("lo", "lo0")
    assert "NCCL_HOSTID" not in environment(1, ranks=2, gpus=2)
