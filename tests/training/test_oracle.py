"""The oracle accepts another correct computation and rejects small faults, and the batches test something."""

import pytest
import torch

from tests.models import DENSE_FAMILIES, packed, padded, ragged, tiny, tokens
from tests.oracle import Mismatch, Oracle, compare_gradients, compare_in_bf16, one_batch


def gradients_of(model, step=None):
    oracle = Oracle(model, 1)
    oracle.run(step or one_batch(ragged))
    return {name: parameter.grad for name, parameter in oracle.model.named_parameters()}


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_another_attention_implementation_is_accepted(family):
    other = tiny(family)
    other.set_attn_implementation("eager")
    compare_gradients(gradients_of(other), gradients_of(tiny(family)))


@pytest.mark.parametrize("fault", [lambda g: g * 1.0003, lambda g: None, lambda g: g * torch.nan, torch.t])
def test_a_fault_in_any_one_gradient_is_rejected(fault):
    want = gradients_of(tiny("qwen3"))
    for name, gradient in want.items():
        if fault is not torch.t or gradient.ndim == 2:
            with pytest.raises(Mismatch, match=name):
                compare_gradients(want | {name: fault(gradient)}, want)


def test_a_gradient_that_is_only_rounding_must_stay_that_small():
    want = {"weight": torch.ones(4), "bias": torch.full((4,), 1e-8)}
    compare_gradients(want | {"bias": -want["bias"]}, want)
    with pytest.raises(Mismatch, match="bias"):
        compare_gradients(want | {"bias": torch.full((4,), 1e-5)}, want)


def test_bf16_judgement_rejects_a_tenth_too_much_and_fp32():
    want, yardstick = gradients_of(tiny()), Oracle(tiny(), 1).bf16_gradients(one_batch(ragged))
    compare_in_bf16(yardstick, want, yardstick)
    for got in (want, *(yardstick | {name: 1.1 * yardstick[name]} for name in want)):
        with pytest.raises(Mismatch):
            compare_in_bf16(got, want, yardstick)


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_masks_and_document_boundaries_change_the_gradients(family):
    def with_mask(make):
        return lambda seed: (batch := make(seed)) | {"attention_mask": torch.ones_like(batch["labels"])}

    for make in (lambda seed: padded(seed, "left"), lambda seed: padded(seed, "holes"), packed):
        want = gradients_of(tiny(family), one_batch(make))
        with pytest.raises(Mismatch):  # a mask of ones also turns off the detection of packing
            compare_gradients(gradients_of(tiny(family), one_batch(with_mask(make))), want)


def test_the_sliding_window_changes_the_gradients():
    step = one_batch(tokens)
    with pytest.raises(Mismatch):
        compare_gradients(
            gradients_of(tiny("mistral"), step), gradients_of(tiny("mistral", sliding_window=6), step)
        )
