"""The peers, each set up as an expert would: FSDP2 alone or with Liger or torch.compile, and one graph."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.cases import Contender

Step = Callable[[], Tensor]


class Recomputed(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def drop_causal_mask(model: LlamaForCausalLM) -> None:
    """Keeps attention on the fused causal kernel, with grouped keys and values.

    transformers builds an S x S mask under torch.compile, and waits for the device to learn that it needs
    none in eager mode. For an implementation registered without a mask function it does neither.
    """
    AttentionInterface.register("unmasked", sdpa_attention_forward)
    model.set_attn_implementation("unmasked")


def fsdp2(model: LlamaForCausalLM, setting: Contender) -> LlamaForCausalLM:
    drop_causal_mask(model)
    if setting.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    if setting.compiled:
        model.loss_function = torch.compile(model.loss_function, fullgraph=True, dynamic=False)
        model.model.norm.forward = torch.compile(model.model.norm.forward, fullgraph=True, dynamic=False)
    if setting.activation_budget is not None:
        torch._functorch.config.activation_memory_budget = setting.activation_budget

    options: dict[str, Any] = {
        "mesh": init_device_mesh(model.device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
    }
    layers = model.model.layers
    words = {"none": 0, "full": len(layers)}
    recomputed = words[setting.recompute] if isinstance(setting.recompute, str) else setting.recompute
    for index, layer in enumerate(list(layers)):
        if index < recomputed:
            layer = Recomputed(layer)
        if setting.compiled:
            layer = torch.compile(layer, fullgraph=True, dynamic=False)
        # What forward uses last, backward needs at once.
        reshard = setting.reshard and index < len(layers) - 1
        layers[index] = fully_shard(layer, reshard_after_forward=reshard, **options)
    if not model.config.tie_word_embeddings:
        fully_shard(model.model.embed_tokens, reshard_after_forward=setting.reshard, **options)
        if not setting.liger:  # Liger never calls the head, so the root has to gather it.
            fully_shard([model.model.norm, model.lm_head], reshard_after_forward=False, **options)
    return fully_shard(model, reshard_after_forward=False, **options)


def whole_model_loss(model: LlamaForCausalLM) -> Callable[[Tensor], Tensor]:
    """The casts, the model and the loss as one compiled graph that never returns the logits.

    Casting the weights gives FSDP2's arithmetic. Autocast would keep the residual stream in fp32.
    """
    drop_causal_mask(model)
    masters = dict(model.named_parameters())

    def loss(tokens: Tensor) -> Tensor:
        weights = {name: master.bfloat16() for name, master in masters.items()}
        return torch.func.functional_call(model, weights, (), {"input_ids": tokens, "labels": tokens}).loss

    return torch.compile(loss, fullgraph=True, dynamic=False)


def with_fastest_attention(step: Step) -> Step:
    """Prefers cuDNN's attention from Hopper on, where it is well ahead of flash attention 2."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
        return step
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

    def run() -> Tensor:
        with sdpa_kernel([*order, SDPBackend.MATH], set_priority=True):
            return step()

    return run


class Graphed:
    """Runs a step `eager_calls` times, then captures all of it, optimizer included, as one CUDA graph."""

    def __init__(self, step: Step, eager_calls: int) -> None:
        self.step = step
        self.eager_calls = eager_calls
        # Capture cannot use the default stream, and autograd remembers the stream of earlier calls.
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Tensor:
        if self.eager_calls:
            self.eager_calls -= 1
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                loss = self.step()
            torch.cuda.current_stream().wait_stream(self.stream)
            return loss
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.loss = self.step()
        self.graph.replay()
        return self.loss
