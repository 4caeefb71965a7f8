"""Finds the module and source line that a node or an exception came from."""

import itertools
import linecache
import os
import re
import traceback

import torch
from torch import nn
from torch.fx import Node

from parcomp.trace.applying import APPLY_CODE

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(folder + os.sep for folder in (os.path.dirname(torch.__file__), _PACKAGE))
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# How export names a member of a slice of a list, in a model that shares a module.
_SLICED = re.compile(r"\.slice\((?:None|(?P<start>\d+)), [-\w]+, None\)\.(?P<index>\d+)")


def of_node(node: Node, prefix: str) -> dict[str, str]:
    """A node's meta `module` and `line`. Paths in the traced graph start with `prefix`."""
    found = {}
    if stack := node.meta.get("nn_module_stack"):
        path = next(reversed(stack.values()))[0].removeprefix(prefix).removeprefix(".")
        found["module"] = _SLICED.sub(lambda x: f".{int(x['start'] or 0) + int(x['index'])}", path)
    if line := _last_line(_FRAME.findall(node.meta.get("stack_trace") or "")):
        found["line"] = line
    return found


def of_error(error: BaseException, model: nn.Module) -> tuple[str | None, str | None]:
    """The innermost of the model's modules that was running, and the last line outside torch."""
    names = {id(module): name for name, module in model.named_modules()}
    walk = traceback.walk_tb(error.__traceback__)
    frames = list(itertools.takewhile(lambda entry: entry[0].f_code is not APPLY_CODE, walk))
    running = [names[id(f.f_locals["self"])] for f, _ in frames if id(f.f_locals.get("self")) in names]
    line = _last_line([(frame.f_code.co_filename, str(number)) for frame, number in frames])
    return running[-1] if running else None, line


def _last_line(frames: list[tuple[str, str]]) -> str | None:
    own = [frame for frame in frames if not frame[0].startswith((*_LIBRARIES, "<frozen"))]
    own = [frame for frame in own if os.path.basename(frame[0]) != "contextlib.py"]
    if not own:
        return None
    file, number = own[-1]
    return f"{file}:{number}: {linecache.getline(file, int(number)).strip()}"
