"""Runs the unmodified model in this process on each data rank's calls, and averages its gradients."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from parcomp.errors import ParcompError
from parcomp.verify import judge
from parcomp.verify.step import Case, run_step

Sums = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Reference:
    """One case's gradients, in the order in which backward completes them: nearest the loss first."""

    gradients: judge.Gradients
    allowances: Mapping[str, float]
    #: The unmodified model's own errors with bf16 weights, where the allowances come from those.
    bf16_errors: Mapping[str, float] | None

    def typical_allowance(self) -> float:
        """The median allowance, as a share of its gradient."""
        sizes = {name: judge.norm(x) for name, x in self.gradients.items() if x is not None}
        return statistics.median(self.allowances[name] / size for name, size in sizes.items() if size)


def references(model: nn.Module, cases: Mapping[str, Case], in_bf16: bool) -> dict[str, Reference]:
    """Leaves the model's weights and buffers as they were."""
    exact = _gradients(model, cases)
    _check_usable(exact, again=_gradients(model, cases))
    rounded = _bf16_gradients(model, cases) if in_bf16 else None
    made = {}
    for name, reached in exact.items():
        want = reached | {key: None for key, _ in model.named_parameters() if key not in reached}
        if rounded is None:
            made[name] = Reference(want, judge.fp32_allowances(want), None)
        else:
            errors = judge.bf16_errors(want, rounded[name])
            made[name] = Reference(want, judge.bf16_allowances(want, errors), errors)
    return made


def _check_usable(exact: Mapping[str, Sums], again: Mapping[str, Sums]) -> None:
    for case, want in exact.items():
        _check_finite(want, "")
        if not any(gradient.any() for gradient in want.values()):
            raise ParcompError("the unmodified model's gradients are all zero, so any plan would pass.")
        allowances = judge.fp32_allowances(want)
        for name in want | again[case]:
            if judge.measure(name, again[case].get(name), want.get(name), allowances.get(name)).fault:
                raise ParcompError(
                    f"the model is random with its dropout off: two runs of it give {name} different "
                    "gradients. Use a factory that turns the rest of its randomness off."
                )


def _check_finite(gradients: Sums, condition: str) -> None:
    for name, gradient in gradients.items():
        if not gradient.isfinite().all():
            raise ParcompError(
                f"the unmodified model{condition} gives {name} a gradient that is not finite, "
                "so it cannot be the reference."
            )


def _gradients(
    model: nn.Module, cases: Mapping[str, Case], floats: torch.dtype | None = None
) -> dict[str, Sums]:
    sums: dict[str, Sums] = {name: {} for name in cases}
    data_size = len(next(iter(cases.values())))
    for data_rank in range(data_size):
        # Each data rank keeps buffers of its own from case to case, as under parcomp.
        with _own_buffers(model):
            for name, case in cases.items():
                with _completed(model) as parameters:
                    _run(model, case, data_rank, floats)
                for key, parameter in parameters.items():
                    if parameter.grad is not None:
                        share = parameter.grad.to_dense().float() / data_size
                        sums[name][key] = sums[name].get(key, 0) + share
                model.zero_grad()
    return sums


def _run(model: nn.Module, case: Case, data_rank: int, floats: torch.dtype | None) -> None:
    try:
        run_step(model, case, data_rank, floats)
    except ParcompError:
        raise
    except Exception as error:
        raise ParcompError(f"the unmodified model fails with {type(error).__name__}: {error}") from error


def _bf16_gradients(model: nn.Module, cases: Mapping[str, Case]) -> dict[str, Sums]:
    """What the model itself gets with bf16 weights. Buffers keep their dtype, and ranks add in fp32."""
    masters = {parameter: parameter.data for parameter in model.parameters()}
    try:
        for parameter, master in masters.items():
            parameter.data = master.bfloat16()
        try:
            sums = _gradients(model, cases, torch.bfloat16)
        except ParcompError:
            # An fp32 buffer or constant meets a weight. Autocast casts it there, as parcomp does, except
            # in a norm with running statistics, whose weights must then be held in fp32.
            model.zero_grad()
            for parameter in _beside_statistics(model):
                parameter.data = parameter.data.float()
            with torch.autocast("cpu", torch.bfloat16):
                sums = _gradients(model, cases)
    except ParcompError as error:
        raise ParcompError(f"with bf16 weights, {error}\nCheck it with --precision fp32.") from error
    finally:
        for parameter, master in masters.items():
            parameter.data = master
    for gradients in sums.values():
        _check_finite(gradients, " with bf16 weights")
    return sums


def _beside_statistics(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        if any(buffer.is_floating_point() for buffer in module.buffers(recurse=False)):
            yield from (parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 1)


@contextmanager
def _own_buffers(model: nn.Module) -> Iterator[None]:
    before = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, (buffer, values) in before.items():
            path, _, leaf = name.rpartition(".")
            buffer.data = values
            setattr(model.get_submodule(path), leaf, buffer)


@contextmanager
def _completed(model: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """The parameters that get a gradient inside the block, in the order in which they do."""
    names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
    completed: dict[str, nn.Parameter] = {}

    def record(parameter: nn.Parameter) -> None:
        completed[names[parameter]] = parameter

    hooks = [parameter.register_post_accumulate_grad_hook(record) for parameter in names]
    try:
        yield completed
    finally:
        for hook in hooks:
            hook.remove()
