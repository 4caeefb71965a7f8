"""Plain modules train as they do unmodified, whatever their forward does with layers, views and buffers."""

import numpy
import pytest
import torch

from tests.oracle import Trial, backward_through
from tests.ranks import on_ranks
from tests.training.plain_models import (
    Branching,
    ConvNet,
    FewRows,
    Gpt,
    InPlace,
    Mlp,
    Reordered,
    RunningBuffers,
    TiedLinears,
    Zipped,
    build,
    call,
    draw,
)
from tests.training.watching import traces

KINDS = [Gpt, Mlp, ConvNet, InPlace, RunningBuffers, Reordered, Zipped, TiedLinears, FewRows]


@pytest.mark.parametrize(("example", "recompute"), [(True, "full"), (False, "none")])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_module_matches_in_outputs_buffers_gradients_and_weights(kind, example, recompute):
    trial = Trial(
        build(kind),
        example=draw(kind, 99) if example else None,
        shard=2,
        recompute=recompute,
        keep_logits=True,
    )
    trial.check_buffers()  # tracing ran the forward, and must not have updated them
    trial.train(call(kind), call(kind, 1))


@pytest.mark.parametrize("kind", [ConvNet, RunningBuffers])
@on_ranks(2)
def test_buffers_update_once_for_each_live_call_and_not_in_eval(kind):
    def two_calls(model, rank):
        outputs = [model(*draw(kind, rank + seed)) for seed in (0, 5)]
        backward_through(outputs)
        return outputs

    trial = Trial(build(kind), shard=2, recompute="full")
    trial.check(two_calls)
    for model in trial.models:
        model.eval()
    trial.check(call(kind))


@on_ranks(2)
def test_optional_weights_match_and_unused_ones_keep_no_gradient():
    def detour_on(*chosen):
        return lambda model, rank: call(Branching, detour=rank in chosen)(model, rank)

    trial = Trial(build(Branching), shard=2)
    trial.train(detour_on(0), detour_on(), detour_on(1))
    assert trial.model.layers[0].sometimes.weight.grad is not None
    assert trial.model.layers[0].never.weight.grad is None
    trial.check(detour_on(0), detour_on())


@on_ranks(2)
def test_weights_behind_an_output_that_backward_never_reaches_keep_no_gradient():
    def step(model, rank):
        backward_through(model(*draw(Reordered, rank))["features"])

    Trial(build(Reordered), shard=2).check(step)


@on_ranks(2)
def test_frozen_weights_pass_gradients_on_and_get_none():
    model = build(Mlp)
    model.layers[1].requires_grad_(False)
    model.layers[2].weight.requires_grad_(False)
    model.head.bias.requires_grad_(False)
    Trial(model, shard=2).train(call(Mlp), call(Mlp, 1))


@on_ranks(2)
def test_model_fed_its_own_output_matches():
    def step(model, rank):
        output = model(model(*draw(Zipped, rank)))
        backward_through(output)
        return output

    Trial(build(Zipped), shard=2, recompute="full").check(step)


@on_ranks(2)
def test_forward_hooks_from_before_compile_take_effect():
    model = build(Mlp)
    model.layers[1].register_forward_hook(lambda module, inputs, output: output * 2)
    model.head.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))
    model.register_forward_hook(lambda module, inputs, output: output * 3)
    with pytest.warns(UserWarning, match="do not recur"):
        Trial(model, shard=2).check(call(Mlp))


@pytest.mark.parametrize(("world", "shard"), [(3, 3), (3, 1), (4, 4), (4, 2)])
@on_ranks()
def test_weights_with_fewer_rows_than_ranks_match(world, shard):
    Trial(build(FewRows), shard=shard).train(call(FewRows), call(FewRows, 1))


@on_ranks(1)
def test_a_python_argument_is_traced_once_for_each_value():
    with traces() as capture:
        trial = Trial(build(Mlp), example={"x": draw(Mlp, 0)[0], "scale": 2.0})
        assert capture.call_count == 1
    trial.check(call(Mlp, scale=2.0))
    with traces() as capture:
        for seed, scale in enumerate([2.0, 3.0, 2.0, 3.0]):
            trial.check(call(Mlp, seed, scale=scale))
    assert capture.call_count == 1


@on_ranks(1)
def test_attributes_and_modes_changed_after_compile_are_honoured():
    trial = Trial(build(Mlp, dropout=0.5), example=draw(Mlp, 0))
    (x,) = draw(Mlp, 0)
    assert not torch.equal(trial.model(x), trial.model(x))
    changes = [
        lambda model: model.eval(),
        lambda model: model.train().dropout.eval(),
        lambda model: setattr(model.train().dropout, "p", 0.0),
        lambda model: setattr(model, "gain", 4.0),
    ]
    for change in changes:
        for model in trial.models:
            change(model)
        trial.check(call(Mlp))


@on_ranks(1)
def test_optional_argument_changes_what_is_returned():
    trial = Trial(build(Gpt), example=draw(Gpt, 0))
    _, loss = trial.run(lambda model, rank: model(draw(Gpt, 1)[0]))
    assert loss is None
    trial.check(lambda model, rank: model(*draw(Gpt, 2, rows=1))[1].backward())


@on_ranks(1)
def test_a_change_inside_an_attribute_is_honoured():
    class Options:
        pass

    class Scaled(Mlp):
        def forward(self, x):
            return super().forward(x) * self.options.gain * float(self.table[0]) * self.function(x).sum()

    model = build(Scaled)
    model.options, model.table, model.function = Options(), numpy.ones(2), torch.sin
    model.options.gain = 1.0
    trial = Trial(model)
    trial.check(call(Mlp))

    def replace_twice(model):  # The second function tends to get the address of the first.
        model.function = None
        model.function = lambda x: x.exp()

    for change in (
        lambda model: setattr(model.options, "gain", 2.0),
        lambda model: model.table.fill(3),
        lambda model: setattr(model, "function", lambda x: x.cos()),
        replace_twice,
    ):
        for model in trial.models:
            change(model)
        trial.check(call(Mlp))
