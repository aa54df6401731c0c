"""llama.cpp as a peer of `scripts/bench generate`: writes a model in its GGUF format, and times it.

The files are only for timing: they have no tokenizer, and Q and K are not permuted for llama.cpp's RoPE.
"""

import json
import struct
import subprocess
from pathlib import Path

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# The first configuration, and the changes to it that may make it faster.
CONFIGURATIONS = (
    {"dtype": "fp16", "flash_attention": "on", "unified_cache": False},
    [{"dtype": "bf16"}, {"flash_attention": "off"}, {"unified_cache": True}],
)
ALIGNMENT = 32
TENSOR_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
# Parts of Transformers' names, and llama.cpp's for them.
NAMES = {
    "gpt2": {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "transformer.h": "blk",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    },
    "llama": {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "model.layers": "blk",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    },
}


def metadata_of(config):
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        sizes["feed_forward_length"] = 4 * config.hidden_size
        sizes["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        sizes["feed_forward_length"] = config.intermediate_size
        sizes["attention.head_count_kv"] = config.num_key_value_heads
        sizes["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
    general = {"general.architecture": config.model_type, "tokenizer.ggml.model": "none"}
    return general | {f"{config.model_type}.{key}": value for key, value in sizes.items()}


def tensors_of(model, dtype):
    """Matrices get `dtype`. llama.cpp wants all other tensors in fp32."""
    family = model.config.model_type
    for name, parameter in model.named_parameters():
        for old, new in NAMES[family].items():
            name = name.replace(old, new)
        is_transposed = family == "gpt2" and name.startswith("blk") and parameter.dim() == 2
        tensor = parameter.detach().T if is_transposed else parameter.detach()
        is_matrix = tensor.dim() == 2 and not name.startswith("position_embd")
        yield name, tensor.to(dtype if is_matrix else torch.float32).contiguous()


def encode_text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def encode_value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + encode_text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def padded(data):
    return data + bytes(-len(data) % ALIGNMENT)


def write_gguf(model, dtype, path):
    metadata, tensors = metadata_of(model.config), dict(tensors_of(model, DTYPES[dtype]))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(encode_text(key) + encode_value(value) for key, value in metadata.items())
    data = bytearray()
    for name, tensor in tensors.items():
        sides = tensor.shape[::-1]
        header += encode_text(name)
        header += struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, TENSOR_TYPES[tensor.dtype], len(data))
        data += padded(tensor.view(torch.uint8).numpy().tobytes())
    Path(path).write_bytes(padded(header) + data)


def seconds_to_generate(program, folder, prompts, prompt_tokens, new_tokens, configuration):
    """On two threads, from `folder`/DTYPE.gguf. The first new token comes from the prefill, whose time counts."""
    command = [program, "--model", Path(folder, f"{configuration['dtype']}.gguf"), "--threads", 2]
    # The program can exit before its logging thread has printed the last result, so a short run follows ours.
    command += ["-npl", f"{prompts},1", "-npp", prompt_tokens, "-ntg", new_tokens - 1, "--ctx-size", prompts * 256]
    command += ["--flash-attn", configuration["flash_attention"], "--output-format", "jsonl"]
    command += ["--kv-unified" if configuration["unified_cache"] else "--no-kv-unified"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"llama.cpp failed: {result.stderr}")
    line = next(line for line in result.stdout.splitlines() if line.startswith("{"))
    return json.loads(line)["t"]
