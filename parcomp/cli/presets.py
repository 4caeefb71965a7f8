"""Well-known models at their published sizes, as the contents of a config.json."""

from typing import Any


def _decoder(
    kind: str, vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": False,
        **rest,
    }


def _gpt(hidden: int, layers: int, heads: int, positions: int) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": hidden,
        "n_layer": layers,
        "n_head": heads,
        "n_positions": positions,
    }


def _context(positions: int, theta: float, eps: float, **rope: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": theta} | rope
    return {"max_position_embeddings": positions, "rms_norm_eps": eps, "rope_parameters": rope}


def _long_llama(factor: float) -> dict[str, Any]:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return _context(131072, 5e5, 1e-5, rope_type="llama3", factor=factor, **bands)


_LLAMA2 = _context(4096, 1e4, 1e-5)
_LLAMA3 = _context(8192, 5e5, 1e-5)
_MIXTRAL = _context(32768, 1e6, 1e-5) | {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN3 = _context(40960, 1e6, 1e-6) | {"head_dim": 128}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

PRESETS: dict[str, dict[str, Any]] = {
    "llama2-7b": _decoder("llama", 32000, 4096, 11008, 32, 32, 32, **_LLAMA2),
    "llama2-13b": _decoder("llama", 32000, 5120, 13824, 40, 40, 40, **_LLAMA2),
    "llama2-70b": _decoder("llama", 32000, 8192, 28672, 80, 64, 8, **_LLAMA2),
    "llama3-8b": _decoder("llama", 128256, 4096, 14336, 32, 32, 8, **_LLAMA3),
    "llama3-70b": _decoder("llama", 128256, 8192, 28672, 80, 64, 8, **_LLAMA3),
    "llama3-405b": _decoder("llama", 128256, 16384, 53248, 126, 128, 8, **_long_llama(8.0)),
    "llama3.2-1b": _decoder(
        "llama", 128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True, **_long_llama(32.0)
    ),
    "mistral-7b": _decoder(
        "mistral", 32000, 4096, 14336, 32, 32, 8, sliding_window=4096, **_context(32768, 1e4, 1e-5)
    ),
    "mixtral-8x7b": _decoder("mixtral", 32000, 4096, 14336, 32, 32, 8, **_MIXTRAL),
    "qwen2.5-7b": _decoder("qwen2", 152064, 3584, 18944, 28, 28, 4, **_context(131072, 1e6, 1e-6)),
    "qwen3-8b": _decoder("qwen3", 151936, 4096, 12288, 36, 32, 8, **_QWEN3),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, norm_topk_prob=True, **_QWEN3, **_QWEN3_EXPERTS
    ),
    "gemma2-9b": _decoder("gemma2", 256000, 3584, 14336, 42, 16, 8, head_dim=256, tie_word_embeddings=True),
    "gpt2-124m": _gpt(768, 12, 12, 1024),
    "gpt3-175b": _gpt(12288, 96, 96, 2048),
}
