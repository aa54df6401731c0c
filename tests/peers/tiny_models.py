"""A tiny random model of each family. Between them they have every option of the decoder."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 257  # odd, so that tensor parallelism has to pad it
GPT2 = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_head": 4}
SHAPE = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0}
GEMMA3 = SHAPE | {
    "head_dim": 8,
    "query_pre_attn_scalar": 5,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 200.0, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
VISION_TOWER = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION_TOWER |= {"image_size": 4, "patch_size": 2}

# The family, the weights' type, the size of a file, and the config.
MODELS = {
    "tied": ("gpt2", torch.float32, "1GB", GPT2 | {"n_layer": 5}),
    "untied": (
        "gpt2",
        torch.float16,
        "15KB",
        GPT2
        | {"n_layer": 2, "n_inner": 24, "layer_norm_epsilon": 1e-3}
        | {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True},
    ),
    "llama": (
        "llama",
        torch.bfloat16,
        "30KB",
        SHAPE
        | {"vocab_size": 483, "head_dim": 8, "attention_bias": True, "mlp_bias": True, "eos_token_id": [0, 2]}
        | {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "qwen2": (
        "qwen2",
        torch.float16,
        "1GB",
        SHAPE
        | {"pad_token_id": 129}
        | {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": (
        "qwen3",
        torch.float32,
        "1GB",
        SHAPE
        | {"pad_token_id": 2}
        | {"head_dim": 6, "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}},
    ),
    "mistral": ("mistral", torch.bfloat16, "1GB", SHAPE | {"sliding_window": 4, "rms_norm_eps": 1e-2}),
}

# These have their goldens in their own folders, each from its own seed, so that adding one changes no other.
SELF_CONTAINED = {
    "yarn": (
        "qwen2",
        torch.bfloat16,
        "1GB",
        SHAPE
        | {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "tie_word_embeddings": True}
        | {"rope_parameters": LLAMA3_ROPE | {"rope_type": "yarn", "factor": 2.0, "beta_fast": 2}},
    ),
    # Every sample and prompt is longer than its original positions, so LongRoPE takes the long factors.
    "phi3": (
        "phi3",
        torch.bfloat16,
        "1GB",
        SHAPE
        | {"num_hidden_layers": 2, "pad_token_id": 129, "sliding_window": 6, "original_max_position_embeddings": 8}
        | {"rope_parameters": LONGROPE | {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}},
    ),
    # As Phi-4-mini: tied embeddings, and RoPE on three quarters of a head, here with the short factors.
    "phi4": (
        "phi3",
        torch.bfloat16,
        "1GB",
        SHAPE
        | {"hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": None, "tie_word_embeddings": True}
        | {"max_position_embeddings": 8192, "partial_rotary_factor": 0.75}
        | {"rope_parameters": LONGROPE | {"short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 5.0, 9.0]}},
    ),
    "gemma3": ("gemma3_text", torch.bfloat16, "1GB", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3_vision": (
        "gemma3",
        torch.bfloat16,
        "1GB",
        {"text_config": GEMMA3 | {"eos_token_id": None}, "vision_config": VISION_TOWER, "mm_tokens_per_image": 1},
    ),
    # Its middle layer is dense, and its routing weights do not sum to 1.
    "qwen3_moe": (
        "qwen3_moe",
        torch.bfloat16,
        "1GB",
        SHAPE
        | {"head_dim": 6, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
        | {"mlp_only_layers": [1], "router_aux_loss_coef": 0.05, "use_sliding_window": True, "sliding_window": 7},
    ),
    "mixtral": (
        "mixtral",
        torch.bfloat16,
        "1GB",
        SHAPE | {"num_hidden_layers": 2, "num_local_experts": 4, "intermediate_size": 12, "router_aux_loss_coef": 0.2},
    ),
}


def rewrite_as_transformers_4(path):
    config = json.loads(path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    path.write_text(json.dumps(config, indent=2) + "\n")


def make_model(name, folder):
    family, dtype, max_shard_size, config = (MODELS | SELF_CONTAINED)[name]
    config = {"bos_token_id": None, "eos_token_id": None} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(config)))
    with torch.no_grad():
        # Fresh biases and gains are 0 and 1, which would hide their being mixed up. Rotary positions only
        # show once attention is uneven.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if family == "gpt2" else 0.25))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if family == "llama":
        rewrite_as_transformers_4(folder / "config.json")
