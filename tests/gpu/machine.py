"""The bundle's programs on this machine, as plain commands or as a cluster on loopback."""

import contextlib
import itertools
import json
import math
import os
import signal
import site
import subprocess
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
MOST_RANKS = 8


def eventually(what, holds, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return result


def json_lines(path):
    """The whole lines so far."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Machine:
    def __init__(self, device, folder, logs):
        self.device, self.folder, self.logs = device, folder, logs
        self.is_real = device == "cuda"
        wheels = [str(path) for root in site.getsitepackages() for path in Path(root).glob("nvidia/*/lib")]
        search = [str(BUNDLE / "lib"), *wheels, "/usr/local/cuda/lib64", os.environ.get("LD_LIBRARY_PATH")]
        # For our programs only: PyTorch keeps its own libraries.
        self.environment = {"LD_LIBRARY_PATH": ":".join(filter(None, search)), "TL_TEST_DEVICE": device}

    @contextlib.contextmanager
    def started(self, name, command, environment):
        """A process whose output goes to the log `name`, and which ends with the block."""
        with (self.logs / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def log_of(self, name):
        return (self.logs / f"{name}.log").read_text(errors="replace")

    def run(self, name, command, environment, seconds):
        """Returns the output of a command that must succeed."""
        with self.started(name, command, environment) as process:
            if process.wait(seconds) != 0:
                raise RuntimeError(f"exit status {process.returncode}: {self.log_of(name).strip()[-300:]}")
        return self.log_of(name)


class Cluster(contextlib.ExitStack):
    """Room for eight ranks. With fewer GPUs, several workers offer the same ones, each posing as another host."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine
        self.state = machine.folder / "coordinator"
        self.numbers = itertools.count()

    def start(self):
        self.start_daemon("coordinator", "tlcoord", "serve", "--listen", "127.0.0.1:0")
        eventually("the coordinator", lambda: "serving on" in self.machine.log_of("coordinator"))
        first = self.start_workers(range(1))[0]
        if self.machine.is_real:
            if not first["gpus"]:
                raise RuntimeError(first["why_no_gpus"])
            self.start_workers(range(1, math.ceil(MOST_RANKS / len(first["gpus"]))))

    def start_daemon(self, name, program, *arguments):
        command = [BUNDLE / "bin" / program, *arguments, "--state-dir", self.machine.folder / name]
        self.enter_context(self.machine.started(name, command, self.machine.environment | {"NCCL_HOSTID": name}))

    def start_workers(self, numbers):
        for number in numbers:
            name = f"worker-{number}"
            flags = ["--config", self.state / "worker.yaml", "--name", name, "--cpu-slots", str(MOST_RANKS)]
            self.start_daemon(name, "tlworker", *flags)
        return eventually("the workers", lambda: len(nodes := self.query("nodes")) >= numbers.stop and nodes)

    def call(self, *arguments, seconds=30):
        command = [BUNDLE / "bin/tlcoord", *arguments, "--config", self.state / "client.yaml"]
        environment = os.environ | self.machine.environment
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds, check=False)
        if result.returncode > 1:
            raise RuntimeError(result.stderr.strip())
        return result.stdout

    def query(self, *arguments):
        return json.loads(self.call(*arguments, "--json"))

    @contextlib.contextmanager
    def submitted(self, job):
        """Yields the job's id and its output folder. The job ends with the block."""
        path = self.machine.folder / f"job-{next(self.numbers)}.json"
        output = path.with_suffix("")
        resources = {"device": self.machine.device} | job.get("resources", {})
        path.write_text(json.dumps(job | {"output": str(output), "resources": resources}))
        name = self.call("submit", path).strip()
        try:
            yield name, output
        finally:
            self.call("cancel", name)
            self.call("wait", name, seconds=60)
            (self.machine.logs / f"{name}.log").write_text(self.call("status", name) + self.call("logs", name))

    def run(self, job, seconds=90):
        """Returns the status and the output folder of a job that must succeed at its first attempt."""
        with self.submitted(job | {"fault_tolerance": {"max_restarts": 0}}) as (name, output):
            self.call("wait", name, seconds=seconds)
            status = self.query("status", name)
        if status["state"] != "succeeded":
            raise RuntimeError(f"{name}: {status['reason']}")
        return status, output
