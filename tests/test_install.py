"""Installed away from the checkout, from a wheel or from a git URL, parcomp trains and explains.

pip fetches setuptools to build with. The other dependencies are this environment's.
"""

import json
import shutil
import subprocess
import sys

import pytest

from tests.models import tiny_config
from tests.ranks import ROOT, clean_environment

pytestmark = pytest.mark.slow


def run(*command, folder, site=None):
    environment = clean_environment() | {"PYTHONPATH": str(site or ""), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(*paths):
    return run("git", "ls-files", *paths, folder=ROOT).splitlines()


def wheel(folder):
    for name in tracked():  # A build in the checkout would leave files there, and could pick up old ones.
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", folder=folder)
    shutil.rmtree(folder / "source")
    return next(folder.glob("parcomp-*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_trains_and_explains(tmp_path, source):
    site = tmp_path / "site"

    def installed(*command):
        return run(*command, folder=tmp_path, site=site)

    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        source(tmp_path),
        folder=tmp_path,
    )
    assert [name for name in tracked("parcomp") if not (site / name).exists()] == []
    assert (site / "parcomp" / "py.typed").exists() and not (site / "tests").exists()
    assert installed(sys.executable, "-c", "import parcomp; print(parcomp.__file__)").startswith(str(site))

    tiny_config().save_pretrained(tmp_path / "model")
    job = ["model", "--batch=2", "--seq-len=32"]
    assert json.loads(installed(site / "bin" / "parcomp", "explain", *job, "--json"))["fits"]
    installed(site / "bin" / "parcomp", "graph", *job, "-o", "page.html")
    assert "<script" in (tmp_path / "page.html").read_text()

    for name in ("plain.py", "text.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    installed(sys.executable, *launcher, "plain.py", "--steps=6", "--every=3", "--jsonl=run.jsonl")
    first, second = (
        json.loads(x)["values"]["loss"] for x in (tmp_path / "run.jsonl").read_text().splitlines()
    )
    assert second < first - 0.5
