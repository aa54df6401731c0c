"""State's link to the rank's keeper. worker/keeper/state_server.cc is the other end."""

import dataclasses
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from tlcoord._rank import folder


@dataclasses.dataclass
class Settings:
    """The defaults are those outside tlcoord."""

    output: str
    checkpoint_every_steps: int = 0
    checkpoint_every_seconds: float = 600
    keep_checkpoints: int = 3
    snapshot_every_steps: int = 0  # 0: as often as is cheap
    slots: list[str] = dataclasses.field(default_factory=list)  # paths to the worker's memory; none: no snapshots
    shards: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # of the snapshot to resume from


def default_output() -> str:
    """The folder that `tlcoord launch` would give this script, so that either can resume the other's run."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    name = main.name.removesuffix(".__main__") if main is not None else Path(sys.argv[0]).stem
    return os.path.abspath(os.environ.get("TL_OUTPUT") or os.path.join("runs", name or "interactive"))


def notify(notice: str) -> None:
    if folder.exists():
        folder.send_event(notice=notice)
    else:
        print(f"tlcoord: {notice}", file=sys.stderr)


class KeeperError(OSError):
    """The keeper has refused a request, as when another job has taken over the output."""


class Keeper:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._socket = folder.open_socket("state", listens=False)
        self._stream = self._socket.makefile("rb")
        self._lock = threading.Lock()

    def call(self, name: str, **arguments: Any) -> Any:
        with self._lock:
            self._send(name, arguments)
            return self._receive().get("result")

    def read_shard(self, rank: int, begin: int, target: memoryview) -> None:
        """From a shard that another node holds."""
        with self._lock:
            self._send("read", {"rank": rank, "begin": begin, "end": begin + len(target)})
            while size := self._receive().get("block"):
                self._stream.readinto(target[:size])
                target = target[size:]

    @staticmethod
    def is_asked_to_stop() -> bool:
        return os.path.exists(folder.path("stop"))

    def _send(self, name: str, arguments: dict[str, Any]) -> None:
        self._socket.sendall(json.dumps(arguments | {"call": name}).encode() + b"\n")

    def _receive(self) -> dict[str, Any]:
        reply = json.loads(self._stream.readline() or '{"error": "the rank has lost its keeper"}')
        if "error" in reply:
            raise KeeperError(reply["error"])
        return dict(reply)
