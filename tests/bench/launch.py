"""How soon a job on two nodes is under way, and an idle daemon's memory, beside torchrun. They take turns."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from product import TLCOORD, cluster, read_lines, torchrun_on_nodes
from report import medians, score
from workloads import SMALL, job_of, memory_mib

ROUNDS = 7


def run_together(*commands):
    """Returns what they printed."""
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    }
    processes = [subprocess.Popen(each, **options) for each in commands]
    printed = b"".join(process.communicate()[0] for process in processes)
    if any(process.returncode for process in processes):
        raise RuntimeError(f"{commands[0]} failed")
    return printed


def submit(job, moment):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(job | {"output": "."}))
        start = time.time()
        run_together([TLCOORD, "submit", path, "--wait", "--config", state / "client.yaml"])
        return moment(Path(folder)) - start


def torchrun(program, moment):
    start = time.time()
    return moment(run_together(*[torchrun_on_nodes(2, *program)] * 2)) - start


def torchrun_agent_mib():
    command = torchrun_on_nodes(1, "--no-python", "sh", "-c", "echo up; exec sleep 60")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as agent:
        agent.stdout.readline()
        mib = memory_mib(agent.pid, "VmRSS")
        agent.terminate()
    return mib


with cluster(workers=2) as (state, [_, worker, _]):
    training = job_of(SMALL, 128, 16, steps=2, parallel={"dp": 2})
    first_sum = [Path(__file__).with_name("torch_all_reduce.py"), '{"sizes": [4]}']
    seconds = medians(
        ROUNDS,
        lambda: submit(training, lambda folder: read_lines(folder / "metrics.jsonl")[0]["time"]),
        lambda: torchrun(first_sum, lambda printed: json.loads(printed)[0]["first_done"]),
        lambda: submit({"command": ["/bin/true"], "resources": {"world_size": 2}}, lambda _: time.time()),
        lambda: torchrun(["--no-python", "/bin/true"], lambda _: time.time()),
    )
    score("Seconds from submit to the first step", *seconds[:2], least=15, is_time=True)
    score("Seconds from submit to the end of `true`", *seconds[2:], is_time=True)
    score("MiB in an idle worker or agent", memory_mib(worker.pid, "VmRSS"), torchrun_agent_mib())
