"""The peer of `scripts/bench all_reduce` and `launch`.

For each size in bytes, rank 0 prints the seconds of a call, and when the first was done.
"""

import json
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
results = []
for size in json.loads(sys.argv[1])["sizes"]:
    values = torch.zeros(size // 4)
    dist.all_reduce(values)
    first_done = time.time()
    calls = min(200, (256 << 20) // size)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(values)
    results.append({"seconds": (time.perf_counter() - start) / calls, "first_done": first_done})
if dist.get_rank() == 0:
    print(json.dumps(results))
dist.destroy_process_group()
