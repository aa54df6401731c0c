"""Saves a warm start the half second that PyTorch sleeps if a rank dials rank 0's store before it listens."""

import functools
import socket
import sys
import time
from typing import Any

_SECONDS_BETWEEN_TRIES = 0.005
_MOST_SECONDS = 2  # then PyTorch's own retries take over


def _wait_until_listening(host: str, port: int) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _MOST_SECONDS).close()
        except ConnectionRefusedError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        except OSError:
            return
        else:
            return


def dial_promptly() -> None:
    """For the first store only."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_when_listening(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        rendezvous._create_c10d_store = create
        if rank != 0:
            _wait_until_listening(hostname, port)
        return create(hostname, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_when_listening
