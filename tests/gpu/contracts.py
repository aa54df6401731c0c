"""The C++ contract suites, which compare the device's kernels, collectives and steps with the CPU's."""

import functools
import shutil

from machine import BUNDLE, PATIENCE_SECONDS


def run_suite(machine, name, tags, prefix=(), seconds=PATIENCE_SECONDS):
    output = machine.run(name, [*prefix, BUNDLE / "bin/contract_tests", tags], machine.environment, seconds)
    summaries = [line for line in output.splitlines() if line.startswith("All tests passed")]
    assert summaries, f"no test passed for {tags}: {output.strip()[-200:]}"
    return summaries[0]


def suites(cluster):
    machine = cluster.machine
    for name in ("device", "communicator", "step", "experts"):
        yield f"{name} contract", functools.partial(run_suite, machine, name, f"[{name}]")
    if machine.is_real:
        yield "full-size kernels", functools.partial(run_suite, machine, "real-device", "[real device]")


def sanitized(machine, tool, *options):
    """compute-sanitizer needs a real GPU. It slows kernels so much that each tool gets a whole stage."""
    if machine.is_real:
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        prefix = [program, "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=tlcoord", *options]
        yield f"device contract under {tool}", lambda: run_suite(machine, tool, "[device]", prefix, seconds=None)


def memcheck(cluster):
    # By default, a CUDA call that fails counts as an error even where its caller expects that and handles it.
    return sanitized(cluster.machine, "memcheck", "--report-api-errors", "no")


def racecheck(cluster):
    return sanitized(cluster.machine, "racecheck")
