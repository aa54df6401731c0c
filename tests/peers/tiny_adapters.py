"""PEFT adapters of the tiny models. Between them they have fused and separate modules, and bases of each type."""

import json

import reference
import torch
from peft import LoraConfig, PeftModel, get_peft_model

ADAPTERS = {
    "lora_gpt2": ("tied", {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "fan_in_fan_out": True}),
    "lora_llama": ("llama", {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}),
    "lora_qwen2": ("qwen2", {"r": 8, "target_modules": ["q_proj", "v_proj", "gate_proj"], "use_rslora": True}),
    "lora_phi3": ("phi3", {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}),
    "lora_gemma3": ("gemma3", {"r": 2, "lora_alpha": 4, "target_modules": r".*\.(k|o|down)_proj"}),
    "lora_mixtral": ("mixtral", {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
}


def make_adapter(base_folder, options, folder):
    model = get_peft_model(reference.load_model(base_folder), LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # it starts as zero, which would hide A
                parameter.normal_(std=0.05)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def load_adapter(base_folder, folder):
    return PeftModel.from_pretrained(reference.load_model(base_folder), folder, is_trainable=True).eval()
