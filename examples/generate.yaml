# Answers the chats in test.jsonl with the model that fine-tune.yaml trained, on two pipeline stages.
#   tlcoord run generate.yaml
task: generate
parallel: {pp: 2}

model:
  path: runs/fine-tune/model

generate:
  prompts: test.jsonl
  max_new_tokens: 32
