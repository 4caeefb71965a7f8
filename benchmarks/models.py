"""The benchmarks' models, as keyword arguments of `transformers.AutoConfig.for_model`."""

from typing import Any

Config = dict[str, Any]


def llama(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **rest: Any) -> Config:
    return {
        "model_type": "llama",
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


def qwen3(*sizes: int, **rest: Any) -> Config:
    return llama(*sizes, model_type="qwen3", tie_word_embeddings=True, rms_norm_eps=1e-6, **rest)


def qwen3_moe(
    vocab: int, hidden: int, *sizes: int, experts: int, chosen: int, width: int, **rest: Any
) -> Config:
    mixture = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return qwen3(vocab, hidden, 3 * hidden, *sizes, norm_topk_prob=True, **mixture, **rest) | {
        "model_type": "qwen3_moe"
    }


def gemma2(*sizes: int, **rest: Any) -> Config:
    """Of transformers' own implementations, the default one leaves out the soft cap on attention."""
    return llama(*sizes, model_type="gemma2", attn_implementation="eager", rms_norm_eps=1e-6, **rest)


def gpt2(vocab: int, hidden: int, layers: int, heads: int, **rest: Any) -> Config:
    """Without dropout, which no two contenders would draw alike."""
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return {"model_type": "gpt2", "vocab_size": vocab, "use_cache": False, **sizes, **dropout, **rest}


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
# Qwen3-1.7B with half of its layers.
QWEN3_1B = qwen3(151936, 2048, 6144, 14, 16, 8, head_dim=128)
# Gemma-2-2B's vocabulary, heads and soft caps, at two thirds of its width and depth, and half its window.
GEMMA2_1B = gemma2(256000, 1536, 6144, 18, 8, 4, head_dim=256, sliding_window=2048)
# Qwen3-30B-A3B with half its width, query heads and experts, 12 of its 48 layers, and a tied head.
QWEN3_MOE = qwen3_moe(151936, 1024, 12, 16, 4, experts=64, chosen=8, width=384, head_dim=128)
GPT2_XL = gpt2(50257, 1600, 48, 25)

# Wide initial weights make so small a model's loss depend on its layers, and low caps on the caps.
TINY = llama(256, 64, 192, 3, 4, 2, initializer_range=0.1)
TINY_TIED = TINY | {"tie_word_embeddings": True}
TINY_QWEN3 = qwen3(256, 64, 192, 2, 4, 2, head_dim=16, initializer_range=0.1)
TINY_QWEN3_MOE = qwen3_moe(
    256, 64, 2, 4, 2, experts=8, chosen=2, width=32, head_dim=16, initializer_range=0.1
)
TINY_GEMMA2 = gemma2(256, 64, 192, 2, 4, 2, head_dim=16, sliding_window=32, initializer_range=0.1) | {
    "query_pre_attn_scalar": 1,
    "attn_logit_softcapping": 1.0,
    "final_logit_softcapping": 3.0,
}
TINY_GPT2 = gpt2(251, 64, 2, 4, initializer_range=0.1, bos_token_id=0, eos_token_id=0)
