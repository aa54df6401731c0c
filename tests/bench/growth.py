"""Time and memory at ten times the steps, the corpus, the checkpoint and the finished jobs."""

import json
import resource
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from product import TLCOORD, cluster, run
from report import number, row, table
from workloads import MIB, SMALL, job_of, memory_mib

TINY = SMALL | {"n_embd": 16, "n_layer": 1}


def run_and_resume(job, folder):
    """The seconds, and the MiB of the largest process."""
    start = time.perf_counter()
    run(job, folder)
    run(job | {"train": job["train"] | {"steps": job["train"]["steps"] + 1}}, folder)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def steps(count, folder):
    return run_and_resume(job_of(TINY, 8, 1, count), folder)


def corpus(mib, folder):
    job = job_of(TINY, 8, 1, 10)
    text = Path(job["data"]["train"]).read_bytes()
    with open(folder / "corpus.txt", "wb") as file:
        file.writelines([text] * (mib * MIB // len(text)))
    return run_and_resume(job | {"data": {"train": "corpus.txt"}}, folder)


def checkpoint(layers, folder):
    return run_and_resume(job_of(SMALL | {"n_embd": 512, "n_layer": layers}, 8, 1, 1), folder)


def finished_jobs(count, folder):
    (folder / "job.json").write_text(json.dumps({"command": ["/bin/true"]}))
    with cluster(workers=1) as (state, [coordinator, _]):
        start = time.perf_counter()
        for _ in range(count):
            command = [TLCOORD, "submit", folder / "job.json", "--wait", "--config", state / "client.yaml"]
            subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start, memory_mib(coordinator.pid)


def measure(work, size):
    """In a process of its own, whose count of its children's memory starts afresh."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
        return pool.submit(work, size, Path(folder)).result()


WORK = {
    "steps": (steps, 10_000),
    "MiB of text": (corpus, 50),
    "layers of 36 MiB in a checkpoint": (checkpoint, 3),
    "finished jobs": (finished_jobs, 100),
}

table("Work", "Seconds", "At ten times", "Peak MiB", "At ten times")
for name, (work, size) in WORK.items():
    (seconds, mib), (more_seconds, more_mib) = measure(work, size), measure(work, 10 * size)
    row(f"{size:,} {name}", *map(number, (seconds, more_seconds, mib, more_mib)))
