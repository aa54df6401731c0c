"""The peer: GPT-2, Llama or Qwen2 in plain PyTorch, as one would tune it. Its argument is a case, as JSON.

The vocabulary is padded, attention and AdamW are fused, and the loss is compiled with the model. Under torchrun it
uses DDP and resumes from a checkpoint, or with `state` from tlcoord's State. Rank 0 appends a line to the
case's `metrics` for each step.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch_llama import Llama


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)

    def forward(self, x):
        parts = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1)]
        x = x + self.out(functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocab_size, n_positions, n_embd, n_layer, n_head):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(-(-vocab_size // 64) * 64, n_embd))
        self.positions = nn.Parameter(0.02 * torch.randn(n_positions, n_embd))
        self.blocks = nn.Sequential(*(Block(n_embd, n_head) for _ in range(n_layer)), nn.LayerNorm(n_embd))

    def forward(self, inputs, targets):
        hidden = self.blocks(functional.embedding(inputs, self.tokens) + self.positions)
        return functional.cross_entropy(functional.linear(hidden, self.tokens).flatten(0, 1), targets.flatten())


def make_model(config, sequence_length):
    if config.get("model_type", "gpt2") == "gpt2":
        return Gpt(**{key: value for key, value in config.items() if key != "model_type"})
    return Llama(config, sequence_length)


def main(case):
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    on_gpu = case["device"] == "cuda"
    if on_gpu:
        os.environ["NCCL_HOSTID"] = f"host-{rank // torch.cuda.device_count()}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    length = case.get("sequence_length") or case["config"]["n_positions"]
    with torch.device(case["device"]):
        model = make_model(case["config"], length)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    metrics = Path(case["metrics"])
    checkpoint, done = metrics.with_suffix(".pt"), 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    loss_of = torch.compile(model) if case.get("compile") else model
    if world > 1:
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo")
        loss_of = nn.parallel.DistributedDataParallel(loss_of)
    if case.get("state"):
        from tlcoord.torch import State

        state = State(model=loss_of, optimizer=optimizer)
        done = state.restore()

    shape, micro_batches = (case["batch"] // world, length + 1), case.get("micro_batches", 1)
    for step in range(done + 1, case["steps"] + 1):
        tokens = torch.randint(case["config"]["vocab_size"], shape, device=case["device"])
        start = time.perf_counter()
        loss = 0
        for rows in tokens.chunk(micro_batches):
            with torch.autocast(case["device"], torch.bfloat16, enabled=on_gpu):
                part = loss_of(rows[:, :-1], rows[:, 1:]) / micro_batches
            part.backward()
            loss += part.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        line = {"step": step, "loss": loss.item(), "step_seconds": time.perf_counter() - start, "time": time.time()}
        if rank == 0:
            with metrics.open("a") as file:
                attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
                print(json.dumps(line | {"attempt": attempt, "pid": os.getpid()}), file=file)
        if case.get("state"):
            state.commit(step, loss=loss)
        if rank == 0 and step % case.get("checkpoint_every", step + 1) == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
