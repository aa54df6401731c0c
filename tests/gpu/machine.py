"""This machine: the device under test, the environment that it needs, and processes with their logs."""

import contextlib
import json
import os
import signal
import site
import subprocess
import sys
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
PATIENCE_SECONDS = 240  # for one wait, so that a hang leaves the stage time for its other checks


def eventually(what, holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := holds()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return result


def json_lines(path):
    """The whole lines so far."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Machine:
    def __init__(self, kind, text, folder, logs):
        """`kind` is cuda, cpu or emulated. `folder` is for temporary files, and what goes in `logs` is kept."""
        self.kind, self.text, self.folder, self.logs = kind, text, folder, logs
        self.is_real = kind == "cuda"
        self.device = "cpu" if kind == "cpu" else "cuda"
        self.torch_device = "cuda" if self.is_real else "cpu"

        # These variables are for our programs only: PyTorch keeps its own libraries.
        self.environment = {"TL_TEST_DEVICE": self.device}
        self.rank_environment = {}
        wheels = [str(path) for root in site.getsitepackages() for path in Path(root).glob("nvidia/*/lib")]
        search = [str(BUNDLE / "lib"), *wheels, "/usr/local/cuda/lib64", os.environ.get("LD_LIBRARY_PATH")]
        if kind == "emulated":
            search.insert(0, str(BUNDLE / "emulation"))
            self.environment |= {"TL_EMULATED_GPUS": "9", "CUDA_VISIBLE_DEVICES": "0"}  # one, of compute capability 9
            self.rank_environment = {"LD_PRELOAD": "libasan.so", "ASAN_OPTIONS": "detect_stack_use_after_return=0"}
        self.environment["LD_LIBRARY_PATH"] = ":".join(filter(None, search))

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

    def run(self, name, command, environment, seconds=PATIENCE_SECONDS):
        """Returns the output of a command that must succeed. With `seconds=None`, only the stage's limit applies."""
        with self.started(name, command, environment) as process:
            if process.wait(seconds) != 0:
                raise RuntimeError(f"exit status {process.returncode}: {self.log_of(name).strip()[-250:]}")
        return self.log_of(name)

    def torch_program(self, name, script, case):
        """Returns one of the bundle's PyTorch scripts with its argument, and the file that its metrics go to."""
        metrics = self.folder / f"{name}.jsonl"
        return [BUNDLE / script, json.dumps(case | {"device": self.torch_device, "metrics": str(metrics)})], metrics

    def run_torch(self, name, script, case, seconds=PATIENCE_SECONDS):
        """Returns the script's metrics. It gets its own process, which gives the GPU's memory back as it ends."""
        program, metrics = self.torch_program(name, script, case)
        self.run(name, [sys.executable, *program], {}, seconds)
        (self.logs / metrics.name).write_bytes(metrics.read_bytes())
        return json_lines(metrics)
