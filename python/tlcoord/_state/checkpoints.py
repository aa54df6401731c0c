"""The checkpoints of an output folder. Their names and drafts follow common/weights/checkpoint_folder.h."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"step-(\d{8,})-gen-(\d+)(\.partial)?")


class CheckpointName(NamedTuple):
    """A later generation is newer whatever its step, since it continues the best that came before it."""

    generation: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:08}-gen-{self.generation}"


def read_fully(path: str | Path, offset: int, target: memoryview) -> None:
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while target:
            count = file.readinto(target)
            if not count:
                raise OSError(f"{path} is cut short")
            target = target[count:]


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Checkpoint:
    """Reads one, with the methods of shards.Snapshot."""

    def __init__(self, path: Path, name: CheckpointName) -> None:
        self.name = name
        self.description = str(path)
        self._path = path

    def read(self, _rank: int, file: str) -> bytes:
        return (self._path / file).read_bytes()

    def read_into(self, _rank: int, file: str, offset: int, target: memoryview) -> None:
        read_fully(self._path / file, offset, target)


class CheckpointFolder:
    def __init__(self, output: str) -> None:
        self.path = Path(output) / "checkpoints"

    def names(self) -> list[CheckpointName]:
        """Newest first. A checkpoint is committed once it has no draft beside it."""
        return sorted(self._list(are_drafts=False) - self._list(are_drafts=True), reverse=True)

    def open(self, name: CheckpointName) -> Checkpoint:
        return Checkpoint(self.path / str(name), name)

    def write(self, name: CheckpointName, files: dict[str, memoryview]) -> None:
        """Adds one rank's files to the draft."""
        self._draft(name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            with open(self._draft(name) / file, "wb") as target:
                target.write(content)
                target.flush()
                os.fsync(target.fileno())

    def commit(self, name: CheckpointName) -> None:
        draft, final = self._draft(name), self.path / str(name)
        _sync(draft)
        try:
            draft.rename(final)
        except OSError:  # storage such as gcsfuse can only rename files
            final.mkdir(exist_ok=True)
            for file in draft.iterdir():
                file.rename(final / file.name)
            draft.rmdir()
        _sync(self.path)

    def discard(self, name: CheckpointName) -> None:
        """The draft goes last, so that a kill on the way leaves no checkpoint with holes."""
        with contextlib.suppress(OSError):  # the next pruning tries again
            if (self.path / str(name)).exists():
                self._draft(name).mkdir(exist_ok=True)
                shutil.rmtree(self.path / str(name))
            shutil.rmtree(self._draft(name))

    def prune(self, newest: CheckpointName, keep: int) -> None:
        older = [name for name in self.names() if name <= newest][keep:]
        for name in older + [draft for draft in self._list(are_drafts=True) if draft < newest]:
            self.discard(name)

    def _draft(self, name: CheckpointName) -> Path:
        return self.path / f"{name}.partial"

    def _list(self, are_drafts: bool) -> set[CheckpointName]:
        matches = map(_NAME.fullmatch, os.listdir(self.path) if self.path.exists() else ())
        return {CheckpointName(int(each[2]), int(each[1])) for each in matches if each and bool(each[3]) == are_drafts}
