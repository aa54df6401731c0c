"""A spare: the rank's own command, started while the rank still runs, and held before Python reads the script.

Meanwhile it imports the installed packages that the live rank has imported. It is a process of its own and not a fork,
so its threads, random seeds and `__main__` are those of any start. When it is released, it checks that nothing has
changed which those imports depend on. If something has, it says why and replaces itself with a cold start.
"""

import contextlib
import gc
import importlib
import io
import marshal
import os
import select
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import NoReturn

from tlcoord._rank import folder, imports
from tlcoord._rank.hidden_imports import HiddenImports, hiding_file
from tlcoord._rank.preload import Preloader, Record, differences, set_variables
from tlcoord._rank.user_code import GENERATORS, Prelude, read_prelude

_SECONDS_BETWEEN_LOOKS = 0.5
_KILL_ME_FIRST = "1000"
_METADATA = (".dist-info", ".egg-info", ".pth")


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _installed_distributions(path: Sequence[str]) -> set[str]:
    folders = [entry for entry in path if imports.is_installed(entry + "/") and os.path.isdir(entry)]
    return {name for entry in folders for name in os.listdir(entry) if name.endswith(_METADATA)}


class Spare:
    def __init__(self) -> None:
        self._go = os.open(folder.path("go"), os.O_RDONLY | os.O_NONBLOCK)
        self._streams = {number: os.dup(number) for number in (1, 2)}
        self._preloader = Preloader(self._retry_without_this_import)
        self._environment = self._preloader.start_environment
        self._distributions = _installed_distributions(sys.path)
        self._preludes: dict[str, tuple[Record, Prelude]] = {}  # by file
        self._variables_read: set[str] = set()
        self._users_path: dict[str, None] = {}
        self._importing = ""
        # Left by an earlier start of this process, which had to give up at that module.
        self._stop_at = _read(folder.path("stop-at")).decode() if os.path.exists(folder.path("stop-at")) else None
        self._has_stopped = False

    def preload(self) -> None:
        """Returns once the keeper has released the spare. It follows the live rank's later imports too."""
        with contextlib.suppress(FileNotFoundError), open(folder.path("spare-of"), "rb") as live:
            if sys.argv[:1] == ["-c"]:
                self._add_prelude({"file": "-c", "module": "__main__"}, os.fsencode(sys.orig_argv[-len(sys.argv)]))
            while not self._is_released():
                if records := list(self._new_records(live)):
                    self._follow(records)
                self._is_released(_SECONDS_BETWEEN_LOOKS)
        self._is_released(None)

    def _is_released(self, timeout: float | None = 0) -> bool:
        return bool(select.select([self._go], [], [], timeout)[0])

    @staticmethod
    def _new_records(live: io.BufferedReader) -> Iterator[Record]:
        while True:
            position = live.tell()
            try:
                yield marshal.load(live)
            except EOFError:
                live.seek(position)
                return

    def _follow(self, records: list[Record]) -> None:
        preloader = self._preloader
        for record in records:
            self._users_path |= {entry: None for entry in record["path"] if entry not in preloader.start_path}
            if record["is_own"] and record["file"]:
                preloader.own_packages.add(record["module"].partition(".")[0])
                self._read_users_file(record)
        for record in records:
            if self._has_stopped or self._is_released():
                break
            if record["is_own"]:
                continue
            self._importing = record["module"]
            if record["obstacle"]:
                self._stop(f"the program {record['obstacle']} before it imports {self._importing}")
            elif self._importing == self._stop_at:
                self._has_stopped = True
            else:
                preloader.load(record, self._maybe_seeded(record))
        preloader.note_versions()
        if not self._is_released():
            gc.collect()
            folder.send_event(is_spare_ready=True)

    def _maybe_seeded(self, record: Record) -> set[str]:
        """The random generators that the program may have seeded before this import."""
        seeded: set[str] = set()
        for file, prelude in self._preludes.values():
            is_past_prelude = file["module"] == "__main__" and record["script_line"] > prelude.last_import_line
            seeded |= GENERATORS if is_past_prelude else prelude.seeded
        return seeded

    def _read_users_file(self, record: Record) -> None:
        file = record["file"]
        if file in self._preludes or not file.endswith(".py") and record["module"] != "__main__":
            return
        try:
            self._add_prelude(record, _read(file))
        except (OSError, SyntaxError, ValueError):
            self._stop(f"{file} cannot be read")
        if imports.version_of(file) != record["version"]:
            self._stop(f"{file} has changed since the program read it")

    def _add_prelude(self, record: Record, source: bytes) -> None:
        prelude = read_prelude(source, record["file"], record["module"] == "__main__")
        self._preludes[record["file"]] = record, prelude
        self._preloader.steady_variables |= prelude.steady_variables
        self._preloader.varying_variables |= prelude.varying_variables
        self._variables_read |= prelude.variables_read
        if prelude.obstacle:
            self._stop(prelude.obstacle)

    def _stop(self, reason: str) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            extent = "only partly warm" if self._preloader.records else "cold"
            folder.send_event(notice=f"restarts are {extent}, since {reason}")

    def _retry_without_this_import(self, reason: str) -> NoReturn:
        folder.send_event(notice=f"a restart imports {self._importing} and what follows it afresh, since {reason}")
        _write(folder.path("stop-at"), self._importing)
        self._replace_process(self._environment)

    def _replace_process(self, environment: dict[str, str]) -> NoReturn:
        for number, stream in self._streams.items():
            os.dup2(stream, number)
        os.execve(sys.executable, sys.orig_argv, environment)

    def take_start(self) -> None:
        """Takes the attempt's environment, or starts cold."""
        preloader = self._preloader
        entries = [os.fsdecode(entry) for entry in _read(folder.path("start")).split(b"\0")[:-1]]
        changed = dict(entry.split("=", 1) for entry in entries)
        self._environment = preloader.start_environment | changed
        os.close(self._go)
        os.unlink(folder.path("go"))  # so a cold start is no spare
        os.chdir(self._environment["PWD"])  # the folder may have been replaced
        if reason := self._why_cold(set(changed)):
            self._start_cold(reason)
        set_variables(differences(dict(os.environ), self._environment))
        importlib.invalidate_caches()

    def _start_cold(self, reason: str) -> NoReturn:
        folder.send_event(notice=f"a restart was cold, since {reason}")
        self._replace_process(self._environment)

    def _why_cold(self, changed_variables: set[str]) -> str:
        preloader = self._preloader
        packages = {name.partition(".")[0] for name in sys.modules.keys() - preloader.start_modules}
        packages |= preloader.sought_packages | _OWN_IMPORTS
        if file := hiding_file(packages - preloader.own_packages - {"tlcoord"} | _OWN_IMPORTS, list(self._users_path)):
            return f"{file} has the name of a module that had been imported"
        if not preloader.records:
            return ""
        for name in sorted(changed_variables & (preloader.reads.names() | self._variables_read)):
            return f"{name} has changed, and the program's imports depend on it"
        if _installed_distributions(preloader.start_path) != self._distributions:
            return "packages have been installed or removed"
        for file, version in preloader.versions.items():
            if imports.version_of(file) != version:
                return f"{file} has changed"
        known = (packages | sys.stdlib_module_names) - preloader.own_packages
        for file, (record, prelude) in self._preludes.items():
            if file == "-c" or imports.version_of(file) == record["version"]:
                continue
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                if prelude.is_kept_by(read_prelude(_read(file), file, record["module"] == "__main__"), known):
                    continue
            return f"an edit of {file} bears on its imports"
        return ""

    def hide_until_imported(self, watch: imports.ImportWatch) -> None:
        for stream in self._streams.values():
            os.close(stream)
        self._streams = {}
        HiddenImports(self._preloader, self._environment, list(self._users_path), watch, self._start_cold)


def wait_for_start() -> Spare:
    """Only returns in a process that the keeper has released, since Python then goes on to run the script."""
    try:
        if not os.path.exists(folder.path("oom-score")):
            _write(folder.path("oom-score"), _read("/proc/self/oom_score_adj").decode())
        _write("/proc/self/oom_score_adj", _KILL_ME_FIRST)
        spare = Spare()
        spare.preload()
        _write("/proc/self/oom_score_adj", _read(folder.path("oom-score")).decode())
        spare.take_start()
        return spare
    except BaseException:
        try:
            error = traceback.format_exc().splitlines()[-1]
            folder.send_event(notice=f"the next restart is cold, since its spare Python failed: {error}")
        finally:
            os._exit(1)


# The standard library's modules that this file has brought in, which a cold start would not have.
_OWN_IMPORTS = {name.partition(".")[0] for name in sys.modules if imports.is_standard(name)} - imports.MODULES_AT_START
