"""Runs the built programs, for the comparisons and the benchmarks."""

import json
import subprocess
from pathlib import Path

TLCOORD = Path(__file__).resolve().parents[2] / "build/bin/tlcoord"


def run_job(job, folder, workers=1):
    """Runs `job` with its output in `folder`/out, and returns the lines of metrics.jsonl."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.json").write_text(json.dumps(job | {"output": "out"}))
    command = [TLCOORD, "run", folder / "job.json", "--workers", str(workers)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"tlcoord exited with {result.returncode}: {result.stderr}")
    return [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
