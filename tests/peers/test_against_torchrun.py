"""The same command lines under `tlcoord launch` and under torchrun."""

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

from product import TLCOORD, cluster, torchrun_on_nodes

PROGRAM = str(Path(__file__).with_name("user_program.py"))
ENVIRONMENT = os.environ | {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
# These differ from run to run, or because there is no agent.
PARTICULAR = {
    "MASTER_PORT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
}


def on_two_nodes(*arguments, ours):
    """Starts a launcher for each node, and returns their exit statuses, output and errors."""
    command = torchrun_on_nodes(2, *arguments)
    with cluster(workers=2 if ours else 0, slots=2) as (state, _):
        if ours:
            command = [TLCOORD, "launch", "--config", state / "client.yaml", *command[3:]]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        launchers = [subprocess.Popen(command, env=ENVIRONMENT, **pipes) for _ in range(2)]
        outputs, errors = zip(*(each.communicate(timeout=300) for each in launchers), strict=True)
    return [each.returncode for each in launchers], "".join(outputs), "".join(errors)


class Comparisons(unittest.TestCase):
    def lines_of(self, word, *arguments, ours):
        codes, output, errors = on_two_nodes(*arguments, ours=ours)
        self.assertEqual(codes, [0, 0], errors)
        return [json.loads(line.removeprefix(word)) for line in output.splitlines() if line.startswith(word)]

    def test_environment(self):
        keep = "{k: v for k, v in os.environ.items() if k not in sys.argv[1:]}"
        dump = f"import json, os, sys; os.write(1, ('env' + json.dumps({keep}) + chr(10)).encode())"
        flags = ["--nproc-per-node=2", "--max-restarts=2", "--role=r", "--no-python", sys.executable, "-c", dump]
        ours, theirs = (
            sorted(self.lines_of("env", *flags, *ENVIRONMENT, ours=each), key=lambda variables: variables["RANK"])
            for each in (True, False)
        )
        self.assertEqual(len(theirs), 4)
        for given, expected in zip(ours, theirs, strict=True):
            self.assertEqual(expected.keys() - given.keys(), {"TORCHELASTIC_SIGNALS_TO_HANDLE"} & expected.keys())
            for name in expected.keys() - PARTICULAR:
                self.assertEqual(given[name], expected[name], name)

    def test_losses(self):
        for kind in ("ddp", "fsdp", "trainer"):
            with self.subTest(kind):
                ours, theirs = (self.lines_of("losses", PROGRAM, kind, ours=each) for each in (True, False))
                self.assertGreaterEqual(len(theirs[0]), 4)
                self.assertEqual(ours, theirs)

    def test_root_cause(self):
        codes, _, errors = on_two_nodes("--nproc-per-node=2", PROGRAM, "crash", ours=True)
        self.assertEqual(codes, [1, 1])
        report = errors[errors.rindex("tlcoord: user_program failed") :]
        self.assertIn("rank 3 on worker-1: exited with code 1", report)
        self.assertIn("ValueError: the last rank's own fault", report)
