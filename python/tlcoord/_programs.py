"""Finds tlcoord's programs, and is the wheel's `tlcoord` and `tlworker` commands."""

import importlib.util
import os
import shutil
import signal
import sys

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
# In a wheel, the installed tree lies inside the package. Elsewhere the package lies in the tree's share/.
_FOLDERS = [os.path.join(_PACKAGE, "_tree", "bin"), os.path.join(_PACKAGE, "..", "..", "..", "..", "bin")]


def find_program(name: str) -> str:
    path = shutil.which(name, path=os.pathsep.join([*_FOLDERS, *os.get_exec_path()]))
    if path is None:
        raise FileNotFoundError(f"there is no program '{name}' beside the Python package or in the PATH")
    return path


def _become(name: str) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("TLCOORD_PYTHON", sys.executable)  # pip gave it the libraries that the programs use
    os.execv(find_program(name), [name, *sys.argv[1:]])


def tlcoord() -> None:
    # As torchrun does, `launch` takes the Python that it was installed for. Not one without PyTorch, as pipx makes.
    if sys.argv[1:2] == ["launch"] and importlib.util.find_spec("torch") is not None:
        os.environ.setdefault("PYTHON_EXEC", sys.executable)
    _become("tlcoord")


def tlworker() -> None:
    _become("tlworker")
