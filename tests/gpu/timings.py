"""Speed and recovery beside PyTorch. A ratio is reported, and never fails a check."""

import json
import os
import signal
import statistics
import sys
import time

import numpy
from machine import BUNDLE, eventually, json_lines

GPT2_124M = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
SMALL = {"vocab_size": 256, "n_positions": 128, "n_embd": 128, "n_layer": 4, "n_head": 4}
WARM_UP_STEPS = 10
KILLS = 3
CHECKPOINT_EVERY = 5


def job_like(machine, case):
    data = machine.folder / f"tokens-{case['config']['vocab_size']}.uint16"
    tokens = numpy.random.default_rng(0).zipf(1.1, 2_000_000) % case["config"]["vocab_size"]
    tokens.astype(numpy.uint16).tofile(data)
    return {
        "model": {"config": case["config"]},
        "data": {"train": str(data)},
        "train": {"steps": case["steps"], "global_batch_size": case["batch"]},
    }


def peer(machine, name, case):
    """The peer's script with its argument, and where its metrics go."""
    metrics = machine.folder / f"{name}.jsonl"
    return [BUNDLE / "torch_gpt.py", json.dumps(case | {"device": machine.device, "metrics": str(metrics)})], metrics


def speed(machine, cluster):
    case = {"config": GPT2_124M if machine.is_real else SMALL, "batch": 32, "steps": 60 if machine.is_real else 15}
    rates = {}

    def rate_in(metrics):
        seconds = statistics.median(line["step_seconds"] for line in json_lines(metrics)[WARM_UP_STEPS:])
        return case["batch"] * case["config"]["n_positions"] / seconds

    def ours():
        status, output = cluster.run(job_like(machine, case))
        rates["ours"] = rate_in(output / "metrics.jsonl")
        lines = json_lines(output / "metrics.jsonl")
        assert lines[-1]["loss"] < lines[0]["loss"], "the loss did not fall"
        return "; ".join([f"{rates['ours']:,.0f} tokens/s", *(each for each in status["notices"] if "chunks" in each)])

    def theirs(name, compiled):
        script, metrics = peer(machine, name, case | {"compile": compiled})
        machine.run(name, [sys.executable, *script], {}, 200)
        rate = rate_in(metrics)
        return f"{rate:,.0f} tokens/s" + (f"; tlcoord is {rates['ours'] / rate:.2f} × that" if rates else "")

    model = "GPT-2 124M in bf16" if machine.is_real else "a small GPT-2"
    yield f"{model}: tlcoord", ours
    yield f"{model}: PyTorch eager", lambda: theirs("eager", False)
    yield f"{model}: torch.compile", lambda: theirs("compiled", True)


def time_recoveries(metrics, pid_of_rank_0):
    """The median of the seconds from a SIGKILL to the end of the next attempt's first step."""

    def steps_of(attempt, least):
        def enough():
            lines = [line for line in json_lines(metrics) if line["attempt"] == attempt]
            return len(lines) >= least and lines

        return eventually(f"attempt {attempt}", enough)

    seconds = []
    for attempt in range(KILLS):
        victim = pid_of_rank_0(steps_of(attempt, CHECKPOINT_EVERY + 2)[-1])
        killed_at = time.time()
        os.kill(victim, signal.SIGKILL)
        seconds.append(steps_of(attempt + 1, 1)[0]["time"] - killed_at)
    return statistics.median(seconds)


def recovery(machine, cluster):
    case = {"config": SMALL, "batch": 8, "steps": 10**6, "checkpoint_every": CHECKPOINT_EVERY}
    seconds = {}

    def ours():
        job = job_like(machine, case) | {"parallel": {"dp": 2}}
        with cluster.submitted(job | {"fault_tolerance": {"checkpoint_every": CHECKPOINT_EVERY}}) as (name, output):
            metrics = output / "metrics.jsonl"
            seconds["ours"] = time_recoveries(metrics, lambda _: cluster.query("status", name)["ranks"][0]["pid"])
        lines = json_lines(metrics)
        job["train"]["steps"] = max(line["step"] for line in lines)
        calm = json_lines(cluster.run(job)[1] / "metrics.jsonl")
        for line in lines:
            assert line["grad_norm"] == calm[line["step"] - 1]["grad_norm"], f"step {line['step']} differs"
        return f"{seconds['ours']:.2f} s, and the same bits as without a failure"

    def theirs():
        script, metrics = peer(machine, "torchrun", case)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={KILLS}"]
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        # With the agent's own store, a new attempt can read the last one's addresses.
        environment = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with machine.started("torchrun", [*launcher, *rendezvous, *script], environment):
            taken = time_recoveries(metrics, lambda line: line["pid"])
        return f"{taken:.2f} s" + (f"; tlcoord is {taken / seconds['ours']:.1f} × as quick" if seconds else "")

    yield "kill and resume, dp 2: tlcoord", ours
    yield "kill and resume, dp 2: torchrun", theirs
