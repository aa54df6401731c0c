import datetime
import json
import os
import sys

import torch
import torch.distributed as dist

case = json.loads(sys.argv[1])
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device(case["device"], int(os.environ.get("LOCAL_RANK", 0)) if case["device"] == "cuda" else None)


def join():
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=case.get("timeout", 600))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)


def say(word, value):
    os.write(1, f"\n{word} {json.dumps(value)}\n".encode())
