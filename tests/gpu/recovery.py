"""Kills, resizes and snapshots. Times are reported, and never fail a check; a curve that differs does."""

import functools
import json
import os
import re
import signal
import statistics
import sys
import time

import curves
import workloads
from cluster import ENDLESS, changed
from machine import eventually, json_lines

KILLS = 3
CHECKPOINT_EVERY = 5
SNAPSHOT_EVERY = 10
STEPS_AFTER_RESUMING = 3
CHECKPOINT_BYTES_PER_PARAMETER = 12


def require_resume_from(source, job, attempt):
    def logged():
        return re.search("resuming from .*", job.log("--attempt", str(attempt)))

    resume = job.wait_for("the resume to be logged", logged)[0]
    assert source in resume, resume


def kill_after_snapshot(cluster, settings, undisturbed):
    """Kills rank 0, and describes the recovery. `undisturbed` is the same job's metrics without a failure."""
    with cluster.submitted(changed(settings, train={"steps": ENDLESS})) as job:
        job.wait_for("a snapshot", lambda: job.status()["snapshot_step"])
        killed_at = job.kill_rank(0)
        resumed = job.wait_for_steps(STEPS_AFTER_RESUMING, attempt=1)[0]
        assert resumed["step"] > 1, "the job started afresh"
        require_resume_from("the snapshot", job, attempt=1)
        failures = job.status()["failures"]
    assert [(each["rank"], each["cause"]) for each in failures] == [(0, "signal")], f"the failures were {failures}"

    lines = job.metrics()
    if curves.last_step(lines) > len(undisturbed):  # a small model takes many steps while we look at its status
        calm = changed(settings, fault_tolerance={"snapshot_every": "never"})
        _, undisturbed = cluster.run_steps(calm, curves.last_step(lines))
    curves.require_same_bits(lines, undisturbed)
    return (
        f"resumed from the snapshot of step {resumed['step'] - 1}, and ended the next step "
        f"{resumed['time'] - killed_at:.2f} s after the kill; the same bits in all {curves.last_step(lines)} steps"
    )


def large_snapshot(cluster):
    machine = cluster.machine
    workload = workloads.QWEN_05B.sized_for(machine)
    # The first two snapshots also allocate the node's two buffers, so the timing starts after them.
    warm_up, steps = 3 * SNAPSHOT_EVERY, 8 * SNAPSHOT_EVERY
    never = functools.cache(lambda: cluster.run_steps(workload.job(machine), steps)[1])

    def with_snapshots():
        snapshots = {"snapshot_every": SNAPSHOT_EVERY}
        return changed(workload.job(machine), train={"steps": steps}, fault_tolerance=snapshots)

    def mean_seconds(lines):
        return statistics.mean(curves.seconds_between(lines[warm_up - 1 :]))

    def cost():
        size = CHECKPOINT_BYTES_PER_PARAMETER * cluster.plan(with_snapshots())["parameter_count"]
        job = cluster.run(with_snapshots())
        curves.require_same_bits(job.metrics(), never())
        logged = re.search(r"\d+ snapshots took [\d.]+% of the time", job.log())
        assert logged, "rank 0 did not log its snapshots"
        slowdown = mean_seconds(job.metrics()) / mean_seconds(never()) - 1
        return f'{size / 1e9:.3g} GB each; steps take {slowdown:+.2%} against never; rank 0 logs "{logged[0]}"'

    yield f"{workload.name}: snapshot_every: never", lambda: f"{1000 * mean_seconds(never()):.1f} ms a step"
    yield f"{workload.name}: snapshot_every: {SNAPSHOT_EVERY}", cost
    yield f"{workload.name}: kill and resume", lambda: kill_after_snapshot(cluster, with_snapshots(), never())


def time_recoveries(wait_for_steps, kill_rank_0):
    """The median of the seconds from a SIGKILL to the end of the next attempt's first step."""
    seconds = []
    for attempt in range(KILLS):
        killed_at = kill_rank_0(wait_for_steps(CHECKPOINT_EVERY + 2, attempt)[-1])
        seconds.append(wait_for_steps(1, attempt + 1)[0]["time"] - killed_at)
    return statistics.median(seconds)


def kill_once_warm(job):
    job.wait_for("the spare", lambda: job.status()["ranks"][0]["warm_restart_ready"])
    return job.kill_rank(0)


def beside_torchrun(cluster):
    machine, workload = cluster.machine, workloads.SMALL_GPT2
    seconds = {}

    def ours():
        settings = changed(workload.job(machine), parallel={"dp": 2}, train={"steps": ENDLESS})
        saves = {"checkpoint_every": CHECKPOINT_EVERY, "snapshot_every": "auto"}
        with cluster.submitted(changed(settings, fault_tolerance=saves)) as job:
            survivor = job.wait_for("rank 1", lambda: job.status()["step"] and job.status()["ranks"][1]["pid"])
            seconds["ours"] = time_recoveries(job.wait_for_steps, lambda _: kill_once_warm(job))
            assert job.status()["ranks"][1]["pid"] == survivor, "rank 1 did not keep its process"
        lines = job.metrics()
        assert len(lines) == curves.last_step(lines), "a step was done twice"
        curves.require_same_bits(lines, cluster.run_steps(settings, curves.last_step(lines))[1])
        return f"{seconds['ours']:.2f} s, with no step done twice, and the same bits as without a failure"

    def theirs():
        case = {"config": workload.config, "batch": workload.batch, "steps": ENDLESS}
        program, metrics = machine.torch_program(
            "torchrun", "torch_gpt.py", case | {"checkpoint_every": CHECKPOINT_EVERY}
        )
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={KILLS}"]
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment = {
            # With the agent's own store, a new attempt can read the last one's addresses.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }

        def wait_for_steps(count, attempt):
            def enough():
                assert agent.poll() is None, f"torchrun exited: {machine.log_of('torchrun').strip()[-250:]}"
                lines = [line for line in json_lines(metrics) if line["attempt"] == attempt]
                return len(lines) >= count and lines

            return eventually(f"attempt {attempt}", enough)

        def kill_rank_0(line):
            killed_at = time.time()
            os.kill(line["pid"], signal.SIGKILL)
            return killed_at

        with machine.started("torchrun", [*launcher, *rendezvous, *program], environment) as agent:
            taken = time_recoveries(wait_for_steps, kill_rank_0)
        return f"{taken:.2f} s" + (f"; tlcoord is {taken / seconds['ours']:.1f} × as quick" if seconds else "")

    yield "kill and resume, dp 2: tlcoord", ours
    yield "kill and resume, dp 2: torchrun", theirs


def health(cluster):
    def check():
        nodes = json.loads(cluster.call("check", "--json", seconds=300))
        assert all(node["ok"] for node in nodes), [node["findings"] for node in nodes]
        devices = [each for each in nodes[0]["devices"] if (each["gpu"] is not None) == cluster.machine.is_real]
        assert devices and not any(each["skipped"] for each in devices), devices
        return f"{min(each['flops'] for each in devices) / 1e12:.3g} TFLOP/s at the slowest"

    yield "tlcoord check", check


def elasticity(cluster):
    machine = cluster.machine

    def check():
        train = {"steps": ENDLESS, "optimizer": {"lr": 1e-5}}  # too low for rounding to grow
        settings = changed(workloads.SMALL_GPT2.job(machine), train=train) | {"precision": "fp32"}
        resources = {"world_size": {"min": 1, "max": 2}, "threads_per_rank": 1}
        fault_tolerance = {"snapshot_every": 1, "grace_period": "30s"}  # it saves before it grows
        elastic = changed(settings, resources=resources, fault_tolerance=fault_tolerance)
        capacity = sum(len(node["gpus"]) if machine.is_real else node["cpu_slots"] for node in cluster.query("nodes"))
        all_but_one = {"command": ["sleep", "1000"], "resources": {"world_size": capacity - 1}}
        with cluster.submitted(all_but_one) as neighbour, cluster.submitted(elastic) as job:
            assert job.wait_for_steps(3)[0]["world_size"] == 1, "it did not start on the one free device"
            cluster.call("cancel", neighbour.id)
            assert job.wait_for_steps(3, attempt=1)[0]["world_size"] == 2, "it did not grow"
            job.kill_rank(1)
            job.wait_for_steps(3, attempt=2)
            require_resume_from("1 surviving rank", job, attempt=2)
        lines = job.metrics()
        _, calm = cluster.run_steps(settings, curves.last_step(lines))
        error = curves.require_close(lines, [calm[line["step"] - 1] for line in lines], ["grad_norm"], "fp32")
        return f"gradient norms within {error:.1e} of an undisturbed rank's"

    yield "grow from 1 rank to 2, then recover from the survivor", check
