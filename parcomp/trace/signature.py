"""A call taken apart into its tensors and everything else, which decides whether a trace can serve it."""

import dataclasses
import enum
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parcomp.errors import TraceError
from parcomp.torch_private import disabled_torch_function, pytree
from parcomp.trace import huggingface

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)

# A number under this name changes with every step, so it is passed as a tensor and not baked in.
NUM_ITEMS = "num_items_in_batch"


def overrides_functions(tensor: torch.Tensor) -> bool:
    """Whether its class can change what torch's functions compute. torchvision's only carry labels along."""
    if type(tensor) is torch.Tensor:
        return False
    owner = next(kind for kind in type(tensor).__mro__ if "__torch_function__" in vars(kind))
    is_known = owner.__module__.partition(".")[0] in ("torch", "torchvision", "parcomp")
    return not is_known and vars(owner)["__torch_function__"] is not disabled_torch_function


@dataclass(frozen=True)
class Call:
    leaves: list[Any]
    structure: Any
    names: list[str]  # of the leaves

    @classmethod
    def of(cls, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        declared = list(signature.parameters) or ["input"]
        order = {name: i for i, name in enumerate(declared)}
        ordered = {name: kwargs[name] for name in sorted(kwargs, key=lambda n: (order.get(n, len(order)), n))}
        if isinstance(ordered.get(NUM_ITEMS), int | float):
            ordered[NUM_ITEMS] = torch.tensor(float(ordered[NUM_ITEMS]), device="cpu")
        paths, structure = pytree.tree_flatten_with_path((tuple(args), ordered))
        names = []
        for (_, argument, *_), leaf in paths:
            name = (
                getattr(argument, "key", None)
                or declared[min(getattr(argument, "idx", 0), len(declared) - 1)]
            )
            if not isinstance(leaf, (torch.Tensor, *PLAIN)):
                raise TraceError(
                    f"cannot trace the argument {name!r}, a {type(leaf).__name__}. A compiled model takes "
                    "tensors, numbers, text and None, or tuples, lists and dicts of them."
                )
            if isinstance(leaf, torch.Tensor) and overrides_functions(leaf):
                raise TraceError(
                    f"cannot trace the argument {name!r}, a {type(leaf).__name__}, whose __torch_function__ "
                    "a graph would not call. Pass its as_subclass(torch.Tensor)."
                )
            names.append(name)
        return cls([leaf for _, leaf in paths], structure, names)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in self.tensors]

    @property
    def tensor_names(self) -> list[str]:
        return [name for name, x in zip(self.names, self.leaves, strict=True) if isinstance(x, torch.Tensor)]

    @property
    def main(self) -> int | None:
        """The tensor whose first two dimensions count as the batch and the length."""
        return next((i for i, tensor in enumerate(self.tensors) if tensor.ndim), None)

    def key(self) -> object:
        """All of the call but its tensors' sizes and contents."""
        grad = torch.is_grad_enabled()
        kinds = tuple(
            (x.dtype, x.ndim, grad and x.requires_grad) if isinstance(x, torch.Tensor) else (type(x), x)
            for x in self.leaves
        )
        return self.structure, kinds, grad, torch.get_default_dtype()

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, kwargs


@dataclass(frozen=True)
class Fixed:
    """A returned value that is the same for every call of a trace."""

    value: Any


@dataclass(frozen=True)
class Returned:
    """The shape of what a model returns. A leaf of None stands for the next of the graph's results."""

    leaves: tuple[Fixed | None, ...]
    structure: Any

    def rebuild(self, results: Sequence[Any]) -> Any:
        given = iter(results)
        return pytree.tree_unflatten([x.value if x else next(given) for x in self.leaves], self.structure)


def flatten_output(output: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """The leaves of an output with their paths, looking inside dataclasses too."""
    while True:
        paths, structure = pytree.tree_flatten_with_path(output)
        unknown = next((type(leaf) for _, leaf in paths if dataclasses.is_dataclass(type(leaf))), None)
        if unknown is None:
            return paths, structure
        register_dataclass(unknown)


def register_dataclass(kind: Any) -> None:
    """Lets trees look inside it. transformers goes first, since it fails on a class that is registered."""
    huggingface.register_output(kind)
    if kind not in pytree.SUPPORTED_NODES:
        torch.export.register_dataclass(kind)
