# Measures the loss and perplexity of the model that fine-tune.yaml trained, on the chats in test.jsonl.
#   tlcoord run evaluate.yaml
# To measure the base model instead, add --set model.adapter=null.
task: evaluate

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  adapter: runs/fine-tune/adapter

data:
  validation: test.jsonl
