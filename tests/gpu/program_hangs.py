"""Unchanged programs that hang are named by rank and line, and those that are only slow are left alone."""

import functools
import time

from user_jobs import PROGRAMS, job_of, require_success

RANKS = 3
HANGS = {"deadlock": 1, "loader": 2, "mismatch": 1, "gil": 0, "start": 2}  # and the rank that has each


def place_of(trouble):
    lines = (PROGRAMS / "troubled.py").read_text().splitlines()
    return f"troubled.py:{1 + next(index for index, line in enumerate(lines) if line.endswith(f'# {trouble}'))} "


def troubled(cluster, case, **fault_tolerance):
    return cluster.submitted(job_of(cluster, "troubled.py", case, RANKS, grace_period="2s", **fault_tolerance))


def is_named(cluster, trouble):
    with troubled(cluster, {"trouble": trouble, "rank": HANGS[trouble]}) as job:
        status = job.wait_for_status("a stall", lambda status: status["stall"])
        stall, groups = status["stall"], cluster.query("stacks", job.id)["groups"]
        assert stall["rank"] == HANGS[trouble] and place_of(trouble) in stall["location"], stall
        assert stall["seconds"] < 60 and status["state"] == "running", status
        assert status["step"] == (0 if trouble == "start" else 5), status["step"]
        assert [group["ranks"] for group in groups][0] == [HANGS[trouble]] and len(groups) == 2, groups
        assert groups[1]["waiting_in"] and place_of(trouble) in cluster.call("stacks", job.id), groups
    return f"rank {stall['rank']} after {stall['seconds']:.0f} s"


def is_blamed(cluster, case, **fault_tolerance):
    with troubled(cluster, {"trouble": "deadlock", "rank": 1} | case, **fault_tolerance) as job:
        [failure] = job.finish()["failures"]
        assert (failure["cause"], failure["rank"]) == ("stalled", 1), failure
        assert place_of("deadlock") in failure["detail"] and place_of("deadlock") in failure["stacks"], failure
        assert place_of("deadlock") in cluster.call("stacks", job.id)
    return failure["detail"][:100]


def hangs(cluster):
    for trouble in HANGS:
        yield f"a hang: {trouble}", functools.partial(is_named, cluster, trouble)
    yield "progress_timeout", functools.partial(is_blamed, cluster, {}, progress_timeout="8s")
    yield "PyTorch's timeout", functools.partial(is_blamed, cluster, {"timeout": 8})


def is_left_alone(cluster, trouble):
    with troubled(cluster, {"trouble": trouble}) as job:
        named = set()
        while (status := job.status())["state"] not in ("succeeded", "failed"):
            named.add((status["stall"] or {}).get("rank"))
            time.sleep(0.5)
        status = require_success(job)
        assert (status["attempt"], status["step"], status["stall"]) == (0, 10, None), status
        # The others do wait for a rank that evaluates alone, and status may say so.
        assert named <= ({None, 0} if trouble == "evaluation" else {None}), named
    return "ran to its end"


def straggler_is_named(cluster):
    with troubled(cluster, {"trouble": "straggler", "rank": 2, "steps": 10**5}) as job:
        [straggler] = job.wait_for_status("a straggler", lambda status: status["stragglers"])["stragglers"]
        assert straggler["rank"] == 2, straggler
    return f"{straggler['compute_seconds']:.3f} s against {straggler['expected_seconds']:.3f} s"


def slow_programs(cluster):
    for trouble in ("evaluation", "save", "shared evaluation"):
        yield f"a long {trouble}", functools.partial(is_left_alone, cluster, trouble)
    yield "a straggler", functools.partial(straggler_is_named, cluster)
