"""What tlcoord's watching costs a program with steps of 20 ms, on two ranks.

The cost is far below the noise of a step's time, so its parts are timed themselves.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from product import TLCOORD
from report import row, table

STEP_SECONDS = 0.02
STEPS = 1000


def cpu_seconds(tasks):
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def measure(uses_state):
    import torch
    import torch.distributed as dist
    from torch.optim.optimizer import _global_optimizer_post_hooks

    watcher = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    keeper = list(Path(f"/proc/{os.getppid()}/task").iterdir())
    dist.init_process_group("gloo")
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    [hook] = _global_optimizer_post_hooks.values()
    if uses_state:
        from tlcoord.torch import State

        state = State(model=model, optimizer=optimizer)
        state.restore()
    matrix, in_step = torch.ones(128, 128), 0
    before = cpu_seconds(watcher), cpu_seconds(keeper)
    for step in range(1, STEPS + 1):
        end = time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < end:
            loss = (matrix @ matrix)[0, 0]
        dist.barrier()
        start = time.perf_counter()
        hook(optimizer, (), {})
        if uses_state:
            state.commit(step, loss=loss)
        in_step += time.perf_counter() - start
    if dist.get_rank() == 0:
        print(json.dumps([in_step, cpu_seconds(watcher) - before[0], cpu_seconds(keeper) - before[1]]))
    dist.destroy_process_group()


def main():
    table("Share of a 20 ms step", "In the step", "Watcher thread", "Keeper", "All")
    for title, argument in (("An unchanged program", "plain"), ("With State, without its saves", "state")):
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--nproc-per-node=2", "--set", "fault_tolerance={snapshot_every: never, warm_restart: false}"]
            environment = os.environ | {"PYTHON_EXEC": sys.executable, "XDG_CONFIG_HOME": folder}
            command = [TLCOORD, "launch", *flags, Path(__file__).resolve(), argument]
            parts = json.loads(subprocess.check_output(command, cwd=folder, env=environment))
        row(title, *(f"{seconds / (STEPS * STEP_SECONDS):.2%}" for seconds in (*parts, sum(parts))))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1] == "state")
    else:
        main()
