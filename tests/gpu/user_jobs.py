"""Jobs that run the scripts in programs/, which are written as a user would write them."""

import json
import sys

from machine import BUNDLE

PROGRAMS = BUNDLE / "programs"


def job_of(cluster, script, case, ranks, **fault_tolerance):
    return {
        "command": [
            sys.executable,
            str(PROGRAMS / script),
            json.dumps(case | {"device": cluster.machine.torch_device}),
        ],
        "resources": {"world_size": ranks},
        "env": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
        "fault_tolerance": {"grace_period": "30s"} | fault_tolerance,
    }


def require_success(job):
    status = job.finish()
    assert status["state"] == "succeeded", f"{status['reason']} {job.log()[-1500:]}"
    return status


def printed(job, word):
    """The JSON that ranks have printed after `word`."""
    return [json.loads(line.partition(f"] {word} ")[2]) for line in job.log().splitlines() if f"] {word} " in line]


def wait_for_spares(job, attempt=0):
    def are_ready(status):
        ranks = status["ranks"]
        return status["attempt"] == attempt and ranks and all(rank["warm_restart_ready"] for rank in ranks)

    return job.wait_for_status(f"the spares of attempt {attempt}", are_ready)
