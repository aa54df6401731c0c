"""Models, jobs and ways to run them that several benchmarks share."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from product import TLCOORD, read_lines

MIB = 1 << 20
SMALL = {"vocab_size": 256, "n_positions": 128, "n_embd": 128, "n_layer": 4, "n_head": 4}
GPT2_124M = {"n_layer": 12}
# A change to a peer's case. By default glibc unmaps each large tensor, and the next step faults its pages in again.
KEEPS_FREED_MEMORY = {"keeps_freed_memory": True}


def job_of(config, length, batch, steps=1_000_000, train=None, **sections):
    return {
        "resources": {"device": "cpu"} | sections.pop("resources", {}),
        "model": {"config": config},
        "data": {"train": "/usr/share/common-licenses/GPL-3", "sequence_length": length},
        "train": {"steps": steps, "global_batch_size": batch} | (train or {}),
        "fault_tolerance": {"snapshot_every": "never", "grace_period": "0s"} | sections.pop("fault_tolerance", {}),
    } | sections


def descendants(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # threads come and go
            children += map(int, (task / "children").read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def memory_mib(pid, kind="VmHWM"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{kind}:")[1].split()[0]) / 1024


class Running:
    def __init__(self, process, metrics):
        self.process, self.metrics = process, metrics

    def lines(self, count):
        """The metrics of the first steps, once there are so many."""
        while not self.metrics.exists() or self.metrics.read_bytes().count(b"\n") < count:
            if self.process.poll() is not None:
                raise RuntimeError(f"tlcoord exited with {self.process.returncode}")
            time.sleep(0.1)
        return read_lines(self.metrics, count)

    def step_seconds(self, skipped, count):
        return [line["step_seconds"] for line in self.lines(skipped + count)[skipped:]]

    def ranks(self):
        return [pid for pid in descendants(self.process.pid) if Path(f"/proc/{pid}/comm").read_text() == "tlrank\n"]


@contextlib.contextmanager
def running(job, workers=1):
    """Runs an endless job for as long as it is needed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(job | {"output": "out"}))
        command = [TLCOORD, "run", path, "--workers", str(workers)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                yield Running(process, Path(folder, "out/metrics.jsonl"))
            finally:
                process.terminate()


def peer_environment(case):
    if not case.get("keeps_freed_memory"):
        return os.environ
    return os.environ | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def run_pytorch(program, case, ranks=1, threads=1):
    """Runs one of this folder's programs under torchrun, and returns the JSON of its last line."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *rendezvous, Path(__file__).with_name(program), json.dumps(case)]
    environment = peer_environment(case) | {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"PyTorch failed: {result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])
