"""Seconds lost to a failure on two nodes of one rank each, beside torchrun. They take turns, and medians are shown."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from product import TLCOORD, cluster, torchrun_on_nodes
from report import medians, score
from workloads import SMALL, descendants

PEER = Path(__file__).resolve().parents[1] / "gpu/torch_gpt.py"
TRAINER = PEER.with_name("programs") / "trainer.py"
LARGE = {"vocab_size": 50257, "n_positions": 64, "n_embd": 768, "n_layer": 12, "n_head": 12}
BATCH = 2
SAVE_EVERY = 5
PATIENCE_SECONDS = 300
SECONDS_OF_TRAINING = 25  # before an unchanged script is killed; its spares are then ready
STEPS_BETWEEN_SAVES = 20  # for torchrun, beside State
SNAPSHOTS_TO_SETTLE = 5  # `auto` spaces the first ones by costs that are not yet typical
# Like our default, this gives up on a node after 5 s.
QUICK_RENDEZVOUS = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"


def wait_for(find):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError("the job did not go on")
        time.sleep(0.02)
    return found


def json_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


# Each fault takes the pid of a node's daemon, and returns the processes that it leaves to be killed.
def kill_rank(node):
    programs = [pid for pid in descendants(node) if Path(f"/proc/{pid}/comm").read_text() != "tlkeeper\n"]
    send(signal.SIGKILL, programs[:1])  # a spare comes later
    return []


def kill_node(node):
    send(signal.SIGKILL, [node, *descendants(node)])
    return []


def freeze_node(node):
    send(signal.SIGSTOP, pids := [node, *descendants(node)])
    return pids


def client_options(folder):
    return ["--config", folder / "cluster/client.yaml"]


# Each launcher yields the pid of the second node's daemon.
@contextlib.contextmanager
def under_tlcoord(folder, job):
    resources = {"world_size": {"min": 1, "max": 2}, "device": "cpu"}
    (folder / "job.json").write_text(json.dumps(job | {"output": ".", "resources": resources}))
    with cluster(workers=2) as (state, [_, _, second]):
        (folder / "cluster").symlink_to(state)
        client = client_options(folder)
        subprocess.run([TLCOORD, "submit", folder / "job.json", *client], check=True, capture_output=True)
        yield second.pid
        for verb in ("cancel", "wait"):
            subprocess.run([TLCOORD, verb, "job", *client], check=False, capture_output=True)


@contextlib.contextmanager
def under_torchrun(folder, nodes, program):
    launcher = torchrun_on_nodes(nodes, "--max-restarts=3")
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    commands = [[*launcher, f"--rdzv-conf=is_host={host},{QUICK_RENDEZVOUS}", *program] for host in (1, 0)]
    agents = [
        subprocess.Popen(each, cwd=folder, env=environment | {"OMP_NUM_THREADS": "1"}, **quiet) for each in commands
    ]
    try:
        yield agents[1].pid
    finally:
        for agent in agents:
            if agent.poll() is None:
                kill_node(agent.pid)
            agent.wait()


def our_training(folder, config):
    job = {
        "model": {"config": config},
        "data": {"train": "/usr/share/common-licenses/GPL-3"},
        "train": {"steps": 10**6, "global_batch_size": BATCH},
        "fault_tolerance": {"snapshot_every": SAVE_EVERY, "grace_period": "0s"},
    }
    return under_tlcoord(folder, job)


def their_training(folder, config, nodes):
    case = {"config": config, "batch": BATCH, "steps": 10**6, "checkpoint_every": SAVE_EVERY, "device": "cpu"}
    return under_torchrun(folder, nodes, [PEER, json.dumps(case | {"metrics": "metrics.jsonl"})])


def disturb(training, fault):
    """The seconds from the fault to the next attempt's first finished step less a step, and the steps done twice."""
    with tempfile.TemporaryDirectory() as folder, training(Path(folder)) as node:
        metrics = Path(folder) / "metrics.jsonl"

        def lines_if(enough):
            return lambda: enough(lines := json_lines(metrics)) and lines

        def attempt_of(line):
            return line.get("pid", line["attempt"])

        calm = wait_for(lines_if(lambda lines: lines and lines[-1]["step"] >= SAVE_EVERY + 3 and descendants(node)))
        struck_at = time.time()
        leftovers = fault(node)
        try:
            lines = wait_for(lines_if(lambda lines: attempt_of(lines[-1]) != attempt_of(calm[-1])))
        finally:
            send(signal.SIGKILL, leftovers)
    done = max(index for index, line in enumerate(lines) if attempt_of(line) == attempt_of(calm[-1]))
    last, first = lines[done : done + 2]
    if first["step"] == 1:
        raise RuntimeError("the job started afresh")
    step_seconds = statistics.median(line["step_seconds"] for line in calm)
    return first["time"] - struck_at - step_seconds, last["step"] + 1 - first["step"]


def restart_seconds(launch):
    """From the kill of one rank of a program until both ranks have started again."""
    program = ["sh", "-c", "date +%s.%N >> starts; exec sleep 1000"]
    with tempfile.TemporaryDirectory() as folder, launch(Path(folder), program) as node:
        starts = Path(folder) / "starts"
        wait_for(lambda: len(json_lines(starts)) == 2)
        struck_at = time.time()
        kill_rank(node)
        return max(wait_for(lambda: json_lines(starts)[3:])) - struck_at


def our_command(folder, program, **fault_tolerance):
    return under_tlcoord(folder, {"command": program, "fault_tolerance": {"max_restarts": 3} | fault_tolerance})


def ours_with(**fault_tolerance):
    return lambda folder, script: our_command(folder, [sys.executable, *script], grace_period="1s", **fault_tolerance)


def torchruns(folder, script):
    return under_torchrun(folder, "2", script)


def seconds_after_kill(launch, script, case, is_calm, counts_repeats):
    """From the kill of a rank to the next attempt's first finished step, or to its first step that is no repeat."""
    case = case | {"device": "cpu", "steps": 10**6, "metrics": "metrics.jsonl"}
    with tempfile.TemporaryDirectory() as folder, launch(Path(folder), [str(script), json.dumps(case)]) as node:
        metrics = Path(folder) / "metrics.jsonl"
        first = wait_for(lambda: (lines := json_lines(metrics)) and is_calm(Path(folder), lines) and lines[0])
        if counts_repeats:  # in the middle of a step
            time.sleep(json_lines(metrics)[-1]["step_seconds"] / 2)
        struck_at = time.time()
        kill_rank(node)

        def next_step():
            lines = json_lines(metrics)
            done = max(line["step"] for line in lines if line["pid"] == first["pid"]) if counts_repeats else 0
            return [line for line in lines if line["pid"] != first["pid"] and line["step"] > done]

        # Reading the metrics takes a core from the recovery, so it waits for the file to grow.
        size = 0
        while True:
            size = wait_for(lambda size=size: (now := metrics.stat().st_size) > size and now)
            if lines := next_step():
                return lines[0]["time"] - struck_at


def script_row(library):
    def is_calm(_folder, lines):
        return lines[-1]["time"] - lines[0]["time"] > SECONDS_OF_TRAINING

    def contender(launch):
        return lambda: seconds_after_kill(launch, TRAINER, {"library": library}, is_calm, counts_repeats=False)

    return [contender(ours_with()), contender(torchruns)]


class MidwayBetweenSnapshots:
    """Follows one job's snapshots, and says when half of the usual steps between two have passed."""

    def __init__(self):
        self.step = 0
        self.snapshots = set()

    def __call__(self, folder, lines):
        if lines[-1]["step"] > self.step:  # asking more often would slow the job
            self.step = lines[-1]["step"]
            status = json.loads(subprocess.check_output([TLCOORD, "status", "job", "--json", *client_options(folder)]))
            if status["snapshot_step"]:
                self.snapshots.add(status["snapshot_step"])
        if len(self.snapshots) < SNAPSHOTS_TO_SETTLE:
            return False
        previous, newest = sorted(self.snapshots)[-2:]
        return self.step >= newest + (newest - previous) // 2


def state_row(**fault_tolerance):
    """Each is killed midway between two of its own saves, which is what it loses on average."""

    def seconds_lost(launch, case, is_midway):
        return seconds_after_kill(launch, PEER, case | {"config": LARGE, "batch": BATCH}, is_midway, True)

    def is_midway_between_saves(_folder, lines):
        return lines[-1]["step"] >= 1.5 * STEPS_BETWEEN_SAVES

    return [
        lambda: seconds_lost(ours_with(**fault_tolerance), {"state": True}, MidwayBetweenSnapshots()),
        lambda: seconds_lost(torchruns, {"checkpoint_every": STEPS_BETWEEN_SAVES}, is_midway_between_saves),
    ]


def training_row(config, fault, torchrun_nodes=None):
    def ours():
        seconds, twice = disturb(lambda folder: our_training(folder, config), fault)
        print(f"tlcoord lost {seconds:.3g} s, and did {twice} steps twice", file=sys.stderr, flush=True)
        return seconds

    def theirs():
        return disturb(lambda folder: their_training(folder, config, torchrun_nodes), fault)[0]

    return [ours, theirs] if torchrun_nodes else [ours]


ROWS = {
    "small": ("a killed rank, small model", training_row(SMALL, kill_rank, "2")),
    "124M": ("a killed rank, GPT-2 124M", training_row(LARGE, kill_rank, "2")),
    "node": ("a killed node, small model", training_row(SMALL, kill_node, "1:2")),
    "silence": ("a node that falls silent, small model", training_row(SMALL, freeze_node)),
    "transformers": (
        "a killed rank of an unchanged Transformers script, until its next step",
        script_row("transformers"),
    ),
    "trl": ("a killed rank of an unchanged TRL script, until its next step", script_row("trl")),
    "state": ("a killed rank with State, GPT-2 124M, until its next new step", state_row()),
    "state-every-step": ("the same with snapshot_every: 1", state_row(snapshot_every=1)),
    "command": (
        "a killed rank of a command, until all have started again",
        [
            lambda: restart_seconds(our_command),
            lambda: restart_seconds(lambda folder, program: under_torchrun(folder, "2", ["--no-python", *program])),
        ],
    ),
}
TARGETS = {"124M": 40, "node": 15}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench recovery", description=__doc__)
    parser.add_argument("--only", choices=ROWS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    for name in arguments.only or ROWS:
        title, contenders = ROWS[name]
        ours, *theirs = medians(arguments.rounds, *contenders)
        if theirs:
            score(f"Seconds lost to {title}", ours, *theirs, least=TARGETS.get(name), is_time=True)
        else:
            print(f"Seconds lost to {title}: {ours:.3g}", flush=True)


if __name__ == "__main__":
    main()
