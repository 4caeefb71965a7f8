"""Help, and what is wrong with a plan, do not wait for torch."""

import json

import typer

from parcomp.cli.app import app
from tests.cli.test_verify import python

SCRIPT = """
import json, sys
from typer.testing import CliRunner
from parcomp.cli.app import app

for line in sys.argv[1:]:
    done = CliRunner().invoke(app, line, catch_exceptions=False)
    heavy = sorted({"torch", "transformers", "numpy", "sympy"} & set(sys.modules))
    print(json.dumps([done.exit_code, done.output, heavy]))
"""


def commands(group, prefix=""):
    yield prefix
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, f"{prefix} {name}")


def test_no_help_and_no_plan_error_imports_torch(tmp_path):
    for name, text in {"good.toml": "batch = 2", "typo.yaml": "shards: 2", "config.json": "{,}"}.items():
        (tmp_path / name).write_text(text)
    faults = {
        f"llama2-7b {tmp_path}/typo.yaml": "the nearest is 'shard'",
        f"llama2-7b {tmp_path}/good.toml --precision fp16": "fp16's narrow range",
        f"llama2-7b {tmp_path}/good.toml --nodes 2 --shard 3": "does not divide",
        f"llama2-7b {tmp_path}/good.toml --shard 2 --cluster p6": "not a preset cluster",
        f"llama2-7b {tmp_path}/good.toml --nodes 1e6": "the limit is",
        f"llama2-7b {tmp_path}/good.toml --precision fp8": "fp8",
    }
    planned = "explain", "search", "diff --code", "code", f"graph -o {tmp_path}/a.dot", "verify", "rehearse"
    errors = {f"{command} {line}": cause for command in planned for line, cause in faults.items()}
    errors[f"diff --code llama2-7b {tmp_path}/typo.yaml"] = "nothing to compare"
    errors |= {
        "graph lama2-7b -o a.dot": "nearest preset",
        "verify lama2-7b": "nearest preset",
        f"explain {tmp_path}": "not valid JSON",
        "search llama2-7b -o best.txt": "must end in",
        "graph llama2-7b -o a.svg": "must end in",
        "verify llama2-7b --shard 4 --ranks 2": "no multiple",
        "verify llama2-7b --ranks 1000": "64",
        f"calibrate -o {tmp_path}/c.toml --cluster p6": "not a preset cluster",
    }
    helps = {f"{name} --help": "Usage" for name in commands(typer.main.get_command(app))}
    assert len(helps) > 10

    done = python("-c", SCRIPT, *helps, *errors)
    assert done.returncode == 0, done.stderr
    for (line, text), result in zip((helps | errors).items(), done.stdout.splitlines(), strict=True):
        code, output, heavy = json.loads(result)
        assert (code, heavy) == (0 if line in helps else 2, []) and text in output, (line, output)
