"""The time of a job of `true` on two nodes, and an idle daemon's memory, beside torchrun. They take turns."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from product import TLCOORD, cluster, torchrun_on_nodes

ROUNDS = 7


def seconds_for(*commands):
    start = time.perf_counter()
    processes = [subprocess.Popen(each, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for each in commands]
    if any([process.wait() for process in processes]):
        raise RuntimeError(f"{commands[0]} failed")
    return time.perf_counter() - start


def resident_mib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def torchrun_agent_mib():
    command = torchrun_on_nodes(1, "--no-python", "sh", "-c", "echo up; exec sleep 60")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as agent:
        agent.stdout.readline()
        mib = resident_mib(agent)
        agent.terminate()
    return mib


with cluster(workers=2) as (state, [_, worker, _]), tempfile.NamedTemporaryFile("w", suffix=".yaml") as job:
    print("{command: [/bin/true], resources: {world_size: 2}}", file=job, flush=True)
    submit = [TLCOORD, "submit", job.name, "--wait", "--config", state / "client.yaml"]
    rounds = [
        (seconds_for(submit), seconds_for(*[torchrun_on_nodes(2, "--no-python", "/bin/true")] * 2))
        for _ in range(ROUNDS)
    ]
    rows = {
        "Seconds from submit to finished": [statistics.median(each) for each in zip(*rounds, strict=True)],
        "MiB in an idle worker or agent": [resident_mib(worker), torchrun_agent_mib()],
    }

print("| | tlcoord | torchrun | Ratio |\n|---|--:|--:|--:|")
for name, (ours, theirs) in rows.items():
    print(f"| {name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.0f} |")
