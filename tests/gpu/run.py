"""Checks and times tlcoord on this machine's GPU, in stages. It goes on after a failure, and ends with one table."""

import argparse
import dataclasses
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}

import contracts
import lora
import main_job
import parity
import program_hangs
import program_state
import recovery
import sequences
import speed
import torch
import warm_restart
from cluster import Cluster
from machine import BUNDLE, Machine
from report import Report, Row


@dataclasses.dataclass
class Stage:
    """`checks` takes a cluster and yields (name, function) pairs. Each function returns what it found, or raises."""

    checks: Callable
    ranks: int = 1  # the most that the stage runs at a time


STAGES = {
    "main": Stage(main_job.checks),
    "contracts": Stage(contracts.suites),
    "speed": Stage(speed.gpt2),
    "speed-qwen": Stage(speed.qwen),
    "speed-llama": Stage(speed.llama),
    "speed-experts": Stage(speed.experts),
    "long": Stage(sequences.long),
    "uneven": Stage(sequences.uneven),
    "lora": Stage(lora.checks),
    "snapshot": Stage(recovery.large_snapshot),
    "collectives": Stage(parity.collectives, ranks=2),
    "parity": Stage(parity.layouts, ranks=8),
    "parity-experts": Stage(parity.experts, ranks=8),
    "recovery": Stage(recovery.beside_torchrun, ranks=2),
    "elasticity": Stage(recovery.elasticity, ranks=2),
    "health": Stage(recovery.health),
    "warm-restart": Stage(warm_restart.checks, ranks=2),
    "hangs": Stage(program_hangs.hangs, ranks=3),
    "slow-programs": Stage(program_hangs.slow_programs, ranks=3),
    "state": Stage(program_state.checks, ranks=4),
    "state-resize": Stage(program_state.resizing, ranks=4),
    "state-ddp": Stage(program_state.ddp_chaos, ranks=4),
    "state-fsdp": Stage(program_state.fsdp_chaos, ranks=4),
    "trainers": Stage(program_state.trainers, ranks=2),
    "memcheck": Stage(contracts.memcheck),
    "racecheck": Stage(contracts.racecheck),
}
GROUPS = {
    "sanitizer": ["memcheck", "racecheck"],
    "programs": [
        "warm-restart",
        "hangs",
        "slow-programs",
        "state",
        "state-resize",
        "state-ddp",
        "state-fsdp",
        "trainers",
    ],
}


def out_of_time(*_):
    raise TimeoutError("the stage's --minutes ran out")


def attempt(stage, name, function, deadline):
    start = time.monotonic()
    try:
        if start >= deadline:
            out_of_time()
        try:
            signal.setitimer(signal.ITIMER_REAL, deadline - start)
            passed, found = True, function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except Exception as error:
        traceback.print_exc(limit=-1)
        passed, found = False, " ".join(str(error).split())[-300:] or type(error).__name__
    return Row(stage, name, passed, time.monotonic() - start, found)


def start_cluster(cluster, ranks):
    cluster.start(ranks)
    hardware = "a rehearsal on the CPU"
    if cluster.machine.device == "cuda":
        gpus = cluster.query("nodes")[0]["gpus"]
        hardware = f"{len(gpus)} × {gpus[0]['name']}"
    return f"{hardware}; PyTorch {torch.__version__}"


def run_stage(name, arguments, report):
    """Each stage has its own cluster and folder, so it inherits no process, GPU memory or checkpoint."""
    stage, deadline = STAGES[name], time.monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(arguments.device, arguments.text, Path(folder), report.logs_of(name))
        with Cluster(machine) as cluster:
            started = attempt(name, "start a cluster", lambda: start_cluster(cluster, stage.ranks), deadline)
            report.add(started)
            if started.passed:
                for check, function in stage.checks(cluster):
                    report.add(attempt(name, check, function, deadline))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu", "emulated"), default="cuda", help="cpu and emulated are rehearsals")
    add("--only", choices=[*STAGES, *GROUPS], nargs="+", metavar="STAGE", help="of: %(choices)s. Default: all")
    add("--text", type=Path, default=BUNDLE / "text.txt", help="UTF-8 text to train on. Default: tlcoord's manual")
    add("--logs", type=Path, default="gpu-check-logs", help="the folder for the archive. Default: %(default)s")
    add("--minutes", type=float, default=7, help="the time limit of each stage. Default: %(default)s")
    arguments = parser.parse_args()

    is_emulated = arguments.device == "emulated"
    chosen = arguments.only or (["main"] if is_emulated else STAGES)
    arguments.stages = list(dict.fromkeys(stage for name in chosen for stage in GROUPS.get(name, [name])))
    if is_emulated and arguments.stages != ["main"]:
        parser.error("--device emulated runs only the stage main")
    if is_emulated and not (BUNDLE / "emulation").is_dir():
        parser.error("the emulated GPU is not in the bundle; run scripts/gpu-check --device emulated in a checkout")
    if not arguments.text.is_file() or arguments.text.stat().st_size < main_job.LEAST_TEXT_BYTES:
        parser.error(f"--text: {arguments.text} must be a file of at least {main_job.LEAST_TEXT_BYTES:,} bytes")
    arguments.text = arguments.text.resolve()
    return arguments


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGALRM, out_of_time)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        report = Report(Path(folder), arguments.logs)
        for name in arguments.stages:
            try:
                run_stage(name, arguments, report)
            except KeyboardInterrupt:
                report.add(Row(name, "the rest", False, 0, "interrupted"))
                break
            finally:
                report.write_archive()
    print(f"\n{report.table()}\nThe table and the logs are in {report.archive}")
    return 0 if all(row.passed for row in report.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
