# Trains a character-level mixture of experts from scratch: 16 experts in each layer, of which a token uses 2.
# It takes the data of shakespeare.yaml, which says how to get it.
#   tlcoord run experts.yaml
#   tlcoord run experts.yaml --set parallel.ep=2 --fresh    # two ranks, with 8 experts each
model:
  config:
    model_type: qwen3_moe
    vocab_size: 256
    max_position_embeddings: 64
    hidden_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    num_experts: 16
    num_experts_per_tok: 2
    moe_intermediate_size: 128
    norm_topk_prob: true
    intermediate_size: 256  # of any layers in mlp_only_layers

data:
  train: train.txt
  validation: validation.txt
  tokenizer: bytes

train:
  steps: 2000
  global_batch_size: 12
  validate_every: 500
  router_aux_loss: 0.02  # the default of 0.001 leaves some experts almost idle
  optimizer: {lr: 1e-3, betas: [0.9, 0.99], schedule: cosine, warmup_steps: 100, min_lr: 1e-4}
