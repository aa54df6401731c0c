"""A warm start equals a cold one, is quick, and its spare holds no GPU."""

import contextlib
import functools
import shutil
from pathlib import Path

from user_jobs import PROGRAMS, job_of, printed, wait_for_spares

# These are new in every attempt, warm or cold.
OF_AN_ATTEMPT = ("MASTER_PORT", "TL_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "TL_KEEPER_PID")


def comparable(seen):
    environment = seen["above"]["environment"]
    folder = environment["TL_RANK_DIR"]
    for name in environment:
        environment[name] = "" if name in OF_AN_ATTEMPT else environment[name].replace(folder, "")
    return seen


def warm_equals_cold(cluster):
    folder = cluster.machine.folder
    shutil.copy(PROGRAMS / "observer.py", folder)
    (folder / "edited.py").write_text("VALUE = 1\n")
    with cluster.submitted(job_of(cluster, folder / "observer.py", {}, 1, max_restarts=1)) as job:
        wait_for_spares(job)
        (folder / "edited.py").write_text("VALUE = 22\n")
        job.kill_rank(0)
        job.wait_for("both starts", lambda: len(printed(job, "seen")) == 2)
        status = job.wait_for_status("a step", lambda status: status["failures"][0]["recovery_seconds"])
        cold, warm = printed(job, "seen")
    assert (cold["is_warm"], warm["is_warm"]) == (False, True), status["notices"]
    assert warm["seen"]["above"]["environment"]["TL_ATTEMPT"] == "1"
    for name, value in comparable(cold["seen"]).items():
        assert comparable(warm["seen"])[name] == value, name
    assert (cold["edited"], warm["edited"]) == (1, 22)
    assert all(a != b for a, b in zip(cold["unseeded"], warm["unseeded"], strict=True))
    assert job.log().count("exit handler ran") == 1
    return f"recovered in {status['failures'][0]['recovery_seconds']:.2f} s"


def spares_of(job):
    """The processes with the job's command that are not its ranks."""
    ranks = {rank["pid"] for rank in job.status()["ranks"]}
    command = Path(f"/proc/{min(ranks)}/cmdline").read_bytes()
    pids = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):  # processes come and go
            if path.read_bytes() == command:
                pids.add(int(path.parent.name))
    return pids - ranks


def trainer_restarts_warm(cluster, library):
    with cluster.submitted(
        job_of(cluster, "trainer.py", {"library": library, "steps": 10**6}, 2, max_restarts=2)
    ) as job:
        for attempt in range(2):
            status = wait_for_spares(job, attempt)
            spares = spares_of(job)
            assert len(spares) == 2 and status["step"] > 0 and status["ranks"][0]["spare_memory"] > 0, status
            for pid in spares:  # a CUDA context maps this device
                assert "/dev/nvidia-uvm" not in Path(f"/proc/{pid}/maps").read_text()
            job.kill_rank(attempt)
            status = job.wait_for_status(
                "a step",
                lambda status, at=attempt: status["attempt"] > at
                and all(failure["recovery_seconds"] for failure in status["failures"]),
            )
            assert {rank["pid"] for rank in status["ranks"]} == set(spares) and not status["notices"], status["notices"]
    return f"recovered in {status['failures'][1]['recovery_seconds']:.2f} s"


def checks(cluster):
    yield "a warm start equals a cold one", functools.partial(warm_equals_cold, cluster)
    for library in ("transformers", "trl"):
        yield f"an unchanged {library} script", functools.partial(trainer_restarts_warm, cluster, library)
