# Chooses a parallel layout for a 70B Llama on 64 nodes of 8 H100s. Planning needs no GPU and no data:
#   tlcoord plan examples/plan-70b.yaml
resources: {world_size: 512, ranks_per_node: 8}
hardware: {gpu: H100}
parallel: auto
model:
  config: {model_type: llama, vocab_size: 128256, hidden_size: 8192, intermediate_size: 28672,
           num_hidden_layers: 80, num_attention_heads: 64, num_key_value_heads: 8, max_position_embeddings: 8192}
data: {train: corpus.tokens, sequence_length: 8192}
train: {steps: 100000, global_batch_size: 1024}
