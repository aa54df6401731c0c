"""Submits and follows jobs, through the `tlcoord` command and its JSON."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from tlcoord._programs import find_program

_EXIT_JOB_FAILED = 1


class CommandError(RuntimeError):
    """`tlcoord` refused, or could not reach the coordinator. The message is its own."""


def _as_setting(value: object) -> str:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value)


class Client:
    """`config` is the coordinator's client.yaml. By default it is found as the command finds it."""

    def __init__(self, config: str | os.PathLike[str] | None = None) -> None:
        self._flags = [] if config is None else ["--config", os.fspath(config)]

    def submit(self, job_file: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> str:
        """Returns the job's id. `settings` overrides keys of the file, as in {"train.steps": 100}."""
        overrides = [f"--set={key}={_as_setting(value)}" for key, value in (settings or {}).items()]
        return self._run("submit", *overrides, "--", os.fspath(job_file)).strip()

    def status(self, job: str) -> dict[str, Any]:
        return dict(json.loads(self._run("status", "--json", "--", job)))

    def jobs(self) -> list[dict[str, Any]]:
        return list(json.loads(self._run("jobs", "--json")))

    def stacks(self, job: str) -> dict[str, Any]:
        return dict(json.loads(self._run("stacks", "--json", "--", job)))

    def cancel(self, job: str) -> None:
        self._run("cancel", "--", job)

    def wait(self, job: str) -> dict[str, Any]:
        """Returns the job's final status, whether it has succeeded or not."""
        job = self.status(job)["id"]
        self._run("wait", "--", job, allowed_status=_EXIT_JOB_FAILED)
        return self.status(job)

    def logs(self, job: str, follow: bool = False) -> Iterator[str]:
        """The ranks' lines. With `follow`, until the job ends."""
        command = self._command("logs", *(["--follow"] if follow else []), "--", job)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None and process.stderr is not None
            try:
                yield from process.stdout
                if process.wait() != 0:
                    raise CommandError(process.stderr.read().strip())
            finally:
                process.kill()

    def _command(self, verb: str, *arguments: str) -> list[str]:
        return [find_program("tlcoord"), verb, *self._flags, *arguments]

    def _run(self, verb: str, *arguments: str, allowed_status: int = 0) -> str:
        result = subprocess.run(self._command(verb, *arguments), capture_output=True, text=True, check=False)
        if result.returncode not in (0, allowed_status):
            raise CommandError(result.stderr.strip())
        return result.stdout
