"""Repeats a live rank's imports of installed packages, each under the environment that it had there."""

import atexit
import collections
import contextlib
import copy
import importlib
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from tlcoord._rank import imports
from tlcoord._rank.environment_reads import EnvironmentReads, are_native

Record = dict[str, Any]  # see imports.Recorder


def set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def differences(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def _process_state(seeded: set[str]) -> dict[str, object]:
    """What an import could change that the script may also set above it."""
    state: dict[str, object] = {
        "sets a signal handler": [signal.getsignal(number) for number in signal.valid_signals()],
        "changes the working folder": os.getcwd(),
        "replaces sys.stdout or sys.stderr": (id(sys.stdout), id(sys.stderr)),
    }
    # Nobody can tell how many numbers an import has drawn from a generator that is not seeded.
    if "random" in seeded:
        state["uses Python's random generator"] = random.getstate()
    if "numpy" in seeded and (numpy_random := sys.modules.get("numpy.random")):
        _, words, position, *_ = numpy_random.get_state()
        state["uses NumPy's random generator"] = (words.tobytes(), position)
    if "torch" in seeded and (torch := sys.modules.get("torch")):
        state["uses PyTorch's random generator"] = torch.get_rng_state().tolist()
    return state


class _Forbidden:
    """The loader of a module that a spare must not run."""

    def __init__(self, give_up: Callable[[str], NoReturn]) -> None:
        self._give_up = give_up

    def create_module(self, spec: ModuleSpec) -> None:
        self._give_up(f"it imports {spec.origin}, which is the program's own code")

    def exec_module(self, _module: object) -> None:
        """Never reached."""


class Preloader:
    """`give_up` is called, with the reason, if the import under way cannot be done ahead of time.

    An import cannot be undone, so `give_up` must start the process afresh.
    """

    def __init__(self, give_up: Callable[[str], NoReturn]) -> None:
        self.records: list[Record] = []  # those that have been imported
        self.own_packages: set[str] = set()
        self.steady_variables: set[str] = set()
        self.varying_variables: set[str] = set()
        self.reads = EnvironmentReads()
        self.reads_by_package: dict[str, set[str]] = collections.defaultdict(set)
        self.sought_packages: set[str] = set()  # found or not
        self.versions: dict[str, object] = {}  # of the files of all imported modules
        # The imports' effects, which are put off until the script asks for its first import.
        self.variables_set: dict[str, str | None] = {}
        self.exit_handlers: list[Callable[[], object]] = []
        self.output = {number: os.memfd_create("import-output") for number in (1, 2)}

        self.start_environment = dict(os.environ)
        self.start_path = list(sys.path)
        self.start_filters = list(warnings.filters)
        self.start_modules = set(sys.modules)
        self._give_up = give_up
        self._is_importing = False

    def load(self, record: Record, seeded: set[str]) -> None:
        module = record["module"]
        wanted = {
            name: value for name, value in (self.start_environment | record["environment"]).items() if value is not None
        }
        changes = differences(dict(os.environ), wanted)
        changes = {name: value for name, value in changes.items() if name not in self.variables_set}
        self.varying_variables |= changes.keys() - self.steady_variables
        set_variables(changes)
        is_new_package = module.partition(".")[0] not in sys.modules
        before, state = dict(os.environ), _process_state(seeded)
        with self._capturing(), self.reads:
            try:
                importlib.import_module(module)
            except Exception:  # the program has met the same error and lived, and will meet it again
                return
        self.variables_set |= differences(before, dict(os.environ))
        depends_on = self.reads.names() | (are_native(self.varying_variables) if is_new_package else set())
        for name in sorted(depends_on & self.varying_variables - self.variables_set.keys()):
            self._give_up(f"it depends on {name}, which the program computes as it starts")
        for effect, value in _process_state(seeded).items():
            if state.get(effect, value) != value:
                self._give_up(f"importing it {effect}")
        self.reads_by_package[module.partition(".")[0]] |= self.reads.latest
        self.records.append(record)

    def note_versions(self) -> None:
        for name in sys.modules.keys() - self.start_modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and file not in self.versions and os.path.isabs(file):
                self.versions[file] = imports.version_of(file)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """Keeps the user's code from running, and the GPUs from being used."""
        package = name.partition(".")[0]
        self.sought_packages.add(package)
        self._forbid_cuda()
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if (spec := finder.find_spec(name, path, target)) is None:
                continue
            is_library = imports.is_installed(spec.origin or "") and package not in self.own_packages
            is_standard = (spec.origin or "").startswith(os.path.dirname(os.__file__)) and not is_library
            if spec.has_location and not (
                is_library or package == "tlcoord" or is_standard and package not in self.own_packages
            ):
                spec = copy.copy(spec)
                spec.loader = _Forbidden(self._give_up)  # type: ignore[assignment]
            return spec
        return None

    def _forbid_cuda(self) -> None:
        bindings = sys.modules.get("torch._C")
        initialise = getattr(bindings, "_cuda_init", None)
        if initialise is None or hasattr(initialise, "__wrapped__"):
            return

        def refuse() -> None:
            self._give_up("importing it initialises CUDA")

        refuse.__wrapped__ = initialise  # type: ignore[attr-defined]
        bindings._cuda_init = refuse  # type: ignore[union-attr]

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        register = atexit.register

        def register_later(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            # A module may keep this function. The standard library is not hidden from the script.
            if not self._is_importing or imports.is_standard(sys._getframe(1).f_globals.get("__name__", "")):
                return register(function, *args, **kwargs)
            self.exit_handlers.append(lambda: register(function, *args, **kwargs))
            return function

        streams = {number: os.dup(number) for number in self.output}
        for number, file in self.output.items():
            os.dup2(file, number)
        atexit.register = register_later  # type: ignore[assignment]
        sys.meta_path.insert(0, self)
        self._is_importing = True
        try:
            yield
        finally:
            self._is_importing = False
            sys.meta_path.remove(self)
            atexit.register = register
            bindings = sys.modules.get("torch._C")
            if hasattr(getattr(bindings, "_cuda_init", None), "__wrapped__"):
                bindings._cuda_init = bindings._cuda_init.__wrapped__  # type: ignore[union-attr]
            sys.stdout.flush()
            sys.stderr.flush()
            for number, stream in streams.items():
                os.dup2(stream, number)
                os.close(stream)
