"""The parts of tlcoord.torch.State. `keeper`, `shards` and `checkpoints` need no PyTorch."""
