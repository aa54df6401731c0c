"""How soon an urgent job starts on a full cluster, and a generated week of five owners' jobs."""

import json
import statistics
import subprocess
import time

from product import TLCOORD, cluster
from report import row, table
from workloads import SMALL, job_of

ROUNDS = 7


def call(*arguments):
    command = [TLCOORD, *arguments, "--config", state / "client.yaml"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def submit(name, job, *flags):
    (state / f"{name}.json").write_text(json.dumps(job))
    return call("submit", state / f"{name}.json", *flags)


def await_steps(job, attempt):
    while True:
        status = json.loads(call("status", job, "--json"))
        if status["attempt"] == attempt and status["state"] == "running" and status["ranks"][0]["step"] > 0:
            return
        time.sleep(0.1)


with cluster(workers=2) as (state, _):
    training = job_of(SMALL, 128, 8, fault_tolerance={"grace_period": "auto"})
    victims = [submit(name, training) for name in ("first", "second")]
    urgent = {"command": ["sh", "-c", "date +%s.%N > began-$RANK"], "priority": 1, "resources": {"world_size": 2}}
    since_submission, since_saves = [], []
    for attempt in range(ROUNDS):
        for victim in victims:
            await_steps(victim, attempt)
        submitted = time.time()
        submit("urgent", urgent, "--wait")
        began = max(float(path.read_text()) for path in state.glob("began-*"))
        saved = max(path.stat().st_mtime for path in state.glob("runs/*/checkpoints/step-*"))
        since_submission.append(began - submitted)
        since_saves.append(began - saved)

table("Seconds until an urgent job's last rank runs", "Median", "Longest")
for start, seconds in [("From its submission", since_submission), ("From its victims' last save", since_saves)]:
    row(start, f"{statistics.median(seconds):.3f}", f"{max(seconds):.3f}")
print(flush=True)
subprocess.run([TLCOORD.with_name("sim_tests"), "a week of five owners' jobs"], check=True)
