"""Tiny seeded transformers models, and batches for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 127  # prime, so that no number of ranks divides it
IGNORED = -100

FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gpt2": {"n_positions": 128, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gemma2": {
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 16,
        "attn_implementation": "eager",  # "sdpa" drops the soft cap
    },
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"pad_token_id": 70},
    "gpt_neox": {},
    "falcon": {},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
DENSE_FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gpt2"]


def randomise(model, seed=0):
    """Move norm weights and biases off one and zero, where a missing term would not show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim < 2 or not parameter.any():
                parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def tiny_config(family="llama", layers=2, hidden=64, **overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "bos_token_id": 1,
        "eos_token_id": 2,
        # The usual 0.02 would make attention this small almost uniform, and blind to positions.
        "initializer_range": hidden**-0.5,
    }
    if family not in ("gpt2", "gpt_neox", "falcon"):
        settings |= {"num_key_value_heads": 2, "head_dim": hidden // 4, "intermediate_size": hidden * 3 // 2}
    return AutoConfig.for_model(family, **settings | FAMILIES[family] | overrides)


def tiny(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    return randomise(AutoModelForCausalLM.from_config(tiny_config(family, **overrides)), seed)


def on_meta(family="llama", **overrides):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config(family, **overrides))


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"], **options)
    return randomise(peft.get_peft_model(model, config))


def tokens(seed, rows=3, length=11):
    ids = torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    ids[0, -1] = VOCAB - 1  # the row of the head that uneven shards put at risk
    return {"input_ids": ids, "labels": ids.clone()}


def with_prompt(batch, lengths):
    """The batch with the first `lengths[row]` labels of each row ignored."""
    prompt = torch.arange(batch["labels"].shape[1]) < torch.tensor(lengths)[:, None]
    return batch | {"labels": batch["labels"].masked_fill(prompt, IGNORED)}


def ragged(seed, rows=3, length=11):
    """A batch whose size and number of labels depend on the seed, and so differ between ranks."""
    batch = tokens(seed, rows + seed % 2, length + seed % 5)
    return with_prompt(batch, [(seed + 2 * row) % 6 for row in range(rows + seed % 2)])


def padded(seed, where, rows=3, length=11):
    """Padding of a different amount in each row, labelled as collators do: ignored where masked."""
    batch = tokens(seed, rows, length)
    mask = torch.ones(rows, length, dtype=torch.long)
    for row in range(1, rows):
        amount = 1 + (seed + 2 * row) % 4
        start = {"left": 0, "right": length - amount, "holes": 1 + row, "none": length}[where]
        mask[row, start : start + amount] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, IGNORED)}


def packed(seed, rows=2, length=16):
    """Three documents in each row, marked only by positions that start again."""
    positions = []
    for row in range(rows):
        first, second = 1 + (seed + row) % 4, 7
        positions.append(torch.cat([torch.arange(n) for n in (first, second, length - first - second)]))
    batch, position_ids = tokens(seed, rows, length), torch.stack(positions)
    labels = batch["labels"].masked_fill(position_ids == 0, IGNORED)
    return batch | {"position_ids": position_ids, "labels": labels}
