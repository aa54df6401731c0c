"""tlcoord.torch.State and tlcoord.transformers.attach, through kills, drains, cancels and resizes."""

import functools
import json
import os
import random
import sys

import torch
from cluster import changed
from machine import BUNDLE
from user_jobs import PROGRAMS, job_of, printed, require_success

FAULTS = 20
NODES = 4


def stateful(cluster, case, ranks, **fault_tolerance):
    cluster.add_workers(NODES)
    return changed(job_of(cluster, "stateful.py", case, ranks, **fault_tolerance), resources={"ranks_per_node": 1})


def ending_of(cluster, settings):
    with cluster.submitted(settings) as job:
        require_success(job)
        return sorted(printed(job, "ended"), key=lambda each: each.get("rank", 0))


def brake_for(cluster):
    """While this file exists, the program takes its time."""
    brake = cluster.machine.folder / "brake"
    brake.touch()
    return brake


def wait_for_steps(job, attempt, count=1):
    def has_stepped(status):
        return status["attempt"] == attempt and status["ranks"] and all(rank["step"] for rank in status["ranks"])

    first = job.wait_for_status(f"attempt {attempt}", has_stepped)["step"]
    return job.wait_for_status("more steps", lambda status: status["step"] >= first + count - 1)


def drain(cluster, job, status, rank):
    node = status["ranks"][rank]["node"]
    cluster.call("drain", node)
    job.wait_for_status("the move", lambda now: now["attempt"] > status["attempt"])
    cluster.call("undrain", node)


def survives(cluster, kind, ranks, faults, **fault_tolerance):
    case = {"kind": kind, "steps": 20 * faults, "noise": kind != "tp", "extras": kind == "extras"}
    expected = ending_of(cluster, stateful(cluster, case, ranks))
    draw = random.Random(kind)
    brake = brake_for(cluster)
    settings = stateful(cluster, case | {"brake": str(brake)}, ranks, max_restarts=100, **fault_tolerance)
    with cluster.submitted(settings) as job:
        for attempt in range(faults):
            status = wait_for_steps(job, attempt, draw.randint(1, 8))
            if attempt % 3 == 1:
                drain(cluster, job, status, draw.randrange(ranks))
            else:
                job.kill_rank(draw.randrange(ranks))
        wait_for_steps(job, faults)
        brake.unlink()
        status = require_success(job)
        resumed = printed(job, "resumed")
        assert sorted(printed(job, "ended"), key=lambda each: each["rank"]) == expected, "the weights differ"
        assert resumed == sorted(resumed) and resumed[-1] >= faults / 2, resumed
        assert status["restarts"] == sum(attempt % 3 != 1 for attempt in range(faults)), status["failures"]
    return f"the same bits after {faults} kills and drains; the last resumed at step {resumed[-1]}"


def ddp_chaos(cluster):
    yield "DDP on 3 ranks", functools.partial(survives, cluster, "ddp", 3, FAULTS, checkpoint_every=7)


def fsdp_chaos(cluster):
    yield "FSDP2 on 2 ranks", functools.partial(survives, cluster, "fsdp", 2, FAULTS, snapshot_every=1)


def resizes(cluster, kind):
    case = {"kind": kind, "steps": 60}
    [expected] = ending_of(cluster, stateful(cluster, case, 1))
    brake = brake_for(cluster)
    settings = stateful(cluster, case | {"brake": str(brake)}, {"min": 1, "max": NODES})
    with cluster.submitted(settings) as job:
        wait_for_steps(job, 0, 3)
        cluster.call("drain", "worker-1")
        assert wait_for_steps(job, 1, 3)["world_size"] == NODES - 1
        cluster.call("undrain", "worker-1")
        assert wait_for_steps(job, 2)["world_size"] == NODES
        brake.unlink()
        require_success(job)
        assert min(printed(job, "resumed")[1:]) > 0
        torch.testing.assert_close(printed(job, "ended")[0]["first"], expected["first"], rtol=0, atol=1e-6)
    return f"{NODES}, {NODES - 1} and {NODES} ranks end where one does"


def resizing(cluster):
    for kind in ("ddp", "fsdp", "tp"):
        yield f"resizing, {kind}", functools.partial(resizes, cluster, kind)


def cancel_saves(cluster):
    brake = brake_for(cluster)
    settings = stateful(cluster, {"kind": "fsdp", "steps": 10**6, "brake": str(brake)}, 2)
    with cluster.submitted(settings) as job:
        wait_for_steps(job, 0, 3)
        cluster.call("cancel", job.id)
        status = job.finish()
    step = status["step"]
    assert {rank["step"] for rank in status["ranks"]} == {step} and f"saved at step {step}" in status["reason"], status
    with cluster.submitted(settings | {"output": str(job.output)}) as again:
        wait_for_steps(again, 0)
        assert again.wait_for("its first line", lambda: printed(again, "resumed")) == [step]
    return status["reason"]


def preemption(cluster):
    """Of an uploaded job, whose checkpoints must also follow it when it then moves to another node."""
    case = {"kind": "ddp", "steps": 60, "noise": True}
    expected = ending_of(cluster, stateful(cluster, case, 1))
    brake = brake_for(cluster)
    workdir = cluster.machine.folder / "workdir"
    workdir.mkdir()
    settings = stateful(cluster, case | {"brake": str(brake)}, 1, snapshot_every="never")
    with cluster.submitted(settings | {"upload": True, "workdir": str(workdir), "output": str(workdir / "out")}) as job:
        status = wait_for_steps(job, 0, 3)
        nodes = cluster.query("nodes")
        devices = sum(len(node["gpus"]) if cluster.machine.is_real else node["cpu_slots"] for node in nodes)
        cluster.run({"command": ["true"], "priority": 1, "resources": {"world_size": devices}})
        status = wait_for_steps(job, 1, 3)
        drain(cluster, job, status, 0)
        status = wait_for_steps(job, 2)
        brake.unlink()
        require_success(job)
        assert (status["preemptions"], status["restarts"]) == (1, 0), status
        resumed = printed(job, "resumed")
        assert resumed[0] == 0 and resumed[1] >= 3 and resumed[2] >= resumed[1] + 3, resumed
        assert printed(job, "ended") == expected
    return f"bit-identical, resuming at steps {resumed[1]} and {resumed[2]}"


def failure_saves(cluster):
    """No rank is left to write the checkpoint."""
    with cluster.submitted(stateful(cluster, {"kind": "ddp", "steps": 9, "fail_at": 5}, 2, snapshot_every=1)) as job:
        status = job.finish()
    assert status["state"] == "failed" and "a resume starts from step 5" in status["reason"], status["reason"]
    settings = stateful(cluster, {"kind": "ddp", "steps": 9}, 2)
    assert ending_of(cluster, settings | {"output": str(job.output)}) == ending_of(cluster, settings)
    return status["reason"][-60:]


def pytorch_reads(cluster):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with cluster.submitted(stateful(cluster, {"kind": "fsdp", "steps": 9}, 3, checkpoint_every=2)) as job:
        require_success(job)
        first = printed(job, "ended")[0]["first"]
    checkpoints = sorted((job.output / "checkpoints").iterdir())
    assert [each.name for each in checkpoints] == [f"step-{step:08}-gen-1" for step in (6, 8, 9)], checkpoints
    dcp_to_torch_save(checkpoints[-1], job.output / "whole.pt")
    whole = torch.load(job.output / "whole.pt")
    assert whole["model"]["0.weight"].flatten()[:50].tolist() == first
    assert whole["optimizer"]["state"]["0.weight"]["step"] == whole["scheduler"]["last_epoch"] == 9
    assert whole["optimizer"]["param_groups"][0]["params"][0] == "0.weight"
    part = {"model": {"4.weight": torch.empty(24, 24)}}
    dcp.load(part, checkpoint_id=checkpoints[-1], no_dist=True)
    assert torch.equal(part["model"]["4.weight"], whole["model"]["3.weight"])
    return "dcp.load and dcp_to_torch_save"


def under_torchrun(cluster):
    machine = cluster.machine
    output = machine.folder / "plain"

    def run(name, steps, output):
        case = json.dumps({"kind": "ddp", "steps": steps, "noise": True, "device": machine.torch_device})
        launcher = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        variables = {"PYTHONPATH": str(BUNDLE / "share/tlcoord/python"), "TL_OUTPUT": str(output)}
        variables |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "GLOO_SOCKET_IFNAME": "lo"}
        return machine.run(name, [*launcher, "--local-addr=127.0.0.1", PROGRAMS / "stateful.py", case], variables)

    run("first", 4, output)
    run("second", 6, output)
    os.truncate(output / "checkpoints/step-00000006-gen-2/__0_0.distcp", 1000)
    resumed, straight = run("third", 9, output), run("straight", 9, machine.folder / "straight")
    assert "resumed 4" in resumed and "is cut short" in resumed, resumed
    assert resumed.partition("ended")[2].splitlines()[0] == straight.partition("ended")[2].splitlines()[0]
    return "resumes, past a damaged checkpoint too"


def checks(cluster):
    yield "tensor parallelism", functools.partial(survives, cluster, "tp", 2, 3, snapshot_every=2)
    yield "weights sharded by hand", functools.partial(survives, cluster, "by hand", 2, 3, snapshot_every=2)
    yield "buffers and accumulation", functools.partial(survives, cluster, "extras", 2, 3, snapshot_every=1)
    yield "no snapshots", functools.partial(survives, cluster, "ddp", 2, 2, snapshot_every="never")
    for check in (cancel_saves, preemption, failure_saves, pytorch_reads, under_torchrun):
        yield check.__name__.replace("_", " "), functools.partial(check, cluster)


def trainer_survives(cluster, library):
    case = {"library": library, "steps": 60}
    expected = ending_of(cluster, job_of(cluster, "trainer.py", case, 2))
    brake = brake_for(cluster)
    case |= {"attach": True, "brake": str(brake)}
    settings = job_of(cluster, "trainer.py", case, 2, max_restarts=9, snapshot_every=1, checkpoint_every=50)
    with cluster.submitted(settings) as job:
        for attempt in range(3):
            status = wait_for_steps(job, attempt, 6)
            assert status["loss"] > 0 and status["steps"] == 60 and status["step"] >= 5 * (attempt + 1), status
            job.kill_rank(attempt % 2)
        brake.unlink()
        require_success(job)
        assert printed(job, "ended") == expected, (printed(job, "ended"), expected)
        [mean_loss] = printed(job, "train_loss")
        assert min(expected[0]["losses"]) - 0.1 < mean_loss < max(expected[0]["losses"]), mean_loss
    for change, words in (({"lr": 0.5}, "its learning_rate is 0.001"), ({"rows": 48}, "its data is 56 rows")):
        with cluster.submitted(job_of(cluster, "trainer.py", case | change, 2) | {"output": str(job.output)}) as other:
            assert words in other.finish()["failures"][0]["detail"]
    return "the same losses and weights after 3 kills"


def trainers(cluster):
    for library in ("transformers", "trl"):
        yield f"attach, {library}", functools.partial(trainer_survives, cluster, library)
