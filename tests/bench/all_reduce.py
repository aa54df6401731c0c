"""An all-reduce between two ranks of one host, beside Gloo under PyTorch. They take turns, and medians count."""

import json
import statistics
import tempfile
from pathlib import Path

from product import run
from report import score
from workloads import MIB, run_pytorch

ROUNDS = 5
SIZES = {"4 bytes": (4, 30), "4 MiB": (4 * MIB, 3), "64 MiB": (64 * MIB, 3)}


def our_seconds(size):
    # The task gives each rank an element or more.
    job = {
        "task": "collectives",
        "resources": {"world_size": 2, "device": "cpu"},
        "precision": "bf16" if size == 4 else "fp32",
    }
    with tempfile.TemporaryDirectory() as folder:
        run(job | {"collectives": {"max_size": f"{max(size, 1024)}B"}}, folder)
        results = json.loads(Path(folder, "out/collectives.json").read_text())["results"]
    return next(each["seconds"] for each in results if (each["collective"], each["bytes"]) == ("all-reduce", size))


sizes = [size for size, _ in SIZES.values()]
case = {"sizes": sizes}
turns = [(list(map(our_seconds, sizes)), run_pytorch("torch_all_reduce.py", case, ranks=2)) for _ in range(ROUNDS)]
for index, (name, (_, target)) in enumerate(SIZES.items()):
    ours = statistics.median(mine[index] for mine, _ in turns)
    theirs = statistics.median(peer[index]["seconds"] for _, peer in turns)
    score(f"µs, all-reduce of {name}", 1e6 * ours, 1e6 * theirs, least=target, is_time=True)
