"""Counts and times a program's steps, from PyTorch's global hook after every optimizer step or from State.commit."""

import atexit
import collections
import json
import os
import sys
import threading
import time
from typing import Any

from tlcoord._rank import folder

_TIMED_STEPS = 7
_SECONDS_BETWEEN_LINES = 0.2


def _steps_taken_before(optimizer: Any) -> int:
    """Adam and its relatives count their steps, which tells where a program has resumed from its own checkpoint."""
    state: dict[str, Any] = next(iter(optimizer.state.values()), {})
    step = state.get("step", 1)
    if getattr(step, "is_cuda", False) and sys.modules["torch"].cuda.is_current_stream_capturing():
        return 0
    return max(0, int(step) - 1)


class StepCounter:
    def __init__(self) -> None:
        self.thread_id = 0  # of the thread that trains; 0 before the first step
        self.compute_share = 0.0  # of a step's time; the watcher measures it
        self.has_optimizer_stepped = False  # since State last cleared it
        self._is_installed = False
        self._step = 0
        self._stepped: set[int] = set()  # the optimizers that have run in this step
        self._is_committed = False
        self._seconds: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self._last_step_at: float | None = None
        self._file: int | None = None
        self._written: dict[str, Any] = {}
        self._unwritten = self._written
        self._written_at = 0.0
        self._writing = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self.after_optimizer_step)

    def after_optimizer_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        """Several optimizers that run in turn make one step."""
        # Anything else here would break the graph of a compiled optimizer.
        compiler = getattr(sys.modules["torch"], "compiler", None)
        if not hasattr(compiler, "is_compiling") or compiler.is_compiling():  # type: ignore[union-attr]
            return
        if self._is_committed:
            self.has_optimizer_stepped = True
            return
        if self._stepped and id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            return
        if not self._stepped:
            try:
                self._step = _steps_taken_before(optimizer)
            except Exception:  # an optimizer may keep anything in its state
                self._step = 0
        self._stepped = {id(optimizer)}
        self._step += 1
        self._report({"step": self._step})

    def defer_to_commits(self) -> None:
        self._is_committed = True
        self.install()

    def commit(self, fields: dict[str, Any]) -> None:
        self._report(fields | {"has_state": True})

    def flush(self) -> None:
        """Writes the latest step, if that has not been done. The watcher calls it for steps that come quickly."""
        with self._writing:
            if (fields := self._unwritten) is self._written:
                return
            self._written, self._written_at = fields, time.monotonic()
            timings: dict[str, float] = {}
            if seconds := sorted(self._seconds.copy()):
                median = seconds[(len(seconds) - 1) // 2]
                timings = {"step_seconds": median, "compute_seconds": median * self.compute_share}
            if self._file is None and folder.exists():
                self._file = folder.open_to_append("steps.jsonl")
                atexit.register(self.flush)
            if self._file is not None:
                folder.append(self._file, json.dumps(fields | timings | {"pid": os.getpid()}).encode() + b"\n")

    def flush_if_late(self) -> None:
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_LINES:
            self.flush()

    def _report(self, fields: dict[str, Any]) -> None:
        now = time.monotonic()
        if self._last_step_at is None:
            self.thread_id = threading.get_native_id()
        else:
            self._seconds.append(now - self._last_step_at)
        self._last_step_at = now
        self._unwritten = fields
        self.flush_if_late()

    def _after_fork(self) -> None:
        self._writing = threading.Lock()
        self._unwritten = self._written


counter = StepCounter()
