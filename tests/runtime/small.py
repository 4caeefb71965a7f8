"""Makes tiny models take the paths that large ones do."""

import contextlib
from unittest import mock

from parcomp.ir.program import Placement
from parcomp.passes import place
from parcomp.runtime import buffers, pinned, storage
from tests.training.plain_models import call


@contextlib.contextmanager
def small_pieces():
    """Collectives in four stages, and copies that span several blocks or fill the staging several times."""
    with (
        mock.patch.object(storage, "SMALLEST_PIECE", 8),
        mock.patch.object(pinned, "BLOCK", 2**14),
        mock.patch.object(buffers, "LARGEST_STAGING", 3000),
    ):
        yield


@contextlib.contextmanager
def offloading_everything():
    """Whatever would be kept for backward is offloaded, though it would fit."""
    apply = place.apply_placements

    def offload(segment, placements):
        return apply(
            segment, {x: Placement.OFFLOAD if p is Placement.KEEP else p for x, p in placements.items()}
        )

    with mock.patch.object(place, "apply_placements", offload):
        yield


def twice(kind):
    """A step that accumulates the gradients of two calls."""
    return lambda model, rank: [call(kind, seed)(model, rank) for seed in range(2)]
