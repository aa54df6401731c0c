"""The peer of `scripts/bench fine_tune` and gpu-check's `lora`: TRL's SFTTrainer without padding or recomputation.

It takes the case as JSON, and writes a line for each step to the file that the case names.
"""

import json
import resource
import sys
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

case = json.loads(sys.argv[1])
on_gpu = case["device"] == "cuda"


class Recorder(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" not in logs:
            return
        line = {"step": state.global_step, "loss": float(logs["loss"]), "time": time.time()}
        host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        line["peak_bytes"] = torch.cuda.max_memory_allocated() if on_gpu else host_bytes
        with open(case["metrics"], "a") as file:
            print(json.dumps(line), file=file)


# There are two ways to do without padding: one example in a pass, or a flattened batch.
in_a_pass = case["examples_in_a_pass"]
with tempfile.TemporaryDirectory() as folder, open(case["data"]) as lines:
    settings = SFTConfig(
        folder,
        max_steps=case["steps"],
        per_device_train_batch_size=in_a_pass,
        gradient_accumulation_steps=case["batch"] // in_a_pass,
        padding_free=in_a_pass > 1,
        max_length=None,
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        optim="adamw_torch_fused",
        learning_rate=3e-4 if case["lora"] else 2e-5,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.1,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    dtype = torch.bfloat16 if on_gpu and case["lora"] else torch.float32
    SFTTrainer(
        AutoModelForCausalLM.from_pretrained(case["model"], dtype=dtype),
        settings,
        train_dataset=Dataset.from_list([json.loads(line) for line in lines]),
        processing_class=AutoTokenizer.from_pretrained(case["model"]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if case["lora"] else None,
        callbacks=[Recorder()],
    ).train()
