"""The models of docs/models.md, tiny and seeded, each with a maker of its batches."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.models import VOCAB, ragged, randomise, tiny


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[int], dict] = ragged


class NanoBlock(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.norm_1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        mixed = self.drop(scores.masked_fill(future, -math.inf).softmax(-1)) @ v
        x = x + self.drop(self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width)))
        return x + self.drop(self.mlp(self.norm_2(x)))


class NanoGpt(nn.Module):
    """Plain torch, with attention written out, learned positions and a tied head."""

    def __init__(self, width=64, heads=4, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, width), nn.Embedding(32, width)
        self.blocks = nn.ModuleList(NanoBlock(width, heads, dropout) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCAB, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, input_ids, labels):
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return {"loss": F.cross_entropy(logits.view(-1, VOCAB), labels.view(-1)), "logits": logits}


def seeded(make):
    def build():
        torch.manual_seed(0)
        return randomise(make()).train()

    return build


def images(seed):
    generator, rows = torch.Generator().manual_seed(seed), 3 + seed % 2
    pixels = torch.randn(rows, 3, 16, 16, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(5, (rows,), generator=generator)}


def translations(seed):
    return {"input_ids": ragged(seed)["input_ids"], "labels": ragged(seed, length=7)["labels"]}


ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.125,
}


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCAB, **ENCODER))


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=5, **ENCODER)
    return transformers.ViTForImageClassification(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=5)
    return transformers.ResNetForImageClassification(config)


def decoder(family, **overrides):
    return Entry(lambda: tiny(family, **overrides))


ZOO = {
    "Llama": decoder("llama"),
    "Qwen2": decoder("qwen2"),
    "Qwen3": decoder("qwen3"),
    "Mistral": decoder("mistral"),
    "Gemma2": decoder("gemma2"),
    "Gemma3": decoder("gemma3_text"),
    "Phi3": decoder("phi3"),
    "GPT-2": decoder("gpt2"),
    "NeoX": decoder("gpt_neox"),
    "Falcon": decoder("falcon"),
    "Mixtral": decoder("mixtral"),
    "Qwen3-MoE": decoder("qwen3_moe"),
    "BERT": Entry(seeded(bert)),
    "T5": Entry(seeded(t5), translations),
    "ViT": Entry(seeded(vit), images),
    "ResNet": Entry(seeded(resnet), images),
    "nanoGPT-style": Entry(seeded(NanoGpt)),
}
