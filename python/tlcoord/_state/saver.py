"""Takes snapshots, and turns them into checkpoints in the background."""

import concurrent.futures
import json
import pickle
import sys
import time
from typing import Any

import torch

from tlcoord._state.checkpoints import CheckpointFolder, CheckpointName
from tlcoord._state.contents import Contents
from tlcoord._state.keeper import Keeper, KeeperError, Settings, notify
from tlcoord._state.layout import Layout, Prepared, data_file
from tlcoord._state.ranks import Ranks
from tlcoord._state.saved import FORMAT_VERSION, MANIFEST_FILE, METADATA_FILE, skeleton_file
from tlcoord._state.shards import HEADER_BYTES, Slot

# `snapshot_every: auto` keeps the time that snapshots hold up training under this share. The copy to another node runs
# beside training, and counts for less.
_SHARE_OF_TIME = 0.02
_BACKGROUND_WEIGHT_ON_CPU = 0.2
_BACKGROUND_WEIGHT_ON_GPU = 0.05
_SNAPSHOT_TO_RESTORE_TIME = 0.1  # a rank writes only its share, and into memory that is there
_SPARE_BYTES = 1 << 16


def _finished(result: Any) -> concurrent.futures.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(result)
    return future


class Saver:
    def __init__(self, settings: Settings, ranks: Ranks, keeper: Keeper | None, generation: int) -> None:
        self.snapshot_step = 0  # of the newest that is whole and copied
        self.has_saved = False
        self.checkpointed_at = time.time()
        self.takes_snapshots = bool(settings.slots)
        self._settings = settings
        self._ranks = ranks
        self._keeper = keeper
        self._generation = generation
        self._checkpoints = CheckpointFolder(settings.output)
        # Two take turns, so that a half-written snapshot always has a whole one beside it.
        self._slots = [Slot(path) for path in settings.slots] or [Slot()]
        self._next_slot = 0
        self._reserved_bytes = 0
        self._layout: Layout | None = None
        # Python waits for both threads before it exits.
        self._publisher = concurrent.futures.ThreadPoolExecutor(1, "tlcoord-snapshot")
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "tlcoord-checkpoint")
        self._publishing = _finished(None)
        self._writing: concurrent.futures.Future[str] = _finished("")
        self._writing_from: Slot | None = None
        self._costs = [0.0, 0.0]
        self._copied_slots: set[int] = set()
        self._taken_at = time.monotonic()

    def is_snapshot_due(self) -> bool:
        if not self.takes_snapshots or not self._publishing.done():
            return False
        if self._writing_from is self._slots[self._next_slot] and not self._writing.done():
            return False
        # The lower of two, so that one hiccup does not put off the next by fifty times its length.
        return _SHARE_OF_TIME * (time.monotonic() - self._taken_at) >= min(self._costs)

    def note_restore(self, seconds: float) -> None:
        """What was restored is still there to go back to, so the first snapshot can wait its turn."""
        self._costs = [seconds * _SNAPSHOT_TO_RESTORE_TIME] * 2
        self._taken_at = time.monotonic()

    def is_writing(self) -> bool:
        """Raises if the output is no longer this attempt's."""
        if self._writing.done():
            self._writing.result()
        return not self._writing.done()

    def save(self, step: int, contents: Contents, began_at: float, to_disk: bool) -> None:
        """All ranks must call it. It returns once the tensors have been copied."""
        prepared = Prepared(contents, self._ranks)
        skeleton = pickle.dumps(contents.skeleton)
        cost = time.monotonic() - began_at
        # The collective that follows then shows that every rank has its other slot whole.
        self._publishing.result()
        if to_disk or self._writing_from is self._slots[self._next_slot]:
            self._writing.result()
        if self._layout is None or not self._layout.still_fits(prepared, self._ranks):
            self._layout = Layout(prepared, self._ranks)
        if to_disk:
            self.checkpointed_at = time.time()
        files = {skeleton_file(self._ranks.rank): skeleton}
        if self._ranks.rank == 0:
            files |= {METADATA_FILE: self._layout.metadata, MANIFEST_FILE: self._manifest(step, self._layout)}
        slot = self._open_slot(HEADER_BYTES + self._layout.size + sum(map(len, files.values())))
        if not (self.takes_snapshots or to_disk):
            return

        copying_at = time.monotonic()
        name = CheckpointName(self._generation, step)
        self._layout.write(prepared, slot.memory[HEADER_BYTES:])
        slot.seal(name, data_file(self._ranks.rank), self._layout.size, files)
        self._taken_at = time.monotonic()
        cost += self._taken_at - copying_at
        if self.takes_snapshots:
            self._publishing = self._publisher.submit(self._publish, self._next_slot, step, cost)
            self._next_slot = (self._next_slot + 1) % len(self._slots)
        if to_disk:
            self._writing_from = slot
            self._writing = self._writer.submit(self._write_checkpoint, name, slot)

    def finish(self) -> str:
        """All ranks must call it. Returns why the latest checkpoint has failed, or ""."""
        self._publishing.result()
        return str(self._ranks.broadcast(self._writing.result()))

    def _manifest(self, step: int, layout: Layout) -> bytes:
        manifest = {
            "version": FORMAT_VERSION,
            "step": step,
            "world_size": self._ranks.size,
            "arguments": sys.argv[1:],
            "checkpointed_at": self.checkpointed_at,
            "head_bytes": layout.head_bytes,
        }
        return json.dumps(manifest, indent=2).encode()

    def _open_slot(self, size: int) -> Slot:
        if self.takes_snapshots and self._keeper is not None:
            has_room = True
            if size > self._reserved_bytes:
                self._reserved_bytes = size + _SPARE_BYTES
                has_room = self._keeper.call("reserve", bytes=self._reserved_bytes)
            if self._ranks.max([not has_room])[0]:
                self._do_without_snapshots(has_room, size)
            else:
                self._keeper.call("label", slot=self._next_slot, step=0)
        slot = self._slots[self._next_slot]
        if size > len(slot.memory):
            slot.grow_to(max(size, self._reserved_bytes))
        return slot

    def _do_without_snapshots(self, has_room: bool, size: int) -> None:
        assert self._keeper is not None
        self._keeper.call("reserve", bytes=0)
        self.takes_snapshots = False
        self._slots, self._next_slot = [Slot()], 0
        if not has_room:
            notify(
                "warning: there are no snapshots, so a restart goes back to the newest checkpoint on disk: a rank "
                f"needs twice {size / 2**20:,.0f} MiB, and its worker's --snapshot-memory has no room for that"
            )

    def _publish(self, slot: int, step: int, cost: float) -> None:
        assert self._keeper is not None
        began_at = time.monotonic()
        self._keeper.call("label", slot=slot, step=step)
        weight = _BACKGROUND_WEIGHT_ON_GPU if torch.cuda.is_initialized() else _BACKGROUND_WEIGHT_ON_CPU
        # A slot's first copy also makes the other node allocate its memory, which says nothing of later ones.
        if slot in self._copied_slots:
            cost += weight * (time.monotonic() - began_at)
        self._copied_slots.add(slot)
        self._costs = [self._costs[1] or cost, cost]
        self.snapshot_step = step

    def _require_claim(self) -> None:
        if self._keeper is not None:
            self._keeper.call("require_claim")

    def _write_checkpoint(self, name: CheckpointName, slot: Slot) -> str:
        """Returns why it has failed, or "". Raises only if the output is no longer this attempt's."""
        error = ""
        try:
            self._require_claim()
            self._checkpoints.write(name, slot.files())
        except OSError as failure:
            error = str(failure)
        error = self._ranks.collect_outcomes(str(name), error)
        if self._ranks.rank != 0:
            return error
        try:
            self._require_claim()
            if not error:
                self._checkpoints.commit(name)
                self.has_saved = True
                self._checkpoints.prune(name, self._settings.keep_checkpoints)
                return ""
        except KeeperError:
            self._checkpoints.discard(name)
            raise
        except OSError as failure:
            error = str(failure)
        self._checkpoints.discard(name)
        notify(
            f"warning: a checkpoint could not be written to {self._checkpoints.path}: {error}".replace(str(name), "...")
        )
        return error
