"""Runs the built programs, for the comparisons and the benchmarks."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TLCOORD = Path(__file__).resolve().parents[2] / "build/bin/tlcoord"


def run(job, folder, workers=1):
    """Runs `job` with its output in `folder`/out, and returns what it printed."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.json").write_text(json.dumps(job | {"output": "out"}))
    command = [TLCOORD, "run", folder / "job.json", "--workers", str(workers)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"tlcoord exited with {result.returncode}: {result.stderr}")
    return result.stdout


def plan(job):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(job), file=file, flush=True)
        return json.loads(
            subprocess.run([TLCOORD, "plan", file.name, "--json"], capture_output=True, check=True).stdout
        )


def read_lines(path, count=None):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()[:count]]


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))


def run_job(job, folder, workers=1):
    """Trains, and returns the lines of metrics.jsonl."""
    run(job, folder, workers)
    return read_lines(Path(folder) / "out/metrics.jsonl")


@contextlib.contextmanager
def daemon(ready, program, *arguments):
    """Yields the process once it has logged `ready`, with its words so far as `said`."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([TLCOORD.with_name(program), *arguments], stderr=log)
        try:
            while ready not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(f"{program} ended: {text}")
                time.sleep(0.01)
            process.said = text
            yield process
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def cluster(workers, slots=1):
    """Yields the coordinator's state folder and the processes, the coordinator's first."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        state = Path(folder) / "state"
        serve = ["serve", "--state-dir", state, "--listen", "127.0.0.1:0"]
        processes = [stack.enter_context(daemon("serving on", "tlcoord", *serve))]
        for name in map("worker-{}".format, range(workers)):
            flags = ["--config", state / "worker.yaml", "--state-dir", state / name, "--cpu-slots", str(slots)]
            processes.append(stack.enter_context(daemon("connected to", "tlworker", "--name", name, *flags)))
        yield state, processes


def torchrun_on_nodes(nodes, *arguments):
    """The command that each of that many agents on loopback is started with."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"
    rendezvous = [f"--nnodes={nodes}", "--rdzv-backend=c10d", endpoint, "--rdzv-id=run", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, *arguments]
