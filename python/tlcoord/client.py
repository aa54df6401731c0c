"""Submits and follows jobs, through the `tlcoord` command and its JSON."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tlcoord._programs import find_program

_EXIT_FAILED = 1
_T = TypeVar("_T")


class CommandError(RuntimeError):
    """`tlcoord` refused, or could not reach the coordinator. The message is its own."""


def _as_setting(value: object) -> str:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value)


def _as_flags(settings: Mapping[str, Any] | None) -> list[str]:
    return [f"--set={key}={_as_setting(value)}" for key, value in (settings or {}).items()]


def _several(values: Iterable[_T], name: str) -> list[_T]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{name} must be a list, such as [{values!r}]")
    return list(values)


def _with_commas(names: str | Iterable[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def _given(**options: object) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


class Client:
    """`config` is the coordinator's client.yaml. By default it is found as the command finds it."""

    def __init__(self, config: str | os.PathLike[str] | None = None) -> None:
        self._flags = [] if config is None else ["--config", os.fspath(config)]

    def submit(self, job_file: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> str:
        """Returns the job's id. `settings` overrides keys of the file, as in {"train.steps": 100}."""
        return self._run("submit", *_as_flags(settings), "--", os.fspath(job_file)).strip()

    def sweep(
        self,
        job_file: str | os.PathLike[str],
        values: Mapping[str, Iterable[Any]],
        settings: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Submits a job for each combination of `values`, as in {"train.seed": [1, 2]}, and returns their ids."""
        sweeps = [
            f"--sweep={key}={','.join(json.dumps(value, default=os.fspath) for value in _several(each, key))}"
            for key, each in values.items()
        ]
        return self._run("submit", *_as_flags(settings), *sweeps, "--", os.fspath(job_file)).split()

    def status(self, job: str) -> dict[str, Any]:
        return dict(json.loads(self._run("status", "--json", "--", job)))

    def jobs(
        self, owner: str | Iterable[str] | None = None, state: str | Iterable[str] | None = None
    ) -> list[dict[str, Any]]:
        return list(
            json.loads(self._run("jobs", "--json", *_given(owner=_with_commas(owner), state=_with_commas(state))))
        )

    def nodes(self) -> list[dict[str, Any]]:
        return list(json.loads(self._run("nodes", "--json")))

    def check(self, *nodes: str) -> list[dict[str, Any]]:
        """Tests these nodes, or all, and returns each one's result, whether it has passed or not."""
        return list(json.loads(self._run("check", "--json", "--", *nodes, allowed_status=_EXIT_FAILED)))

    def stacks(self, job: str) -> dict[str, Any]:
        return dict(json.loads(self._run("stacks", "--json", "--", job)))

    def cancel(self, job: str, *more: str) -> None:
        self._run("cancel", "--", job, *more)

    def wait(self, job: str) -> dict[str, Any]:
        """Returns the job's final status, whether it has succeeded or not."""
        job = self.status(job)["id"]
        self._run("wait", "--", job, allowed_status=_EXIT_FAILED)
        return self.status(job)

    def wait_all(self, jobs: Iterable[str]) -> list[dict[str, Any]]:
        return [self.wait(job) for job in _several(jobs, "jobs")]

    def exec(
        self, job: str, command: Sequence[str], rank: int = 0, input: str | bytes = ""
    ) -> subprocess.CompletedProcess[Any]:
        """Runs `command` in the rank's environment, and returns its exit status and output, as bytes if `input` is."""
        words = self._command("exec", f"--rank={rank}", self.status(job)["id"], "--", *_several(command, "command"))
        return subprocess.run(words, input=input, capture_output=True, text=isinstance(input, str), check=False)

    def download(self, job: str, path: str = ".", to: str | os.PathLike[str] | None = None) -> None:
        """Fetches what an uploaded job wrote under `path`. By default it goes into a folder named as the job's id."""
        self._run("download", *_given(to=to and os.fspath(to)), "--", job, path)

    def logs(self, job: str, follow: bool = False, rank: int | None = None, tail: int | None = None) -> Iterator[str]:
        """The ranks' lines. With `follow`, until the job ends. With `tail`, only the last ones, with their times."""
        command = self._command("logs", *(["--follow"] if follow else []), *_given(rank=rank, tail=tail), "--", job)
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
