"""Hands a spare's imports to the script, and checks that it asks for them as the live rank did."""

import builtins
import contextlib
import copy
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn, cast

from tlcoord._rank import imports, steps, store
from tlcoord._rank.environment_reads import are_native
from tlcoord._rank.preload import Preloader, Record, set_variables


def hiding_file(packages: set[str], path: Sequence[str]) -> str:
    """A module of the user's that a cold start would import in place of one of these, or ""."""
    for entry in path:
        with contextlib.suppress(OSError):
            for name in os.listdir(entry or "."):
                file = os.path.join(entry, name)
                is_module = name.endswith((".py", ".so")) or os.path.exists(os.path.join(file, "__init__.py"))
                if name.partition(".")[0] in packages and is_module:
                    return file
    return ""


class _Loader:
    """Stands in for a hidden module's own loader, of which pkgutil and importlib.resources ask other things."""

    def __init__(self, own: object, reveal: Callable[[], None]) -> None:
        self._own = own
        self._reveal = reveal

    def __getattr__(self, name: str) -> object:
        return getattr(self._own, name)

    def create_module(self, _spec: ModuleSpec) -> None:
        """A blank module will do, since the hidden one replaces it."""

    def exec_module(self, _module: object) -> None:
        self._reveal()


class HiddenImports:
    """The script finds no package imported, and none of their effects, until it imports the first of them.

    They then all appear, since any of them may hold references to any other. If the script turns out to import one
    under other conditions than the live rank did, `start_cold` runs it again from its first line.
    """

    def __init__(
        self,
        preloader: Preloader,
        environment: dict[str, str],
        users_path: list[str],
        watch: imports.ImportWatch,
        start_cold: Callable[[str], NoReturn],
    ) -> None:
        self._preloader = preloader
        self._environment = environment
        self._users_path = users_path
        self._watch = watch
        self._start_cold = start_cold
        self._added_path = [entry for entry in sys.path if entry not in preloader.start_path]
        sys.path[:] = preloader.start_path
        self._filters = cast(list[Any], warnings.filters)
        self._added_filters = [each for each in self._filters if each not in preloader.start_filters]
        self._filters[:] = preloader.start_filters
        self._hidden = {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if not (name in preloader.start_modules or imports.is_standard(name) or name.startswith("tlcoord._rank"))
        }
        # The packages that the live rank's own code imported first, and that this script has yet to ask for.
        self._unchecked = {record["module"]: record for record in preloader.records if "." not in record["module"]}
        self._import = builtins.__import__
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        if self._hidden.get(name) is None:
            return None
        spec = copy.copy(getattr(self._hidden[name], "__spec__", None)) or ModuleSpec(name, None)
        spec.loader = cast(Any, _Loader(spec.loader, lambda: self._reveal(name)))
        return spec

    def _reveal(self, name: str) -> None:
        preloader = self._preloader
        self._check(name)
        added = [entry for entry in sys.path if entry not in preloader.start_path + self._users_path]
        if file := hiding_file(preloader.sought_packages, added):
            self._start_cold(f"{file} has the name of a module that had been imported")
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        sys.modules.update(self._hidden)
        self._hidden = {}
        sys.path += self._added_path
        self._filters[:0] = self._added_filters
        set_variables(preloader.variables_set)
        for register in preloader.exit_handlers:
            register()
        for output, stream in zip(preloader.output.values(), (sys.stdout, sys.stderr), strict=True):
            if text := os.pread(output, os.fstat(output).st_size, 0):
                stream.write(text.decode(errors="replace"))
            os.close(output)
        if (recorder := self._watch.recorder) is not None:
            recorder.note_script()
            for record in preloader.records:
                recorder.write(record)
        self._watch.look_for_pytorch()
        store.dial_promptly()
        if self._unchecked:
            self._import = builtins.__import__
            builtins.__import__ = self._import_and_check

    def _import_and_check(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """No finder hears of an import of a module that is in sys.modules."""
        level = kwargs.get("level", args[3] if len(args) > 3 else 0)
        if steps.counter.thread_id != 0:  # training has begun, so no other import bears on the start
            self._unchecked.clear()
        elif level == 0:
            self._check(name)
        if not self._unchecked and builtins.__import__ == self._import_and_check:
            builtins.__import__ = self._import
        return self._import(name, *args, **kwargs)

    def _check(self, module: str) -> None:
        package = module.partition(".")[0]
        record: Record | None = self._unchecked.pop(package, None)
        if record is None:
            return
        expected = self._environment | record["environment"]
        changed = {name for name in expected.keys() | os.environ.keys() if expected.get(name) != os.environ.get(name)}
        changed -= self._preloader.variables_set.keys()
        for name in sorted(changed & self._preloader.reads_by_package[package] | are_native(changed)):
            sys.stdout.flush()
            self._start_cold(f"the program gave {name} another value than before")
