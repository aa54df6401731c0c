"""The coordinator under simulated workers of 8 slots, with 1 s heartbeats and a job on all of them."""

import subprocess

from product import TLCOORD, cluster

print("| Workers | Ranks | Seconds to join | Seconds to deliver the plan | Cores | MiB | False losses |")
print("|--:|--:|--:|--:|--:|--:|---|", flush=True)
for count in (100, 300, 1000):
    with cluster(workers=0) as (state, [coordinator]):
        subprocess.run([TLCOORD.with_name("scale_bench"), state, str(coordinator.pid), str(count)], check=True)
