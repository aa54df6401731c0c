"""Llama and Qwen2 in plain PyTorch, as one would tune them: Q, K and V share one matmul, and so do gate and up."""

import torch
from torch import nn
from torch.nn import functional


def apply_rope(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
        self.head_counts, self.head_dimension = [heads, kv_heads, kv_heads], hidden // heads
        self.attention_norm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.qkv = nn.Linear(hidden, sum(self.head_counts) * self.head_dimension, bias=config["model_type"] == "qwen2")
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.gate_and_up = nn.Linear(hidden, 2 * config["intermediate_size"], bias=False)
        self.down = nn.Linear(config["intermediate_size"], hidden, bias=False)

    def forward(self, x, cos, sin):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_dimension))  # [batch, token, head, dim]
        q, k, v = qkv.split(self.head_counts, 2)
        q, k, v = (part.transpose(1, 2) for part in (apply_rope(q, cos, sin), apply_rope(k, cos, sin), v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    """The embedding is also the output layer."""

    def __init__(self, config, sequence_length):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(config["vocab_size"], config["hidden_size"]))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        pairs = self.blocks[0].head_dimension // 2
        angles = torch.arange(sequence_length)[:, None, None] * config["rope_theta"] ** (-torch.arange(pairs) / pairs)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, inputs, targets):
        x = functional.embedding(inputs, self.tokens)
        if torch.is_autocast_enabled(x.device.type):
            x = x.bfloat16()  # else the residual stream stays fp32, and moves twice the bytes that tlcoord's does
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return functional.cross_entropy(functional.linear(self.norm(x), self.tokens).flatten(0, 1), targets.flatten())
