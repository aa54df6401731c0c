"""Watches the program's imports: to notice PyTorch, and to list what a spare should import for the next attempt."""

import marshal
import os
import sys
from _frozen_importlib_external import PathFinder  # type: ignore[import-not-found]

from tlcoord._rank import folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

MODULES_AT_START = frozenset(sys.modules)
_MAX_RECORDS = 10_000


def is_installed(file: str) -> bool:
    """Whether pip or the system put the file there. An editable install is the user's own code."""
    return "/site-packages/" in file or "/dist-packages/" in file


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_library(module: str, file: str) -> bool:
    return is_installed(file) or is_standard(module) or module.startswith("tlcoord.")


def version_of(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _script_line() -> int:
    line = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "__main__":
            line = frame.f_lineno
        frame = frame.f_back
    return line


class Recorder:
    """Appends a record to the file `imports` for each module that the user's code imports, or causes to be imported.

    What an installed package imports while it is itself being imported needs no record. The keys are:
      module, file     what was imported
      is_own           whether it is the user's code, which a spare must not run
      version          of such a file
      environment      the variables that differ from the start; None for one that was removed
      path             sys.path
      script_line      where the script was
      obstacle         what the program has changed that a spare cannot repeat, or ""
    """

    def __init__(self) -> None:
        self._file = folder.open_to_append("imports")
        self._pid = os.getpid()
        self._count = 0
        self._environment = dict(os.environ)
        self._folder = os.getcwd()
        self._has_script = False
        # A package that is run with -m, or through its console script, is the program itself.
        self._own_packages: set[str] = set()
        flags = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        if sys.argv[:1] == ["-m"]:
            self._own_packages.add(flags[-1].removeprefix("-m").partition(".")[0])
        self.write({"module": "", "file": "", "is_own": True, "version": None, "path": []})

    def note(self, module: str, search_path: "Sequence[str] | None", frame: "FrameType | None") -> None:
        if os.getpid() != self._pid or self._count >= _MAX_RECORDS:
            return
        os.utime(self._file)  # the keeper starts no spare while the program is busy importing
        importer = self._importing_module(frame)
        if importer is None:
            return
        self.note_script()
        spec = PathFinder.find_spec(module, search_path)
        file = spec.origin if spec is not None else None
        if file is None or (is_standard(module) and file.startswith(os.path.dirname(os.__file__))):
            return
        package = module.partition(".")[0]
        if importer == "__main__" and os.path.dirname(sys.argv[0]) == os.path.dirname(sys.executable):
            self._own_packages.add(package)
        if package != "tlcoord":
            self._write_import(module, file, package in self._own_packages or not is_installed(file))
        elif module in ("tlcoord.torch", "tlcoord.transformers"):
            self._write_import(module, file, is_own=False)

    def note_script(self) -> None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if script is not None and not self._has_script:
            self._has_script = True
            self._write_import("__main__", script, is_own=True)

    def write(self, record: "dict[str, Any]") -> None:
        self._count += 1
        folder.append(self._file, marshal.dumps(record))

    def _importing_module(self, frame: "FrameType | None") -> str | None:
        """The module whose top level has led to this import, or None if that is a library's."""
        while frame is not None:
            code = frame.f_code
            name = frame.f_globals.get("__name__") or ""
            if code.co_name == "<module>" and (name == "__main__" or not code.co_filename.startswith("<")):
                is_own = name == "__main__" or name.partition(".")[0] in self._own_packages
                return name if is_own or not _is_library(name, code.co_filename) else None
            frame = frame.f_back
        return ""

    def _write_import(self, module: str, file: str, is_own: bool) -> None:
        before, now = self._environment, dict(os.environ)
        changes = {name: now.get(name) for name in before.keys() | now.keys() if before.get(name) != now.get(name)}
        obstacle = ""
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
            obstacle = "replaces sys.stdout or sys.stderr"
        elif os.getcwd() != self._folder:
            obstacle = "changes its working folder"
        self.write(
            {
                "module": module,
                "file": os.path.abspath(file),
                "is_own": is_own,
                "version": version_of(file) if is_own else None,
                "environment": changes,
                "path": [str(entry) for entry in sys.path],
                "script_line": _script_line(),
                "obstacle": obstacle,
            }
        )


class ImportWatch:
    """A finder for sys.meta_path that finds nothing. It only gets to see each import."""

    def __init__(self, recorder: Recorder | None, stacks: int) -> None:
        self.recorder = recorder
        self._stacks = stacks
        self._has_pytorch = False

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> None:
        try:
            if self.recorder is not None:
                self.recorder.note(name, path, sys._getframe(1))
        except (OSError, ValueError, KeyError, AttributeError):  # as when the working folder has been removed
            self.recorder = None
        self.look_for_pytorch()

    def look_for_pytorch(self) -> None:
        """`import torch` imports many more modules after its optimizers, so it never ends unnoticed."""
        if self._has_pytorch:
            return
        optimizers = getattr(sys.modules.get("torch.optim.optimizer"), "__dict__", {})
        if "register_optimizer_step_post_hook" not in optimizers:
            return
        self._has_pytorch = True
        from tlcoord._rank import steps, watcher

        steps.counter.install()
        watcher.start(self._stacks)
