"""Keeps a PyTorch program's state through failures, drains and resizes.

state = tlcoord.torch.State(model=model, optimizer=optimizer)
for step in range(state.restore() + 1, steps + 1):
    ...
    state.commit(step, loss=loss)
"""

import operator
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from tlcoord._rank import folder, steps
from tlcoord._state import contents
from tlcoord._state.checkpoints import CheckpointFolder, CheckpointName
from tlcoord._state.keeper import Keeper, Settings, default_output, notify
from tlcoord._state.ranks import Ranks
from tlcoord._state.saved import MismatchError, Saved
from tlcoord._state.saver import Saver
from tlcoord._state.shards import Snapshot
from tlcoord._state.votes import Ballot, Votes

__all__ = ["State"]

_START_OVER = "to start over, move that folder away or choose another output"

_has_keeper = False


def _connect() -> Keeper | None:
    global _has_keeper
    if not folder.exists():
        return None
    if _has_keeper:
        raise RuntimeError("a program can have one State; give it all the objects, and count steps across all phases")
    _has_keeper = True
    return Keeper()


class State:
    """Takes anything that has `state_dict` and `load_state_dict`, and adds the random generators.

    Every rank must make the same calls. Under tlcoord it takes snapshots and checkpoints as the job's `fault_tolerance`
    keys say. Elsewhere it writes a checkpoint every ten minutes, under `$TL_OUTPUT` or else `runs/<script>`.
    """

    def __init__(self, **objects: Any) -> None:
        if not hasattr(torch.serialization, "skip_data"):
            raise RuntimeError(f"State needs PyTorch 2.5 or later, and this is {torch.__version__}")
        self._objects = contents.Objects(objects)
        self._saver: Saver | None = None
        self._step = 0
        self._checkpoint_step = 0
        self._fields: dict[str, Any] = {}

    def restore(self) -> int:
        """Loads the newest snapshot or checkpoint into the objects, and returns its step, or 0 if there is none."""
        self._begin()
        for saved in self._candidates():
            if self._load(saved):
                break
        return self._step

    def commit(self, step: int, loss: Any = None, save: bool = False) -> None:
        """Reports that `step` is done, and saves if that is due.

        With `save` it writes a checkpoint, and waits for it. If the job is asked to stop, it saves and exits.
        """
        saver = self._saver
        if saver is None:
            raise RuntimeError("call restore() before the first commit(), or the program would never resume")
        step = operator.index(step)
        if step < 1:
            raise ValueError("commit takes the number of steps done, from 1; loop over range(state.restore() + 1, ...)")
        if step < self._step or (step == self._step and not save):
            raise ValueError(
                f"commit({step}) follows step {self._step}; steps must rise, also across epochs, and go on from the "
                "one that restore() returned"
            )
        is_repeat = step == self._step
        self._step = step
        # Reading a loss from a GPU makes the host wait for it.
        self._report(step, loss if self._votes.is_due() or getattr(loss, "is_cpu", True) else None)
        # Between the micro-batches of one optimizer step, the gradients so far are state too.
        is_accumulating = not (is_repeat or steps.counter.has_optimizer_stepped)
        steps.counter.has_optimizer_stepped = False

        stops, takes_snapshot, takes_checkpoint = self._votes.after_step(self._make_ballot)
        takes_snapshot |= saver.takes_snapshots and _is_multiple(step, self._settings.snapshot_every_steps)
        takes_checkpoint |= save or stops or _is_multiple(step, self._settings.checkpoint_every_steps)
        if (takes_snapshot or takes_checkpoint) and not (is_repeat and step == self._checkpoint_step):
            steps.counter.flush()
            began_at = time.monotonic()
            saver.save(step, self._objects.capture(with_gradients=is_accumulating), began_at, takes_checkpoint)
            if takes_checkpoint:
                self._checkpoint_step = step
        if stops:
            saver.finish()  # if the storage has refused, the job's save step tries again from the snapshot
            folder.send_event(has_stopped=True)
            raise SystemExit(0)
        if save and (error := saver.finish()):
            raise OSError(f"the checkpoint of step {step} could not be written: {error}")

    def _report(self, step: int, loss: Any) -> None:
        assert self._saver is not None
        if loss is not None:
            self._fields["loss"] = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
        saves = {"snapshot_step": self._saver.snapshot_step, "has_saved": self._saver.has_saved}
        steps.counter.commit(self._fields | saves | {"step": step})

    def _make_ballot(self) -> Ballot:
        assert self._saver is not None
        settings = self._settings
        is_time = 0 < settings.checkpoint_every_seconds <= time.time() - self._saver.checkpointed_at
        return Ballot(
            stops=self._keeper is not None and self._keeper.is_asked_to_stop(),
            is_ready_for_snapshot=settings.snapshot_every_steps == 0 and self._saver.is_snapshot_due(),
            is_checkpoint_due=is_time and self._ranks.rank == 0,
            is_writing=self._saver.is_writing(),
        )

    def _begin(self) -> None:
        """Takes the next generation of the output, which ends any earlier attempt's right to write there."""
        if self._saver is not None:
            raise RuntimeError("restore() may be called once")
        ranks = self._ranks = Ranks()
        self._votes = Votes(ranks)
        keeper = self._keeper = _connect()
        self._settings = Settings(**keeper.call("describe")) if keeper is not None else Settings(default_output())
        self._checkpoints = CheckpointFolder(self._settings.output)
        claim: dict[str, int] = {}
        names: list[CheckpointName] = []
        if ranks.rank == 0:
            claim = keeper.call("claim") if keeper is not None else {}
            names = self._checkpoints.names()
            claim = claim or {"generation": names[0].generation + 1 if names else 1}
        claim, self._names = ranks.broadcast((claim, names))
        if keeper is not None and ranks.rank != 0:
            keeper.call("claim", **claim)
        self._saver = Saver(self._settings, ranks, keeper, claim["generation"])
        steps.counter.defer_to_commits()

    def _candidates(self) -> Iterator[Saved]:
        """What every rank can open, newest first. It raises if there was something, and none of it could be loaded."""
        self._problems: list[str] = []
        names: list[CheckpointName | None] = [*self._names]
        if self._keeper is not None and self._settings.shards:
            names.insert(0, None)
        for name in names:
            saved, error = None, None
            try:
                if name is None:
                    assert self._keeper is not None
                    source: Any = Snapshot(self._keeper, self._settings.shards)
                else:
                    source = self._checkpoints.open(name)
                saved = Saved(source, self._ranks.rank, self._ranks.size)
            except Exception as failure:  # a damaged pickle can raise anything
                error = failure
            description = "the snapshot in memory" if name is None else str(self._checkpoints.path / str(name))
            if self._has_failed(description, error):
                continue
            assert saved is not None
            if name is not None or not self._names or saved.source.name >= self._names[0]:
                yield saved
        if self._problems:
            raise OSError(f"nothing in {self._checkpoints.path} can be loaded; {_START_OVER}. {self._problems[0]}")

    def _has_failed(self, description: str, own_error: Exception | None) -> bool:
        error = self._ranks.first_error(own_error)
        if not error:
            return False
        if self._ranks.max([isinstance(own_error, MismatchError)])[0]:
            raise ValueError(f"cannot resume from {description}: {error}; {_START_OVER}") from own_error
        self._problems.append(f"{description} cannot be read: {error}")
        if self._ranks.rank == 0:
            notify(f"warning: {self._problems[-1]}")
        return True

    def _load(self, saved: Saved) -> bool:
        assert self._saver is not None
        error: Exception | None = None
        began_at = time.monotonic()
        try:
            with torch.no_grad():
                self._objects.load(saved.skeleton, saved.fill)
        except OSError as failure:
            error = failure
        except (ValueError, RuntimeError, KeyError) as failure:
            error = MismatchError(str(failure))
        if self._has_failed(saved.source.description, error):
            return False
        self._objects.finish_loading(saved.skeleton)
        if not saved.is_new_rank:
            contents.set_random_state(saved.skeleton["random"])
        self._step = saved.source.name.step
        self._saver.note_restore(time.monotonic() - began_at)
        self._saver.checkpointed_at = saved.manifest["checkpointed_at"]  # a restart does not reset the timer
        if self._keeper is not None:
            self._keeper.call("release_shards")
        if not isinstance(saved.source, Snapshot):
            self._checkpoint_step = self._step
            self._tell_of_resume(saved)
        return True

    def _tell_of_resume(self, saved: Saved) -> None:
        if self._ranks.rank != 0:
            return
        notice = f"resuming from {saved.source.description}"
        if (before := saved.manifest["arguments"]) != sys.argv[1:]:
            notice = f"warning: {notice}, which was saved with other arguments ({shlex.join(before)}); {_START_OVER}"
        elif (before := saved.skeleton["optimizers"]) != self._objects.describe_optimizers():
            settings = ", ".join(settings for _, settings in before.values())
            notice = f"warning: {notice}, whose optimizer's settings replace the script's: {settings}; {_START_OVER}"
        notify(notice)


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
