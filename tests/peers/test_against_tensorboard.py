"""TensorBoard's own readers on a run that loses steps to a kill. Run it with `scripts/test peers`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path

import numpy
from product import TLCOORD, cluster, read_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

TEXT = "/usr/share/common-licenses/GPL-3"
STEPS = 300
JOB = {
    "output": "out",
    "model": {"config": {"vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}},
    "data": {"train": TEXT, "validation": "/usr/share/common-licenses/BSD", "tokenizer": "bytes"},
    "train": {"steps": STEPS, "global_batch_size": 64, "validate_every": 25},
    "fault_tolerance": {"snapshot_every": "never", "checkpoint_every": 100},
}
TAGS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/learning_rate": "lr",
    "train/epoch": "epoch",
    "train/num_input_tokens_seen": "tokens",
    "train/tokens_per_second": "tokens_per_second",
    "train/step_seconds": "step_seconds",
    "eval/loss": "validation_loss",
}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)
    return result


class TensorBoard(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        (folder / "job.json").write_text(json.dumps(JOB))
        metrics, cls.events = folder / "out/metrics.jsonl", folder / "out/tensorboard"
        with cluster(1) as (state, _):

            def call(*words):
                return subprocess.check_output([TLCOORD, *words, "--config", state / "client.yaml"], text=True)

            job = call("submit", folder / "job.json").strip()
            wait_for(lambda: metrics.exists() and metrics.stat().st_size)
            rank = json.loads(call("status", job, "--json"))["ranks"][0]["pid"]
            wait_for(lambda: metrics.read_text().count("\n") >= 130)
            os.kill(rank, signal.SIGSTOP)
            cls.watching = EventAccumulator(str(cls.events)).Reload()
            os.kill(rank, signal.SIGKILL)
            call("wait", job)
        cls.lines = read_lines(metrics)

    def expected(self, key):
        last = {line["step"]: line for line in self.lines}
        return [(step, float(numpy.float32(line[key]))) for step, line in last.items() if key in line]

    def test_each_step_is_there_once_for_a_new_reader_and_a_running_one(self):
        self.assertGreater(len(self.lines), STEPS)
        for reader in (EventAccumulator(str(self.events)).Reload(), self.watching.Reload()):
            self.assertCountEqual(reader.Tags()["scalars"], TAGS)
            for tag, key in TAGS.items():
                self.assertEqual([(each.step, each.value) for each in reader.Scalars(tag)], self.expected(key), tag)

    def test_a_reader_that_ignores_restarts_sees_each_step_once(self):
        events = [event for path in sorted(self.events.iterdir()) for event in LegacyEventFileLoader(str(path)).Load()]
        self.assertEqual([event.step for event in events if event.HasField("summary")], list(range(1, STEPS + 1)))

    def test_the_server_serves_the_curve(self):
        command = [sys.executable, "-m", "tensorboard.main", "--logdir", self.events, "--host=127.0.0.1", "--port=0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                site = next(word for line in server.stderr for word in line.split() if word.startswith("http://127."))

                def whole_curve():
                    try:
                        with urllib.request.urlopen(f"{site}data/plugin/scalars/scalars?run=.&tag=train/loss") as reply:
                            points = [(step, value) for _, step, value in json.load(reply)]
                    except urllib.error.HTTPError:  # it has not read the files yet
                        return None
                    return points if points[-1][0] == STEPS else None

                self.assertEqual(wait_for(whole_curve), self.expected("loss"))
            finally:
                server.terminate()
