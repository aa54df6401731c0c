"""The folder that a rank shares with its keeper. worker/keeper/rank_folder.h has the same names."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

_FOLDER = os.environ.get("TL_RANK_DIR", "")
_KEEPER_PID = os.environ.get("TL_KEEPER_PID", "")
_OUT_OF_THE_WAY = 900  # descriptors that we hold, so that the program's own get their usual numbers


def path(name: str) -> str:
    return os.path.join(_FOLDER, name)


def exists() -> bool:
    """False outside tlcoord, and where the variables were passed on to another machine or container."""
    return bool(_FOLDER) and os.access(_FOLDER, os.W_OK)


def is_keepers_child() -> bool:
    return str(os.getppid()) == _KEEPER_PID


def open_to_append(name: str) -> int:
    descriptor = os.open(path(name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    target = _OUT_OF_THE_WAY + descriptor
    while os.path.exists(f"/proc/self/fd/{target}"):
        target += 1
    try:
        os.dup2(descriptor, target, inheritable=False)
    except OSError:  # past this process's limit
        return descriptor
    os.close(descriptor)
    return target


def append(descriptor: int, record: bytes) -> None:
    """A full temporary folder must not end the program."""
    try:  # noqa: SIM105 (contextlib is not built in)
        os.write(descriptor, record)
    except OSError:
        pass


def send_event(**fields: object) -> None:
    import json

    descriptor = open_to_append("events.jsonl")
    append(descriptor, json.dumps(fields).encode() + b"\n")
    os.close(descriptor)


def open_socket(name: str, listens: bool) -> "socket.socket":
    import socket

    # The folder's path may be too long for a socket's address.
    handle = os.open(_FOLDER, os.O_RDONLY)
    try:
        own = socket.socket(socket.AF_UNIX)
        own.settimeout(None)  # whatever default the program has set
        if listens:
            own.bind(f"/proc/self/fd/{handle}/{name}")
            own.listen()
        else:
            own.connect(f"/proc/self/fd/{handle}/{name}")
        return own
    finally:
        os.close(handle)
