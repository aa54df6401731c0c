"""A helper's answers to the program that runs it. Any Python 3 must be able to parse this file."""

import signal
import struct
import threading
from collections.abc import Iterator

_DESCRIPTOR = 3
_lock = threading.Lock()


class Refusal(Exception):
    """Bad input. The message names the file, the place and the cure. Trying again would not help."""


class Failure(Exception):
    """A fault that may pass, such as a lost connection."""


class Missing(Exception):
    """Software that is absent or too old. The message names it, as in "Jinja2 3.1.6 or later"."""


def write_frame(kind: bytes, content: bytes = b"") -> None:
    with _lock, open(_DESCRIPTOR, "wb", closefd=False) as pipe:
        pipe.write(struct.pack("=I", 1 + len(content)) + kind + content)


def send(content: bytes) -> None:
    """Gives PythonHelper::next its next result, which must be under 64 MiB."""
    write_frame(b"D", content)


def receive() -> "Iterator[bytes]":
    """Yields each message of PythonHelper::send."""
    with open(_DESCRIPTOR, "rb", closefd=False) as pipe:
        for header in iter(lambda: pipe.read(4), b""):
            yield pipe.read(struct.unpack("=I", header)[0])


def limit_cpu_time(seconds: float) -> None:
    """Ends the process after that much more CPU time, even within a call into C. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def progress(activity: str) -> None:
    """Says what is going on. Call it only on real progress, since it resets the prepare step's deadline."""
    write_frame(b"P", activity.encode(errors="replace"))
