"""The oracle: the unmodified model, in one process on the CPU, run on each data rank's calls and averaged.

A *step* is a function `step(model, data_rank)` that makes that rank's calls and backward passes, and returns
tensors to compare. A `Trial` runs the same step on a compiled model and on the oracle.
"""

import contextlib
import copy
from collections.abc import Mapping

import torch
import torch.distributed as dist

import parcomp
from parcomp.verify import judge

# Adam turns an error in a gradient near zero into one up to lr / eps times as large in the weight, so the
# usual 1e-8 makes full steps out of that rounding. This eps bounds the factor, and keeps the update sensitive
# to the gradient's scale. The rate is large so that a wrong update is far outside TOLERANCE.
ADAMW = {"lr": 3e-3, "eps": 1e-4, "weight_decay": 0.1}
MAX_NORM = 0.25


class Mismatch(AssertionError):
    """The compiled model and the oracle disagree."""


def flatten(value, path="output"):
    """The leaves of nested containers, by path."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in flatten(item, f"{path}.{key}").items()}
    return {path: value}


norm = judge.norm


def compare(kind, got, want, allowed=None):
    """Each of `got` is within `allowed[name]` of `want` in norm: by default, TOLERANCE of its size."""
    if list(got) != list(want):
        raise Mismatch(f"{kind}: the names are {list(got)}, not {list(want)}")
    gaps = [judge.measure(name, got[name], want[name], (allowed or {}).get(name)) for name in want]
    if faults := [f"{gap.name} {gap.fault}" for gap in gaps if gap.fault]:
        raise Mismatch(f"{kind}: {len(faults)} of {len(want)} differ\n  " + "\n  ".join(faults))
    return gaps


def compare_gradients(got, want):
    compare("gradients", got, want, judge.fp32_allowances(want))


def compare_in_bf16(got, want, yardstick):
    """`got` is about as near the fp32 `want` as `yardstick`, the unmodified model with bf16 weights, is."""
    errors = judge.bf16_errors(want, yardstick)
    gaps = compare("bf16 gradients", got, want, judge.bf16_allowances(want, errors))
    if fault := judge.bf16_fault(gaps, errors):
        raise Mismatch(fault)


def whole(tensor):
    return None if tensor is None else parcomp.full(tensor).detach().to("cpu", copy=True)


def weights(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def gradients(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def clip_and_step(model, optimizer):
    total = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    return total


class Oracle:
    """One copy of the model for each data rank: they share parameters, and keep their own buffers."""

    def __init__(self, model, data_size):
        self.model = copy.deepcopy(model)
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "use_cache"):
                module.config.use_cache = False
        shared = {id(parameter): parameter for parameter in self.model.parameters()}
        self.copies = [copy.deepcopy(self.model, dict(shared)) for _ in range(data_size)]
        for model in self.copies:
            model.oracle_size = data_size
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient: None if gradient is None else gradient / data_size)

    def run(self, step):
        return [step(model, data_rank) for data_rank, model in enumerate(self.copies)]

    def bf16_gradients(self, step):
        """What the model itself gets with bf16 weights. Buffers keep their dtype, and ranks add in fp32."""
        total = {}
        for data_rank, original in enumerate(self.copies):
            model = copy.deepcopy(original)
            for parameter in model.parameters():
                parameter.grad, parameter.data = None, parameter.data.bfloat16()
            step(model, data_rank)
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    total[name] = total.get(name, 0) + parameter.grad.float() / len(self.copies)
        return total


class Trial:
    """A model compiled under `Plan(**plan)`, beside its oracle. Every method is collective.

    `twin` is the model for the oracle, where the one to compile is on meta or differs between ranks.
    `chosen_tp`, `chosen_cp` and `chosen_pp` are what those degrees have to come to from "auto".
    """

    def __init__(
        self,
        model,
        *,
        example=None,
        twin=None,
        seed=None,
        weights=None,
        chosen_tp=None,
        chosen_cp=None,
        chosen_pp=None,
        **plan,
    ):
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        together = (chosen_tp or plan.get("tp", 1)) * (chosen_cp or plan.get("cp", 1))
        width = self.size // (chosen_pp or plan.get("pp", 1))
        self.rank, self.size = self.rank % width // together, width // together
        self.oracle = Oracle(model if twin is None else twin, self.size)
        self.model = parcomp.compile(model, parcomp.Plan(**plan), example=example, weights=weights, seed=seed)
        assert self.model is model
        assert (model.data_rank, model.data_size) == (self.rank, self.size)

    @property
    def models(self):
        return [self.model, *self.oracle.copies]

    def run(self, step):
        """Run a step on both sides, and compare what it returns and the buffers that it leaves."""
        got = step(self.model, self.rank)
        compare("outputs", flatten(got), flatten(self.oracle.run(step)[self.rank]))
        self.check_buffers()
        return got

    def check(self, *steps):
        """From no gradients, run the steps, and compare every parameter's gradient."""
        self.zero_grad()
        for step in steps:
            self.run(step)
        self.check_gradients()

    def check_in_bf16(self, step):
        self.zero_grad()
        step(self.model, self.rank)
        self.check_bf16_gradients(step)

    def check_bf16_gradients(self, step):
        """Judge the gradients that the compiled model holds from `step`, at the weights that it holds."""
        got = gradients(self.model)
        self.adopt_weights()
        self.oracle.model.zero_grad()
        yardstick = self.oracle.bf16_gradients(step)
        self.oracle.run(step)
        compare_in_bf16(got, gradients(self.oracle.model), yardstick)

    def check_gradients(self):
        compare_gradients(gradients(self.model), gradients(self.oracle.model))

    def check_weights(self):
        compare("weights", weights(self.model), weights(self.oracle.model))

    def check_buffers(self):
        own = self.oracle.copies[self.rank]
        compare("buffers", dict(self.model.named_buffers()), dict(own.named_buffers()))

    def train(self, *steps, optimizer=None):
        """Take one clipped optimizer step for each step, comparing gradients, norm and weights each time."""
        make = optimizer or (lambda model: torch.optim.AdamW(model.parameters(), **ADAMW))
        ours, theirs = make(self.model), make(self.oracle.model)
        for step in steps:
            self.check(step)
            got, want = clip_and_step(self.model, ours), clip_and_step(self.oracle.model, theirs)
            assert want > MAX_NORM, "the test's gradients are too small to be clipped"
            assert type(got) is torch.Tensor, f"the clipped norm is a {type(got)}"
            compare("clipping", {"norm": got}, {"norm": want})
            self.check_gradients()
            self.check_weights()
        return ours

    def zero_grad(self, set_to_none=True):
        self.model.zero_grad(set_to_none)
        self.oracle.model.zero_grad(set_to_none)

    def adopt_weights(self):
        """Give the oracle the compiled model's weights."""
        for name, weight in weights(self.model).items():
            self.oracle.model.get_parameter(name).data.copy_(weight)


def no_sync(model):
    return model.no_sync() if hasattr(model, "no_sync") else contextlib.nullcontext()


def num_items(model, batches_of, data_rank):
    """The compiled model's own count; for the oracle, one made here from every rank's labels."""
    if hasattr(model, "num_items"):
        return model.num_items(batches_of(data_rank))
    size = model.oracle_size
    labels = [batch["labels"][:, 1:] for rank in range(size) for batch in batches_of(rank)]
    return sum((part != -100).sum() for part in labels) / size


def accumulate(batches_of, defer=False):
    """The documented loop over `batches_of(data_rank)`; with `defer`, all but the last in `no_sync`."""

    def step(model, data_rank):
        batches, items, losses = batches_of(data_rank), num_items(model, batches_of, data_rank), []
        for batch in batches:
            with no_sync(model) if defer and batch is not batches[-1] else contextlib.nullcontext():
                loss = model(**batch, num_items_in_batch=items).loss
                loss.backward()
            losses.append(loss.detach())
        return {"num_items": items, "losses": losses}

    return step


def one_batch(make, seed=0, **options):
    """The documented loop over one batch, which `make` builds from a different seed on each rank."""
    return accumulate(lambda data_rank: [make(10 * seed + data_rank, **options)])


def two_live_calls(batches_of):
    """Two forwards, then one backward that sends each a different gradient."""

    def step(model, data_rank):
        items = num_items(model, batches_of, data_rank)
        first, second = (model(**batch, num_items_in_batch=items).loss for batch in batches_of(data_rank))
        (0.3 * first - 1.7 * second).backward()
        return first.detach(), second.detach()

    return step


def backward_through(outputs):
    """Send a fixed random gradient into every output that takes one."""
    generator = torch.Generator().manual_seed(0)
    live = [leaf for leaf in flatten(outputs).values() if leaf is not None and leaf.requires_grad]
    torch.autograd.backward(live, [torch.randn(x.shape, generator=generator).to(x) for x in live])
