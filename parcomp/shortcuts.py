"""Reads a call's labels and mask on the host, and picks the form of its trace that does the least work."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import sympy
import torch
from torch import Tensor

from parcomp.errors import PlanError
from parcomp.executables import AnyExecutable, Executables
from parcomp.ir.graph import ancestors, arguments, evaluate, val
from parcomp.ir.program import Kind, Trace
from parcomp.ir.sizes import Domain, Size
from parcomp.kernels.attention_masks import flags, hides, mask_of, upload
from parcomp.passes.packing import Form, Listing, Packing
from parcomp.passes.rowwise import dims
from parcomp.plan.resolution import call_ranks
from parcomp.runtime.packing import MULTIPLE, Tokens, listed
from parcomp.target import Target
from parcomp.tracing import compiling

# Where a call needs no mask, packing gives up the fastest attention. This share of its tokens pays for that.
LEAST_DROPPED = 1 / 12
# The share of labels that must be ignored to pay for copying the others' rows, and their gradient.
LEAST_IGNORED = 1 / 32
# Memory is planned for the next of so many shares of the whole batch, so that few plans serve all calls.
_PLANNED_SHARES = 4

Sizes = Mapping[sympy.Symbol, int]


class Compiled(Protocol):
    @property
    def executables(self) -> Executables: ...

    @property
    def domain(self) -> Domain: ...


class Shortcut(NamedTuple):
    variant: Any  # what `build` gave
    tensors: list[Tensor]  # the call's, and then the listing's
    sizes: dict[sympy.Symbol, int]
    executable: AnyExecutable


class Shortcuts:
    """The forms of one call signature. Each is compiled when a call first takes it.

    Every form gathers and reduces the same units, so ranks need not take the same one.
    """

    def __init__(self, packing: Packing, device: torch.device, build: Callable[[Trace], Compiled]) -> None:
        self._packing, self._device, self._build = packing, device, build
        self._variant = functools.cache(self._compile)
        self._ignored = arguments(packing.loss)["ignore_index"]
        self._shape = dims(val(packing.labels))
        self._masked: Sequence[Any] = packing.masks[0].args if packing.masks else ()
        self._nodes = sorted(ancestors([packing.labels, *packing.masks]) - {*packing.masks})
        self._sources = {node: node.meta["source"] for node in self._nodes if node.op == "placeholder"}
        self._read = [source.index for source in self._sources.values() if source.kind is Kind.INPUT]
        options = [arguments(node) for node in packing.attentions]
        self._causal = all(given["causal"] is True for given in options)
        windows = (1 if isinstance(given["window"], Size) else given["window"] for given in options)
        self._window = min(filter(None, windows), default=0)

    @classmethod
    def of(
        cls, trace: Trace, inputs: int, target: Target, build: Callable[[Trace], Compiled]
    ) -> "Shortcuts | None":
        """`inputs` is the number of tensors in a call."""
        if target.plan.kernels == "torch" or call_ranks(target.plan) != 1:
            return None
        packing = Packing.of(trace, inputs)
        return None if packing is None else cls(packing, target.world.device, build)

    def take(self, tensors: Sequence[Tensor], sizes: Sizes, has_gradients: bool) -> Shortcut | None:
        """None where the trace is best run as it is."""
        on_host = all(tensors[index].is_cpu for index in self._read)
        if not on_host and not self._masked:
            return None  # A call that would not wait for the device is not made to.
        if self._count(sizes) <= MULTIPLE:
            return None
        labels, masked = self._fetch(tensors, sizes, torch.device("cpu") if on_host else self._device)
        form, listing = self._list(labels, masked, sizes)
        if not any(form) and not self._masked:
            return None
        variant = self._variant(form)
        tensors = [*tensors, *listing]
        shapes = [() if tensor is None else tensor.shape for tensor in tensors]
        if not variant.domain.holds(shapes):
            return None
        exact = variant.domain.sizes(shapes)
        share = -(-labels.size // _PLANNED_SHARES)
        most = min(-(-len(listing.kept) // share) * share, labels.size) if form.packs else labels.size
        try:
            executable = variant.executables.at({x: sizes.get(x, most) for x in exact}, has_gradients)
        except PlanError:
            return None  # With nearly all tokens kept, the copies can be what does not fit.
        return Shortcut(variant, tensors, exact, executable)

    def _count(self, sizes: Sizes) -> int:
        return math.prod(n if isinstance(n, int) else sizes.get(n) or n.subs(sizes) for n in self._shape)

    def _compile(self, form: Form) -> Compiled:
        with compiling(self._device):
            trace = self._packing.rewritten(form)
        return self._build(trace)

    def _fetch(
        self, tensors: Sequence[Tensor], sizes: Sizes, device: torch.device
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The loss's labels, flattened, and the mask's `flags`. They come from the device in one copy."""
        values = {
            node: (tensors[source.index] if source.kind is Kind.INPUT else source.constant).to(device)
            for node, source in self._sources.items()
        }
        with torch.autocast(device.type, enabled=False):
            evaluate(self._nodes, values, sizes, device)
        labels = values[self._packing.labels].flatten()
        if not self._masked:
            return labels.numpy(), None
        masked = flags(*(x and values[x] for x in self._masked))
        both = torch.cat((labels, masked.flatten())).cpu().numpy()
        return both[: len(labels)], both[len(labels) :].astype(bool).reshape(masked.shape)

    def _list(self, labels: np.ndarray, masked: np.ndarray | None, sizes: Sizes) -> tuple[Form, Listing]:
        labelled, total = labels != self._ignored, labels.size
        masks = masked is not None and hides(masked)
        kept = None
        # Counting the labels first spares most calls the proof.
        if (masks or labelled.sum() <= total * (1 - LEAST_DROPPED)) and self._packing.region:
            tokens = Tokens.of(labelled.reshape(-1, sizes[self._packing.grid.seq]), masked)
            kept, packed = tokens.packed(tokens.needed(self._causal, 0 < self._window < tokens.length))
            masks = not tokens.is_unmasked(self._causal)
            if masks or len(kept) <= total * (1 - LEAST_DROPPED):
                labels, labelled, masks = labels[kept], packed.labelled, True
                masked = np.stack((packed.allowed, packed.starts))[:, None]
            else:
                kept = None
        picked, _ = listed(labelled)
        form = Form(kept is not None, masks, kept is not None or len(picked) <= total * (1 - LEAST_IGNORED))
        return form, Listing(
            None if kept is None else upload(kept, self._device),
            mask_of(masked, self._device) if masks and masked is not None else None,
            *(upload(x, self._device) if form.picks else None for x in (picked, labels[picked])),
        )
