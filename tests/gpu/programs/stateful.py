"""Trains with State under DDP, FSDP2 or tensor parallelism, and prints a checksum of the weights that it ends with."""

import hashlib
import os
import random
import time

import numpy
import torch
import torch.distributed as dist
from joining import case, device, join, rank, say, world_size
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tlcoord.torch

GLOBAL_BATCH = 12


def make_model():
    torch.manual_seed(0)
    # Without noise, the run does not depend on the number of ranks.
    noise = [torch.nn.BatchNorm1d(24), torch.nn.Dropout(0.1)] if case.get("noise") else []
    layers = [torch.nn.Linear(24, 9000), torch.nn.Tanh(), torch.nn.Linear(9000, 24), *noise]
    layers += [torch.nn.Linear(24, 24), torch.nn.Linear(24, 24)]
    layers[-1].weight = layers[-2].weight
    model = torch.nn.Sequential(*layers).to(device)
    if case.get("extras"):
        model.register_buffer("seen", torch.zeros(50_000, device=device))
        return torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    if case["kind"] == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)
    if case["kind"] == "by hand":  # every rank has weights of its own, in plain tensors
        return model
    mesh = dist.init_device_mesh(device.type, (world_size,))
    if case["kind"] == "fsdp":
        return fully_shard(model, mesh=mesh)
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


torch.use_deterministic_algorithms(True)
join()
model = make_model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=False)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
for seed in (torch.manual_seed, random.seed, numpy.random.seed):
    seed(rank)

state = tlcoord.torch.State(model=model, optimizer=optimizer, scheduler=scheduler)
step = state.restore()
if rank == 0:
    say("resumed", step)
for step in range(step + 1, case["steps"] + 1):  # noqa: B020
    batch = torch.randn(GLOBAL_BATCH, 24, generator=torch.Generator().manual_seed(step))
    batch = (batch if case["kind"] == "tp" else batch.chunk(world_size)[rank]).to(device)
    noise = random.random() + numpy.random.random() if case.get("noise") else 0
    loss = (model(batch + noise) - batch).square().mean()
    loss.backward()
    if case.get("extras"):  # a large buffer that differs between ranks in a few elements, and gradient accumulation
        model.module.seen[2 * step + rank] += 1
    if not case.get("extras") or step % 4 == 0:
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    state.commit(step, loss=loss, save=step == case["steps"])
    if os.path.exists(case.get("brake", "")):
        time.sleep(0.1)
    if step == case.get("fail_at") and rank == 0:
        time.sleep(1)
        raise ValueError("the program's own fault")

weights = {name: whole(each) for name, each in model.named_parameters()}
if case.get("extras"):
    weights["seen"] = whole(model.module.seen)
checksum = hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights.values())).hexdigest()
say("ended", {"rank": rank, "checksum": checksum, "first": list(weights.values())[0].flatten()[:50].tolist()})
dist.destroy_process_group()
