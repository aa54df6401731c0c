"""Prints all that it can observe of its start, and then trains until it is stopped."""

import atexit
import os
import signal
import sys

os.environ["OMP_NUM_THREADS"] = "2"
os.environ.setdefault("HF_HOME", os.path.join(os.path.dirname(__file__), "hub"))
atexit.register(os.write, 1, b"\nexit handler ran\n")
above = {
    "environment": dict(os.environ),
    "packages": sorted({"torch", "numpy", "huggingface_hub", "edited"} & sys.modules.keys()),
    "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "path": sys.path.copy(),
}

import json  # noqa: E402
import random  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402

import edited  # noqa: E402
import huggingface_hub.constants  # noqa: E402
import numpy  # noqa: E402
import torch  # noqa: E402

unseeded = [random.random(), numpy.random.random(), torch.rand(1).item()]
torch.manual_seed(0)
device = json.loads(sys.argv[1])["device"]
seen = {
    "above": above,
    "arguments": [sys.argv, sys.orig_argv, str(sys.flags), sys.executable],
    "main": [__name__, __file__, __spec__, sys.modules["__main__"].__dict__ is globals(), sys._getframe().f_back],
    "process": [os.getcwd(), os.nice(0), os.getpgrp() == os.getpid(), open("/proc/self/oom_score_adj").read()],  # noqa: SIM115
    "streams": [os.readlink(f"/proc/self/fd/{number}").partition(":")[0] for number in range(3)],
    "threads": [torch.get_num_threads(), [thread.name for thread in threading.enumerate()]],
    "cuda": torch.cuda.is_initialized(),
    "hub": huggingface_hub.constants.HF_HOME,
    "batches": [batch.tolist() for batch in torch.utils.data.DataLoader(range(8), 4, shuffle=True, num_workers=2)],
    "matmul": (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(),
}
is_warm = "torch._dynamo" in sys.modules  # only the first optimizer imports it
print("\nseen", json.dumps({"seen": seen, "unseeded": unseeded, "edited": edited.VALUE, "is_warm": is_warm}))

weight = torch.nn.Parameter(torch.ones(1, device=device))
optimizer = torch.optim.AdamW([weight])
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
while True:
    weight.sum().backward()
    optimizer.step()
    time.sleep(0.02)
