"""An ordinary DDP script, in which one rank meets the trouble that the case names. It knows nothing of tlcoord."""

import ctypes
import threading
import time

import torch
import torch.distributed as dist
from joining import case, device, join, rank

PAUSE_SECONDS = 40


def has(trouble):
    return case["trouble"] == trouble and rank == case.get("rank", rank)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if has("loader") and index == 20:
            time.sleep(10**6)  # loader
        if has("straggler"):
            time.sleep(0.05)
        return torch.ones(8)


def make_trouble():
    if has("deadlock"):
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # deadlock
    if has("gil"):
        while True:
            ctypes.PyDLL(None).sleep(10**6)  # gil
    if has("mismatch"):
        dist.broadcast(torch.ones(3, device=device), 0)  # mismatch
    if case["trouble"] == "evaluation":
        if rank == 0:
            time.sleep(PAUSE_SECONDS)
        dist.barrier()
    if has("save"):
        time.sleep(PAUSE_SECONDS)
    if has("shared evaluation"):
        for batch in range(PAUSE_SECONDS * 2):
            time.sleep(0.5 if batch % 3 == rank else 0)
            dist.all_reduce(torch.ones(1, device=device))


def main():
    if has("start"):
        time.sleep(10**6)  # start
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
    optimizers = [torch.optim.SGD([each], 0.01) for each in model.parameters()]
    loader = torch.utils.data.DataLoader(Samples(), 4, num_workers=int(case["trouble"] == "loader"))
    for step, batch in zip(range(1, case.get("steps", 10) + 1), loader, strict=False):
        loss = model(batch.to(device)).sum()
        loss.backward()
        loss.item()
        for optimizer in optimizers:
            optimizer.step()
        if step == 5:
            make_trouble()
    dist.destroy_process_group()


main()
