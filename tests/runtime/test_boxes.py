import itertools
import math

import pytest
import torch

from parcomp.runtime.boxes import Box, boxes_of_range, cut, paste


@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 4), (4, 1), (3, 0, 2), (2, 3, 4), (2, 1, 3, 2)])
def test_every_range_is_covered_in_order_by_few_boxes(shape):
    numel = math.prod(shape)
    whole = torch.arange(1, numel + 1).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(numel + 1), 2):
        boxes = boxes_of_range(shape, start, stop)
        assert all(box.numel > 0 for box in boxes)
        assert len(boxes) <= max(1, 2 * len(shape) - 1)
        local = cut(whole, boxes)
        assert local.tolist() == list(range(start + 1, stop + 1))

        pasted = torch.zeros_like(whole)
        paste(pasted, boxes, local)
        assert torch.equal(pasted, whole * (whole > start) * (whole <= stop))


def test_whole_rows_make_one_box():
    boxes = [(box.offsets, box.sizes) for box in boxes_of_range((5, 4), 3, 18)]
    assert boxes == [((0, 3), (1, 1)), ((1, 0), (3, 4)), ((4, 0), (1, 2))]
    assert boxes_of_range(torch.Size([5, 4]), 0, 20) == (Box((0, 0), (5, 4), 0, (4, 1)),)


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 2), (0, 13)])
def test_range_outside_the_tensor_is_refused(start, stop):
    with pytest.raises(ValueError, match="not a range"):
        boxes_of_range((3, 4), start, stop)
