# Fine-tunes a pretrained GPT-2 on your text, as two replicas. Put the text beside this file as train.txt
# and validation.txt, and fetch the model:
#   hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json --local-dir distilgpt2
parallel: {dp: 2}

model:
  path: distilgpt2

data:
  train: train.txt
  validation: validation.txt
  sequence_length: 128

train:
  steps: 50
  global_batch_size: 8
  optimizer: {lr: 1e-4, schedule: linear, warmup_steps: 5}
