"""Counts and times a program's steps, from PyTorch's global hook after every optimizer step or from State.commit."""

import collections
import json
import os
import sys
import threading
import time
from typing import Any

from tlcoord._rank import folder

_TIMED_STEPS = 7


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
        self._step = 0
        self._stepped: set[int] = set()  # the optimizers that have run in this step
        self._is_committed = False
        self._seconds: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self._last_step_at: float | None = None
        self._file: int | None = None

    def after_optimizer_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        """Several optimizers that run in turn make one step."""
        # Anything else here would break the graph of a compiled optimizer.
        compiler = getattr(sys.modules["torch"], "compiler", None)
        if not hasattr(compiler, "is_compiling") or compiler.is_compiling() or self._is_committed:  # type: ignore[union-attr]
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

    def commit(self, fields: dict[str, Any]) -> None:
        self._report(fields | {"has_state": True})

    def _report(self, fields: dict[str, Any]) -> None:
        now = time.monotonic()
        if self._last_step_at is not None:
            self._seconds.append(now - self._last_step_at)
            seconds = sorted(self._seconds)[(len(self._seconds) - 1) // 2]
            fields["step_seconds"] = seconds
            fields["compute_seconds"] = seconds * self.compute_share
        self._last_step_at = now
        self.thread_id = threading.get_native_id()
        fields["pid"] = os.getpid()
        if self._file is None:
            if not folder.exists():
                return
            self._file = folder.open_to_append("steps.jsonl")
        folder.append(self._file, json.dumps(fields).encode() + b"\n")


counter = StepCounter()
