"""Builds one contender's training step. It changes its process, so each contender gets a new one."""

import contextlib
import gc
import importlib.util
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import parcomp
from benchmarks import attention, peers
from benchmarks.batches import batches
from benchmarks.contest import Case, Contender
from benchmarks.holding import on_network
from benchmarks.inductor import Inductor
from benchmarks.weights import draw_weights, empty_model, install
from benchmarks.wire import SeededWire, by_parameter, by_rank
from parcomp.cost.detect import detect
from parcomp.measure.device import release
from parcomp.measure.wire import fake_world
from parcomp.plan.cluster import cluster_of

LEARNING_RATE = 1e-5


def obstacle(contender: Contender, device: str) -> str | None:
    """Why this contender cannot take part here, if it cannot."""
    for package, is_needed in (("liger_kernel", contender.liger), ("torchao", contender.fp8)):
        if is_needed and contender.is_peer and importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if device != "cuda" and (
        contender.liger or contender.cuda_graph or contender.attention in ("flex", "varlen")
    ):
        return "needs a GPU"
    return None


def cluster_for(case: Case, device: torch.device, file: str | None) -> parcomp.Cluster:
    """A calibrated one, or else this card in p5en's node, whose host link it has."""
    cluster = cluster_of("p5en")
    if file:
        cluster = parcomp.Cluster.load(file)
    elif device.type == "cuda":
        card = detect(device, 1)
        host = {x: getattr(cluster.constants, x) for x in ("host_link_gb_per_s", "host_memory_gb_per_s")}
        cluster = replace(cluster, gpu=card.gpu, memory_gib=card.memory_gib, **host)
    cluster = replace(cluster, gpus_per_node=case.gpus_per_node)
    return on_network(cluster, case.network) if case.network else cluster


class Trainer:
    """`prepare` compiles, with little of the device's memory. `build` takes what a step needs."""

    def __init__(self, case: Case, contender: Contender, kind: str, cluster: str | None) -> None:
        device = torch.device("cuda:0" if kind == "cuda" else kind)
        self.case, self.contender, self.device = case, contender, device
        self.cluster = cluster_for(case, device, cluster)
        self.batches = batches(case, device)
        self.wire = SeededWire(by_rank if contender.is_peer else by_parameter)
        self.model = empty_model(case.config)
        self._for_good = contextlib.ExitStack()  # What is entered here lasts as long as the process.
        self._for_good.enter_context(fake_world(case.ranks))
        if case.ranks > 1:
            self._for_good.enter_context(self.wire.installed())
        if not contender.is_peer:
            return
        self._for_good.enter_context(peers.fastest_attention())
        self._inductor = Inductor()
        self._attention = attention.KINDS[contender.attention](self.model.config, self.batches)
        if contender.attention == "flex" and contender.engine == "fsdp2" and not contender.compiled:
            self._attention.kernel = self._inductor.compile(self._attention.kernel)
        # A CUDA graph reads fixed addresses. Padding is the attention's business alone.
        self._inputs = {k: x.clone() for k, x in self.batches[0].arguments.items() if k != "attention_mask"}
        self._forward: Callable[..., Tensor] | None = None

    def plan(self) -> parcomp.Plan:
        """It gathers as the peers do: flat, which the wire's layout needs."""
        fields = self.case.plan_fields() | {"cluster": self.cluster, "collectives": "flat"}
        if self.contender.fp8:
            fields["precision"] = "fp8"
        if pinned := self.case.pinned_gib(self.contender):
            fields["host_memory"] = pinned * 2**30
        return parcomp.Plan(**fields | dict(self.contender.plan))

    def example(self) -> dict[str, Tensor] | None:
        return None if self.case.rows == "full" else self.batches[0].arguments

    def prepare(self) -> None:
        """Compiles a peer's graphs on a model that holds one layer's weights. If that fails, `build` does."""
        try:
            self._compile_dry()
        except Exception:
            traceback.print_exc()
            self.model, self._forward = empty_model(self.case.config), None
        release(self.device)

    def _compile_dry(self) -> None:
        setting = self.contender
        if setting.engine == "whole":
            forward = self._forward = self._peer(self.model, setting, repeat=True)
        else:
            # One layer of each kind: recomputed or not, and with a window or not.
            shallow = empty_model(self.case.config | {"num_hidden_layers": 2})
            recompute = 1 if isinstance(setting.recompute, int) else setting.recompute
            forward = self._peer(shallow, replace(setting, recompute=recompute), repeat=True)
        release(self.device)
        with self._inductor.dry():
            forward(**self._inputs)
        for parameter in self.model.parameters() if setting.engine == "whole" else ():
            parameter.data = parameter.new_zeros(()).expand_as(parameter)  # until `build`

    def _peer(
        self, model: nn.Module, setting: Contender, repeat: bool, seeds_wire: bool = False
    ) -> Callable[..., Tensor]:
        weights = draw_weights(model, self.device, repeat=repeat)
        if seeds_wire:
            self.wire.seed(weights)
        self._attention.serve(install(model, weights))
        if setting.experts:
            model.set_experts_implementation(setting.experts)
        if setting.engine == "whole":
            return peers.whole_model_loss(model, self._inductor.compile)
        return peers.fsdp2(model, setting, self._inductor.compile if setting.compiled else None)

    def build(self) -> None:
        (self._build_peer if self.contender.is_peer else self._build_parcomp)()
        gc.collect()

    def _build_parcomp(self) -> None:
        model, is_sharded = self.model, self.case.ranks > 1
        parcomp.compile(model, self.plan(), example=self.example(), seed=0)
        weights = draw_weights(model, self.device, repeat=is_sharded)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.copy_(weights[name])
        if is_sharded:
            self.wire.seed(weights)
        update = self._update(model)
        self.step = lambda index: update(model(**self.batches[index].arguments).loss)

    def _build_peer(self) -> None:
        setting, is_sharded = self.contender, self.case.ranks > 1
        if (forward := self._forward) is None:
            forward = self._peer(self.model, setting, repeat=is_sharded, seeds_wire=is_sharded)
        else:
            weights = draw_weights(self.model, self.device, repeat=False)
            for name, parameter in self.model.named_parameters():
                parameter.data = weights[name]
        after = None
        if setting.fp8:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp as after
        update = self._update(self.model, after)

        def train() -> Tensor:
            return update(forward(**self._inputs))

        run = peers.Graphed(train, eager_calls=2) if setting.cuda_graph else train
        fixed = [*self._inputs.values(), *self._attention.tensors]

        def step(index: int) -> Tensor:
            if self.case.rows != "full":
                arguments = self.batches[index].arguments
                torch._foreach_copy_(
                    fixed, [*map(arguments.get, self._inputs), *self._attention.of_batch[index]]
                )
            return run()

        self.step = step

    def _update(
        self, model: nn.Module, after: Callable[[nn.Module], Any] | None = None
    ) -> Callable[[Tensor], Tensor]:
        capturable = self.contender.cuda_graph
        optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True, capturable=capturable)

        def update(loss: Tensor) -> Tensor:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if after:
                after(model)
            return loss.detach()

        return update
