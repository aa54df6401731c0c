"""A small script for Transformers' Trainer or TRL's SFTTrainer. With `attach` it has tlcoord's two lines."""

import hashlib
import json
import os
import sys
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

case = json.loads(sys.argv[1])


class Pace(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if "metrics" in case and state.is_world_process_zero:
            with open(case["metrics"], "a") as metrics:
                print(json.dumps({"step": state.global_step, "time": time.time(), "pid": os.getpid()}), file=metrics)
        if os.path.exists(case.get("brake", "")):
            time.sleep(0.1)


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
rows = torch.randint(2, 64, (case.get("rows", 56), 16)).tolist()
on_cpu = case["device"] == "cpu"
settings = {
    "output_dir": tempfile.mkdtemp(dir=os.environ.get("TL_RANK_DIR")),
    "max_steps": case["steps"],
    "learning_rate": case.get("lr", 1e-3),
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 5,
    "save_strategy": "no",
    "use_cpu": on_cpu,
    "bf16": False,
    "ddp_backend": "gloo" if on_cpu else "nccl",
    "full_determinism": not on_cpu,
    "disable_tqdm": True,
}
if case.get("library") == "trl":
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(token): token for token in range(64)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    data = Dataset.from_dict({"input_ids": rows})
    trainer = SFTTrainer(model, SFTConfig(**settings), train_dataset=data, processing_class=tokenizer, callbacks=[Pace])
else:
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, TrainingArguments(**settings), train_dataset=data, callbacks=[Pace])

if case.get("attach"):
    import tlcoord.transformers

    tlcoord.transformers.attach(trainer)
result = trainer.train()

checksum = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())).hexdigest()
losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
if trainer.is_world_process_zero():
    print("\nended", json.dumps({"checksum": checksum, "losses": losses}))
    print("train_loss", result.training_loss)
