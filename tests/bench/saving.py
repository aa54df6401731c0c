"""What snapshots cost, and what a checkpoint costs beside `torch.distributed.checkpoint`. The contenders take turns."""

import statistics
import tempfile
from functools import partial
from itertools import pairwise

from report import medians, row, score, table
from workloads import GPT2_124M, KEEPS_FREED_MEMORY, SMALL, job_of, run_pytorch, running

SAVE_EVERY = 6
SAVES = 3
STEPS = (SAVES + 1) * SAVE_EVERY
LENGTH, BATCH = 64, 2


def seconds_between_steps(job, steps, workers=1):
    with running(job, workers) as run:
        return [after["time"] - before["time"] for before, after in pairwise(run.lines(steps))]


def snapshot_shares():
    def seconds(setting):
        sections = {"resources": {"threads_per_rank": 1, "ranks_per_node": 1}, "parallel": {"dp": 2}}
        job = job_of(SMALL, 128, 16, fault_tolerance={"snapshot_every": setting}, **sections)
        return sum(seconds_between_steps(job, 100, workers=2))

    settings = ["never", "auto", 1]
    rounds = [list(map(seconds, settings)) for _ in range(5)]
    table("`snapshot_every`", "Time added to `never`", "Range")
    for index, setting in enumerate(settings[1:], 1):
        shares = [each[index] / each[0] - 1 for each in rounds]
        row(str(setting), f"{statistics.median(shares):.1%}", f"{min(shares):.1%} to {max(shares):.1%}")


def stalls(seconds):
    """All that each save adds to the steps up to the next, given the seconds of the steps from the second on."""
    periods = [seconds[save * SAVE_EVERY - 1 :][:SAVE_EVERY] for save in range(1, SAVES + 1)]
    calm = statistics.median(seconds[1 : SAVE_EVERY - 1] + [period[-1] for period in periods])
    return [sum(period[:-1]) - (SAVE_EVERY - 1) * calm for period in periods]


def our_stalls():
    job = job_of(GPT2_124M, LENGTH, BATCH, fault_tolerance={"checkpoint_every": SAVE_EVERY, "keep_checkpoints": 1})
    return stalls(seconds_between_steps(job, STEPS))


def their_stalls(keeps_staging):
    with tempfile.TemporaryDirectory() as folder:
        case = {"config": GPT2_124M, "length": LENGTH, "batch": BATCH, "steps": STEPS, "save_every": SAVE_EVERY}
        case |= KEEPS_FREED_MEMORY | {"folder": folder, "keeps_staging": keeps_staging}
        return stalls(run_pytorch("torch_trainer.py", case, threads=2)["seconds"][1:])


ours, *theirs = medians(2, our_stalls, partial(their_stalls, False), partial(their_stalls, True))
score("Seconds that a checkpoint of 124M adds", ours, min(theirs), least=2, is_time=True)
snapshot_shares()
