"""What the processor can do at best, and how much arithmetic a model asks of it."""

import subprocess
from pathlib import Path

from product import TLCOORD
from transformers import AutoConfig


def has_bf16_instructions():
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def peak_gflops():
    """Of two cores, in fp32."""
    return float(subprocess.run([TLCOORD.with_name("peak_bench")], capture_output=True, check=True).stdout)


def training_flops_per_token(config, length):
    """Of a dense model's matmuls, forward and backward. Masked scores and recomputation do not count."""
    config = AutoConfig.for_model(**{"model_type": "gpt2"} | config)
    hidden = config.hidden_size
    if config.model_type == "gpt2":
        layer_weights = 12 * hidden * hidden
    else:
        kv_size = config.num_key_value_heads * config.head_dim
        layer_weights = hidden * (2 * hidden + 2 * kv_size + 3 * config.intermediate_size)
    attention = hidden * length  # two matmuls, over half of the sequence on average
    return 6 * (config.num_hidden_layers * (layer_weights + attention) + config.vocab_size * hidden)
