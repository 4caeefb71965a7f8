"""The benchmark's cases: a model, a batch, a number of ranks, and who competes with which setting."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Contender:
    name: str
    engine: Literal["parcomp", "fsdp2", "whole"]
    #: A number of layers, or one of the plan's words. Peers take a number, "none" or "full".
    recompute: int | str = "none"
    compiled: bool = False
    liger: bool = False
    cuda_graph: bool = False
    #: torch.compile's `activation_memory_budget`, which recomputes operator by operator.
    activation_budget: float | None = None
    reshard: bool = True


@dataclass(frozen=True)
class Case:
    name: str
    config: dict[str, Any] = field(repr=False)
    batch: int
    length: int
    ranks: int
    steps: int
    contenders: tuple[Contender, ...]
    budget_gib: float | None = None

    @property
    def gpus_per_node(self) -> int:
        return min(self.ranks, 8)

    def plan_fields(self) -> dict[str, Any]:
        """What the case fixes of parcomp's plan."""
        return {
            "nodes": self.ranks // self.gpus_per_node,
            "shard": self.ranks,
            "batch": self.batch,
            "seq_len": self.length,
            "precision": "bf16",
            "memory": self.budget_gib and int(self.budget_gib * 2**30),
        }


def llama(
    vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **rest: Any
) -> dict[str, Any]:
    """Keyword arguments of `transformers.LlamaConfig`."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "use_cache": False,
        **rest,
    }


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SMOLLM2_ROPE = {"rope_type": "default", "rope_theta": 100000.0}

LLAMA_3_2_1B = llama(128256, 2048, 8192, 16, 32, 8) | {
    "tie_word_embeddings": True,
    "rope_parameters": LLAMA3_ROPE,
    "max_position_embeddings": 131072,
}
LLAMA_2_7B = llama(32000, 4096, 11008, 32, 32, 32)
LLAMA_2_70B = llama(32000, 8192, 28672, 80, 64, 8)
SMOLLM2_135M = llama(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True, rope_parameters=SMOLLM2_ROPE)
# Wide initial weights make so small a model's loss depend on its layers.
TINY = llama(256, 64, 192, 3, 4, 2, initializer_range=0.1)


def parcomp(recompute: int | str) -> Contender:
    return Contender("parcomp", "parcomp", recompute)


def eager(recompute: int | str) -> Contender:
    return Contender("fsdp2", "fsdp2", recompute)


def compiled(recompute: int | str, suffix: str = "", **rest: Any) -> Contender:
    return Contender(f"fsdp2-compile{suffix}", "fsdp2", recompute, compiled=True, **rest)


# On one rank, keeping the bf16 weights for backward is FSDP2's fastest setting and dropping them its
# leanest. The compiled peer competes on speed and Liger on memory, so each has the one that suits it.
ONE_RANK = (
    parcomp("auto"),
    eager("none"),
    Contender("fsdp2-liger", "fsdp2", liger=True),
    compiled("none", reshard=False),
    Contender("compile", "whole"),
    Contender("compile-graph", "whole", cuda_graph=True),
)
ALL_RECOMPUTED = (parcomp("full"), compiled("full"), eager("full"))
# 21 and 73 are the fewest recomputed layers with which the peer was seen to stay inside 38 GiB.
BUDGET_7B = (
    parcomp("auto"),
    compiled("none", "-budget", activation_budget=0.3),
    compiled(21, "-21"),
    compiled("full"),
    eager("full"),
)
BUDGET_70B = (parcomp("auto"), compiled(73, "-73"), compiled("full"))

CASES = {
    case.name: case
    for case in (
        Case("1b", LLAMA_3_2_1B, 4, 4096, 1, 20, ONE_RANK),
        Case("135m", SMOLLM2_135M, 8, 2048, 1, 20, ONE_RANK),
        Case("7b", LLAMA_2_7B, 4, 4096, 8, 5, BUDGET_7B, budget_gib=38),
        Case("7b-full", LLAMA_2_7B, 4, 4096, 8, 10, ALL_RECOMPUTED, budget_gib=38),
        Case("7b-short", LLAMA_2_7B, 1, 2048, 64, 20, (parcomp("none"), compiled("none"))),
        Case("70b", LLAMA_2_70B, 2, 4096, 256, 3, BUDGET_70B, budget_gib=38),
        # These two check the benchmark itself, on any machine. Their times mean nothing.
        Case("tiny", TINY | {"tie_word_embeddings": True}, 4, 128, 1, 5, ONE_RANK),
        Case("tiny-sharded", TINY, 4, 128, 4, 3, (parcomp(2), eager("full"), compiled(2))),
    )
}
