"""Training speed beside PyTorch, in fp32 on two cores. The contenders take turns, and medians are shown."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from product import run_job

SMALL = {"vocab_size": 256, "n_positions": 128, "n_embd": 128, "n_layer": 4, "n_head": 4}
MODELS = {
    "small": {"config": SMALL, "length": 128, "batch": 16, "steps": 40},
    "124M": {"config": {"n_layer": 12}, "length": 256, "batch": 4, "steps": 5},
}
WARM_UP_STEPS = 2


def time_tlcoord(case):
    job = {
        "resources": {"threads_per_rank": case["threads"]},
        "parallel": {"dp": case["ranks"]},
        "model": {"config": case["config"]},
        "data": {"train": "/usr/share/common-licenses/GPL-3", "sequence_length": case["length"]},
        "train": {"steps": case["steps"], "global_batch_size": case["batch"]},
    }
    with tempfile.TemporaryDirectory() as folder:
        return [line["step_seconds"] for line in run_job(job, folder)]


def time_pytorch(case):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={case['ranks']}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *rendezvous, Path(__file__).with_name("torch_trainer.py"), json.dumps(case)]
    environment = os.environ | {"OMP_NUM_THREADS": str(case["threads"]), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"PyTorch failed: {result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def measure(case, rounds):
    """Tokens a second for tlcoord, PyTorch eager and PyTorch compiled."""
    contenders = [
        lambda: time_tlcoord(case),
        lambda: time_pytorch(case | {"compile": False}),
        lambda: time_pytorch(case | {"compile": True}),
    ]
    seconds = [[] for _ in contenders]
    for _ in range(rounds):
        for times, contender in zip(seconds, contenders, strict=True):
            times += contender()[WARM_UP_STEPS:]
    return [case["batch"] * case["length"] / statistics.median(times) for times in seconds]


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench train", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print("| Model | Ranks × threads | tlcoord | PyTorch eager | PyTorch compiled | Ratio to the better |")
    print("|---|---|--:|--:|--:|--:|")
    for name in arguments.model or MODELS:
        for ranks, threads in ((1, 2), (2, 1)):
            ours, eager, compiled = measure(MODELS[name] | {"ranks": ranks, "threads": threads}, arguments.rounds)
            rates = " | ".join(f"{rate:,.0f}" for rate in (ours, eager, compiled))
            print(f"| {name} | {ranks} × {threads} | {rates} | {ours / max(eager, compiled):.2f} |", flush=True)


if __name__ == "__main__":
    main()
