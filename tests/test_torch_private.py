"""Private torch names are imported in one module, so that this test is where an upgrade shows."""

import ast
from pathlib import Path

import parcomp
from parcomp import torch_private


def test_every_private_name_is_still_there():
    assert all(getattr(torch_private, name) is not None for name in torch_private.__all__)
    assert torch_private.shape_config.backed_size_oblivious is False


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_other_module_imports_a_private_name():
    found = {
        path.name
        for path in Path(parcomp.__file__).parent.rglob("*.py")
        for name in imported(path)
        if name.startswith("torch.") and "._" in name
    }
    assert found == {"torch_private.py"}
