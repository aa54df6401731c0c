"""A thread that answers the keeper's requests for stacks, and samples how much of a step is spent waiting for peers."""

import _thread
import atexit
import collections
import contextlib
import faulthandler
import json
import os
import random
import select
import signal
import sys

from tlcoord._rank import collectives, folder, steps

_MEAN_SAMPLING_MS = 100
_SAMPLES = 150
_LEAST_SAMPLES = 60


class _Watcher:
    def __init__(self, stacks: int) -> None:
        self._stacks = stacks
        self._pid = os.getpid()
        name = f"watcher-{self._pid}"
        with contextlib.suppress(FileNotFoundError):  # left by a program that this process has replaced
            os.unlink(folder.path(name))
        self._listener = folder.open_socket(name, listens=True)
        self._random = random.Random()  # samples at a fixed period could keep meeting the same part of a step
        self._samples: collections.deque[bool] = collections.deque(maxlen=_SAMPLES)
        self._can_sample = True
        self._in_pytorch = _thread.allocate_lock()

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the program's signals go to its own threads
        requests = select.poll()
        requests.register(self._listener, select.POLLIN)
        with contextlib.suppress(OSError):  # the program has closed our descriptors
            while True:
                is_asked = requests.poll(self._random.uniform(0.5, 1.5) * _MEAN_SAMPLING_MS)
                steps.counter.flush_if_late()
                with self._in_pytorch:
                    if is_asked:
                        self._answer()
                    elif steps.counter.thread_id != 0 and self._can_sample:
                        self._sample()

    def stop(self) -> None:
        """Python ends a thread at shutdown wherever it is, which aborts the process if that is in PyTorch's C++."""
        if os.getpid() == self._pid:
            self._in_pytorch.acquire(timeout=1)

    def _answer(self) -> None:
        connection = self._listener.accept()[0]
        with connection, contextlib.suppress(ConnectionError):
            faulthandler.dump_traceback(self._stacks, all_threads=True)
            try:
                pending = collectives.describe_pending()
            except Exception:  # the flight recorder of another release
                pending = {}
            connection.sendall(json.dumps(pending).encode() + b"\n")

    def _sample(self) -> None:
        try:
            self._samples.append(not self._is_waiting_for_peers())
        except Exception:  # the same, or the thread that trained has ended
            self._can_sample = False
        if len(self._samples) >= _LEAST_SAMPLES:
            steps.counter.compute_share = max(1, sum(self._samples)) / len(self._samples)

    def _is_waiting_for_peers(self) -> bool:
        if not collectives.is_any_pending():
            return False
        if sys.modules["torch"].cuda.is_initialized():
            return True  # a host that waits for its GPU spins, so its state says nothing
        with open(f"/proc/self/task/{steps.counter.thread_id}/stat", "rb", buffering=0) as status:
            return status.read(512).rpartition(b") ")[2].startswith(b"S")


def start(stacks: int) -> None:
    """Not a threading.Thread, so the program does not find it among its own."""
    with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads; a signal can still get stacks
        watcher = _Watcher(stacks)
        _thread.start_new_thread(watcher.run, ())
        atexit.register(watcher.stop)
