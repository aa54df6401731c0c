resources: {world_size: 8, max_memory_per_device: 1GiB}
parallel: {tp: 2, pp: 2, schedule: interleaved, virtual_stages: 2, order: [pp, dp, tp]}
hardware: {gpu: A100, teraflops: 100, link_bandwidth: 10GB}
model: {config: {vocab_size: 256, n_positions: 16, n_embd: 16, n_layer: 4, n_head: 2}}
data: {train: a.txt}
train: {steps: 2, global_batch_size: 8, dynamic_batching: {enabled: true, every: 2, max_micro_batch_size: 4}}
communication: {sync: reduce_scatter, algorithm: tree, max_chunk_size: 4KiB, compression: {type: top_k, ratio: 0.5}}
memory: {strategy: standard, offload: cpu}
