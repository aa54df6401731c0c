"""What snapshots and checkpoints cost two replicas on two nodes of one core each. The settings take turns."""

import statistics
import tempfile
from itertools import pairwise

from product import run_job
from recovery import LARGE, SMALL

ROUNDS = 5
CHECKPOINT_EVERY = 10


def seconds_between_steps(config, batch, steps, **tolerance):
    job = {
        "resources": {"threads_per_rank": 1, "ranks_per_node": 1, "device": "cpu"},
        "parallel": {"dp": 2},
        "model": {"config": config},
        "data": {"train": "/usr/share/common-licenses/GPL-3"},
        "train": {"steps": steps, "global_batch_size": batch},
        "fault_tolerance": tolerance,
    }
    with tempfile.TemporaryDirectory() as folder:
        return [after["time"] - before["time"] for before, after in pairwise(run_job(job, folder, workers=2))]


def snapshot_shares():
    settings = ["never", "auto", 1]
    rounds = [
        [sum(seconds_between_steps(SMALL, 16, 100, snapshot_every=each)) for each in settings] for _ in range(ROUNDS)
    ]
    for index, setting in enumerate(settings[1:], 1):
        shares = [seconds[index] / seconds[0] - 1 for seconds in rounds]
        spread = f"{min(shares):.1%} to {max(shares):.1%}"
        yield f"`snapshot_every: {setting}` over `never`, small model", f"{statistics.median(shares):.1%} ({spread})"


def checkpoint_cost():
    tolerance = {"snapshot_every": "never", "checkpoint_every": CHECKPOINT_EVERY}
    seconds = seconds_between_steps(LARGE, 2, 4 * CHECKPOINT_EVERY, **tolerance)
    step = statistics.median(seconds)
    stall = statistics.median(seconds[CHECKPOINT_EVERY - 1 :: CHECKPOINT_EVERY]) - step
    yield "The step after a checkpoint, over the median step, GPT-2 124M", f"{stall:.2f} s, on {step:.2f} s"


print("| | Added time |\n|---|--:|")
for name, figure in (*snapshot_shares(), *checkpoint_cost()):
    print(f"| {name} | {figure} |")
