"""A coordinator and its workers on loopback, and the jobs that `tlcoord submit` gives them."""

import contextlib
import itertools
import json
import math
import os
import signal
import subprocess
import time
from pathlib import Path

from machine import BUNDLE, PATIENCE_SECONDS, eventually, json_lines

CPU_SLOTS = 8
ENDLESS = 10**6  # steps


def changed(job, **sections):
    """A copy of a job file, with these keys laid over those of its sections."""
    return job | {name: job.get(name, {}) | keys for name, keys in sections.items()}


class Job:
    def __init__(self, cluster, path, output):
        self._cluster, self.output = cluster, output
        self.submitted_at = time.time()
        self.id = cluster.call("submit", path).strip()
        self._next_look = 0

    def status(self):
        return self._cluster.query("status", self.id)

    def metrics(self):
        return json_lines(self.output / "metrics.jsonl")

    def log(self, *flags):
        return self._cluster.call("logs", self.id, *flags)

    def wait_for(self, what, holds):
        """Returns the first true result of `holds`, and fails at once if the job ends first."""

        def holds_while_running():
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + 1
                status = self.status()
                if status["state"] in ("succeeded", "failed", "cancelled") and not holds():
                    raise RuntimeError(f"{self.id} {status['state']} before {what}: {status['reason']}")
            return holds()

        return eventually(what, holds_while_running)

    def wait_for_steps(self, count, attempt=0):
        """Returns that attempt's metrics, once it has taken `count` steps."""

        def enough():
            lines = [line for line in self.metrics() if line["attempt"] == attempt]
            return len(lines) >= count and lines

        return self.wait_for(f"{count} steps of attempt {attempt}", enough)

    def wait_for_status(self, what, holds):
        """Returns the first status for which `holds`."""
        return self.wait_for(what, lambda: holds(status := self.status()) and status)

    def finish(self):
        """Returns the final status."""
        self._cluster.call("wait", self.id, seconds=PATIENCE_SECONDS)
        return self.status()

    def kill_rank(self, rank):
        """Returns the time of the kill."""
        pid = self.wait_for(f"the pid of rank {rank}", lambda: self.status()["ranks"][rank]["pid"])
        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        return killed_at

    def require_fused_attention(self):
        for notice in self.status()["notices"]:
            assert "chunked attention" not in notice, notice


class Cluster(contextlib.ExitStack):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine
        self._state = machine.folder / "coordinator"
        self._numbers = itertools.count()
        self._daemons = {}

    def start(self, ranks):
        """With fewer GPUs than `ranks`, several workers offer the same GPUs, each posing as another host."""
        self._start_daemon("coordinator", "tlcoord", "serve", "--listen", "127.0.0.1:0")
        eventually("the coordinator", lambda: self._has_logged("coordinator", "serving on"))
        first = self._start_workers(range(1))[0]
        if self.machine.device == "cuda":
            if not first["gpus"]:
                raise RuntimeError(first["why_no_gpus"])
            self._start_workers(range(1, math.ceil(ranks / len(first["gpus"]))))

    def add_workers(self, count):
        """Until there are that many."""
        self._start_workers(range(len(self.query("nodes")), count))

    def _start_daemon(self, name, program, *arguments):
        command = [BUNDLE / "bin" / program, *arguments, "--state-dir", self.machine.folder / name]
        environment = self.machine.environment | {"NCCL_HOSTID": name}
        self._daemons[name] = self.enter_context(self.machine.started(name, command, environment))

    def _require_daemons(self):
        for name, process in self._daemons.items():
            if process.poll() is not None:
                raise RuntimeError(f"{name} exited: {self.machine.log_of(name).strip()[-250:]}")

    def _has_logged(self, name, words):
        self._require_daemons()
        return words in self.machine.log_of(name)

    def _start_workers(self, numbers):
        def all_joined():
            self._require_daemons()
            nodes = self.query("nodes")
            return len(nodes) >= numbers.stop and nodes

        for number in numbers:
            name = f"worker-{number}"
            flags = ["--config", self._state / "worker.yaml", "--name", name, "--cpu-slots", str(CPU_SLOTS)]
            self._start_daemon(name, "tlworker", *flags, "--work-dir", self.machine.folder / f"{name}-work")
        return eventually("the workers", all_joined)

    def _tlcoord(self, arguments, seconds):
        command, environment = [BUNDLE / "bin/tlcoord", *arguments], os.environ | self.machine.environment
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds, check=False)
        if result.returncode not in (0, 1):  # 1 reports a job that failed or was cancelled
            raise RuntimeError(result.stderr.strip())
        return result.stdout

    def call(self, *arguments, seconds=30):
        return self._tlcoord([*arguments, "--config", self._state / "client.yaml"], seconds)

    def query(self, *arguments):
        return json.loads(self.call(*arguments, "--json"))

    def _write(self, job):
        """Returns the job file's path and the job's output folder."""
        name = f"run-{next(self._numbers)}"
        path, output = self.machine.logs / f"{name}.json", self.machine.folder / name
        job = changed(job, resources={"device": self.machine.device}, env=self.machine.rank_environment)
        output = Path(job.get("output", output))
        path.write_text(json.dumps(job | {"output": str(output)}, indent=2))
        return path, output

    def plan(self, job):
        return json.loads(self._tlcoord(["plan", self._write(job)[0], "--json"], 30))

    @contextlib.contextmanager
    def submitted(self, settings):
        """Yields a Job. If that still runs at the end of the block it is stopped, by default with no time to save."""
        fault_tolerance = {"grace_period": "0s"} | settings.get("fault_tolerance", {})
        path, output = self._write(settings | {"fault_tolerance": fault_tolerance})
        job = Job(self, path, output)
        try:
            yield job
        finally:
            self.call("cancel", job.id)
            self.call("wait", job.id)
            path.with_suffix(".log").write_text(self.call("status", job.id) + job.log())
            path.with_suffix(".metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in job.metrics()))

    def run(self, settings):
        """Returns a Job that has succeeded at its first attempt."""
        with self.submitted(changed(settings, fault_tolerance={"max_restarts": 0})) as job:
            self.call("wait", job.id, seconds=PATIENCE_SECONDS)
            status = job.status()
        if status["state"] != "succeeded":
            raise RuntimeError(f"{job.id}: {status['reason']}")
        return job

    def run_steps(self, settings, steps):
        """Returns a Job and the metrics of its first steps. It never writes a large model's checkpoint and export."""
        endless = changed(settings, train={"steps": ENDLESS}, fault_tolerance={"max_restarts": 0})
        with self.submitted(endless) as job:
            lines = job.wait_for_steps(steps)[:steps]
            # A notice can reach the coordinator after the metrics reach the disk.
            job.wait_for("the coordinator to hear of the steps", lambda: job.status()["step"] >= steps)
        return job, lines
