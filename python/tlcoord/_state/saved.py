"""Reads a snapshot or a checkpoint into the tensors of a program, which may be sharded differently now."""

import ctypes
import json
import math
import mmap
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import metadata, planner_helpers
from torch.distributed.checkpoint.utils import find_state_dict_object

from tlcoord._state.checkpoints import Checkpoint
from tlcoord._state.contents import is_distributed, memory_of
from tlcoord._state.layout import own_key, rank_of
from tlcoord._state.records import form_of
from tlcoord._state.shards import Snapshot

FORMAT_VERSION = 1
MANIFEST_FILE = "tlcoord.json"
METADATA_FILE = ".metadata"
_HUGE_PAGE_BYTES = 2 << 20
_LIBC = ctypes.CDLL(None)


def skeleton_file(rank: int) -> str:
    return f"rank-{rank}.pickle"


def _use_huge_pages(tensor: Any) -> None:
    """Faulting in new memory takes longer than copying into it, and much less in pages of 2 MiB."""
    if tensor.nbytes >= _HUGE_PAGE_BYTES:
        begin = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = tensor.data_ptr() + tensor.nbytes - begin
        _LIBC.madvise(ctypes.c_void_p(begin), ctypes.c_size_t(length - length % mmap.PAGESIZE), mmap.MADV_HUGEPAGE)


class MismatchError(ValueError):
    """What was saved is whole, and does not fit the program. An older checkpoint would not either."""


class Saved:
    def __init__(self, source: Snapshot | Checkpoint, rank: int, world_size: int) -> None:
        self.source = source
        self.manifest = json.loads(source.read(0, MANIFEST_FILE))
        if self.manifest["version"] > FORMAT_VERSION:
            raise MismatchError("a later release of tlcoord wrote it; upgrade")
        self._metadata = pickle.loads(source.read(0, METADATA_FILE))
        self._rank = rank
        self._is_resized = world_size != self.manifest["world_size"]
        # A rank that a resize has added takes another's, and keeps the random state that its script gave it.
        self.is_new_rank = rank >= self.manifest["world_size"]
        writer = rank % self.manifest["world_size"]
        self.skeleton = pickle.loads(source.read(writer, skeleton_file(writer)))
        self._filled: set[tuple[int, int]] = set()

    def fill(self, key: str, like: Any, must_be_new: bool) -> Any:
        """See contents.Objects.load."""
        entries = self._metadata.state_dict_metadata
        if key not in entries:
            if self._is_resized:
                raise MismatchError(
                    f"{key} differs between ranks and is no DTensor, so it takes "
                    f"{self.manifest['world_size']} ranks to load it"
                )
            if own_key(key, self._rank) not in entries and not must_be_new:
                return like  # tied to a tensor that differs between ranks, which is loaded under its first name
            key = own_key(key, self._rank)
        entry = entries[key]
        fits = like is not None and like.shape == entry.size
        if must_be_new and fits:
            target = torch.empty_like(like.detach(), dtype=entry.properties.dtype)
        elif must_be_new:
            target = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        elif fits:
            target = like
        else:
            raise MismatchError(f"its {key} has the shape {list(entry.size)}, and the program's has {list(like.shape)}")
        if must_be_new and target.is_cpu and not is_distributed(target):
            _use_huge_pages(target)
        if not must_be_new and not is_distributed(target):
            identity = (target.data_ptr(), id(entry))
            if identity in self._filled:  # a tied weight
                return target
            self._filled.add(identity)
        if (
            not is_distributed(target)
            or not hasattr(target, "device_mesh")
            or target.device_mesh.get_coordinate() is not None
        ):
            for item in planner_helpers._create_read_items(key, entry, target):
                self._read(item, entry, find_state_dict_object({key: target}, item.dest_index))
        return target

    def _read(self, item: Any, entry: Any, shard: Any) -> None:
        for axis, (begin, length) in enumerate(zip(item.dest_offsets, item.lengths, strict=True)):
            shard = shard.narrow(axis, begin, length)
        if shard.numel() == 0:
            return
        chunk = entry.chunks[item.storage_index.index]
        place = self._metadata.storage_data[metadata.MetadataIndex(item.storage_index.fqn, chunk.offsets)]
        dtype = entry.properties.dtype
        # Whole rows of the saved chunk are read, straight into the target where that has their form.
        rows = [*item.lengths[:1], *chunk.sizes[1:]]
        first_row = item.storage_offsets[0] if rows else 0
        begin = place.offset + self.manifest["head_bytes"][form_of(chunk.sizes, dtype)]
        offset = begin + first_row * math.prod(rows[1:]) * dtype.itemsize
        is_direct = shard.is_cpu and shard.is_contiguous() and shard.dtype == dtype and list(shard.shape) == rows
        buffer = shard if is_direct else torch.empty(rows, dtype=dtype, device="cpu")
        self.source.read_into(rank_of(place.relative_path), place.relative_path, offset, memory_of(buffer))
        if not is_direct:
            for axis in range(1, len(rows)):
                buffer = buffer.narrow(axis, item.storage_offsets[axis], item.lengths[axis])
            shard.copy_(buffer)
