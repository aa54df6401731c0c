"""How the ranks of a State agree.

They use a Gloo group of their own, so nothing here waits for a GPU or comes between the program's collectives. PyTorch
does not know of the group, so `destroy_process_group` leaves it to finish a checkpoint.
"""

import datetime
import itertools
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

_SECONDS_BETWEEN_LOOKS = 0.01
_serial = itertools.count()


def _programs_timeout() -> datetime.timedelta:
    world = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    return getattr(options, "_timeout", None) or datetime.timedelta(minutes=30)


class Ranks:
    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if is_distributed else 0
        self.size: int = dist.get_world_size() if is_distributed else 1
        if self.size != (expected := int(os.environ.get("WORLD_SIZE", self.size))):
            raise RuntimeError(
                f"State needs a default process group of all {expected} ranks; call "
                "torch.distributed.init_process_group before restore()"
            )
        if self.size > 1:
            self._timeout = _programs_timeout()
            # torchrun keeps one store through restarts.
            prefix = f"tlcoord/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_serial)}"
            self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
            self._group = dist.ProcessGroupGloo(self._store, self.rank, self.size, self._timeout)

    def max(self, values: Sequence[float]) -> list[float]:
        return self.begin_max(values)()

    def begin_max(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Returns a function that waits for the result."""
        return self._begin_reduction(torch.tensor(values, dtype=torch.float64, device="cpu"), dist.ReduceOp.MAX)

    def sum(self, values: Sequence[int]) -> list[int]:
        return self._begin_reduction(torch.tensor(values, dtype=torch.int64, device="cpu"), dist.ReduceOp.SUM)()

    def first_error(self, own: Exception | None) -> str:
        """The error of the lowest rank that has one, on every rank, or ""."""
        if not self.max([own is not None])[0]:
            return ""
        errors = self.gather("" if own is None else f"{own}" or type(own).__name__)
        return str(self.broadcast(next(filter(None, errors), "")))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's on rank 0, and nothing on the others."""
        if self.rank != 0:
            self._send(value, 0)
            return []
        return [value, *map(self._receive, range(1, self.size))]

    def scatter(self, values: Sequence[Any]) -> Any:
        """Rank 0 gives one for each rank."""
        if self.rank != 0:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(values[rank], rank)
        return values[0]

    def broadcast(self, value: Any) -> Any:
        return self.scatter([value] * self.size)

    def collect_outcomes(self, task: str, error: str) -> str:
        """For a background thread, which cannot share the group. Rank 0 waits for all, and gets an error if any."""
        if self.size == 1:
            return error
        if error:
            self._store.set(f"{task}/error", f"rank {self.rank}: {error}")
        self._store.add(f"{task}/done", 1)
        if self.rank != 0:
            return error
        deadline = time.monotonic() + self._timeout.total_seconds()
        while self._store.add(f"{task}/done", 0) < self.size:
            if time.monotonic() > deadline:
                return f"some ranks had not finished after {self._timeout}"
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return self._store.get(f"{task}/error").decode() if self._store.check([f"{task}/error"]) else ""

    def _begin_reduction(self, values: Any, operation: Any) -> Callable[[], list[Any]]:
        if self.size == 1:
            return lambda: list(values.tolist())
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        work = self._group.allreduce([values], options)

        def result() -> list[Any]:
            try:
                work.wait()
            except RuntimeError as error:
                advice = "another rank has failed, or has not made the same calls of State as this one"
                raise RuntimeError(f"{advice}: {error}") from None
            return list(values.tolist())

        return result

    def _send(self, value: Any, rank: int) -> None:
        content = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for message in (torch.tensor([len(content)], device="cpu"), content):
            self._group.send([message], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([length], rank, 0).wait()
        content = bytearray(int(length))
        self._group.recv([torch.frombuffer(content, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(content)
