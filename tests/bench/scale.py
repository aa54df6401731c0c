"""The coordinator under simulated workers of 8 slots, with 1 s heartbeats and a job on all of them that makes steps."""

import subprocess

from product import TLCOORD, cluster

TIMES = "Seconds to join | Seconds to deliver the plan | Milliseconds to queue a job"
print(f"| Workers | Ranks | Queued jobs | {TIMES} | Cores | MiB | False losses |")
print("|--:|--:|--:|--:|--:|--:|--:|--:|---|", flush=True)
for count, queued in [(100, 0), (300, 0), (1000, 0), (100, 10_000), (1000, 10_000)]:
    with cluster(workers=0) as (state, [coordinator]):
        for name in map("owner-{}".format, range(10)):
            create = [TLCOORD, "token", "create", name, "--state-dir", state]
            (state / f"{name}.yaml").write_bytes(subprocess.run(create, capture_output=True, check=True).stdout)
        numbers = map(str, [coordinator.pid, count, queued])
        subprocess.run([TLCOORD.with_name("scale_bench"), state, *numbers], check=True)
