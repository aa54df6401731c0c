"""A rank's shard of a snapshot: a header, and then the files that the rank adds to a checkpoint.

The header is JSON padded to 4 KiB. It has the step, the generation, and each file's first and last offset. So a
snapshot becomes a checkpoint by copying, which worker/engine/errand/save_program.cc does when no rank is left.
"""

import json
import mmap
import os
from typing import Any

from tlcoord._state.checkpoints import CheckpointName, read_fully
from tlcoord._state.keeper import Keeper

HEADER_BYTES = 4096


class Slot:
    """Memory for one shard. With a path it is the worker's, and outlives this process."""

    def __init__(self, path: str | None = None) -> None:
        self._file = os.open(path, os.O_RDWR) if path is not None else os.memfd_create("tlcoord-checkpoint")
        self._header: dict[str, Any] = {}
        self.memory = memoryview(b"")

    def grow_to(self, size: int) -> None:
        if size > len(self.memory):
            os.ftruncate(self._file, size)  # the memory may be an earlier attempt's, and larger
            self.memory = memoryview(mmap.mmap(self._file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE))

    def seal(self, name: CheckpointName, first_file: str, first_bytes: int, more_files: dict[str, bytes]) -> None:
        """The first file has already been written, just after the header."""
        end = HEADER_BYTES + first_bytes
        extents = {first_file: (HEADER_BYTES, end)}
        for file, content in more_files.items():
            extents[file] = (end, end + len(content))
            self.memory[end : end + len(content)] = content
            end += len(content)
        self._header = {"step": name.step, "generation": name.generation, "files": extents}
        self.memory[:HEADER_BYTES] = json.dumps(self._header).encode().ljust(HEADER_BYTES)

    def files(self) -> dict[str, memoryview]:
        return {file: self.memory[begin:end] for file, (begin, end) in self._header["files"].items()}


class Snapshot:
    """Reads the files of the snapshot to resume from, out of this node's memory or another's."""

    description = "a snapshot in memory"

    def __init__(self, keeper: Keeper, shards: list[dict[str, Any]]) -> None:
        self._keeper = keeper
        self._paths = {shard["rank"]: shard["path"] for shard in shards}
        self._headers: dict[int, dict[str, Any]] = {}
        self.name = CheckpointName(self._header_of(0)["generation"], self._header_of(0)["step"])

    def read(self, rank: int, file: str) -> bytes:
        begin, end = self._header_of(rank)["files"][file]
        content = bytearray(end - begin)
        self._read_shard(rank, begin, memoryview(content))
        return bytes(content)

    def read_into(self, rank: int, file: str, offset: int, target: memoryview) -> None:
        self._read_shard(rank, self._header_of(rank)["files"][file][0] + offset, target)

    def _header_of(self, rank: int) -> dict[str, Any]:
        if rank not in self._headers:
            text = bytearray(HEADER_BYTES)
            self._read_shard(rank, 0, memoryview(text))
            self._headers[rank] = json.loads(text)
        return self._headers[rank]

    def _read_shard(self, rank: int, offset: int, target: memoryview) -> None:
        if self._paths[rank]:
            read_fully(self._paths[rank], offset, target)
        else:
            self._keeper.read_shard(rank, offset, target)
