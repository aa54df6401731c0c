# Fine-tunes SmolLM2 on chats, with LoRA. docs/fine-tuning.md is the tutorial.
# Put chats.jsonl beside this file, and run the job:
#   tlcoord run fine-tune.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: chats.jsonl, validation_split: 0.05}
lora: true
