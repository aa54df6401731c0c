"""Decides which rank writes which tensor and where, in the file format of torch.distributed.checkpoint.

That format is a file of `torch.save` records for each rank, and `.metadata`, which says where each record is.
"""

import collections
import dataclasses
import math
import pickle
import zlib
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.utils import find_state_dict_object

from tlcoord._state.contents import Contents, is_distributed, memory_of
from tlcoord._state.ranks import Ranks
from tlcoord._state.records import form_of, frame_of, record_of

_ALIGNMENT = 64
_SAMPLES = 16


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def rank_of(file: str) -> int:
    return int(file.split("_")[2])


def own_key(key: str, rank: int) -> str:
    """For a plain tensor that differs between ranks, as where a program shards its model by hand."""
    return f"tlcoord.rank_{rank}.{key}"


def _checksum(tensor: Any) -> int:
    tensor = tensor.cpu().contiguous()
    return zlib.crc32(memory_of(tensor))


def _sample_checksums(tensors: dict[str, Any]) -> dict[str, int]:
    """Of a few elements of each, with one wait for each device."""
    samples: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for key, tensor in tensors.items():
        sample = tensor.reshape(-1)[:: max(1, tensor.numel() // _SAMPLES) | 1]
        samples[tensor.device][key] = sample.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    checksums = {}
    for on_device in samples.values():
        content = bytes(torch.cat(list(on_device.values())).tolist())
        offset = 0
        for key, sample in on_device.items():
            checksums[key] = zlib.crc32(content[offset : offset + len(sample)], tensors[key].numel() & 0xFFFFFFFF)
            offset += len(sample)
    return checksums


@dataclasses.dataclass
class _Piece:
    """A tensor, a rank's shard of one, or another value."""

    key: str
    index: Any
    tensor: Any  # its TensorWriteData, or None
    head_bytes: int
    data_bytes: int  # with the record's tail
    checksum: int | None = None  # of a plain tensor that should be the same on all ranks
    is_in_skeleton: bool = False


@dataclasses.dataclass
class _Share:
    """One rank's part of a layout."""

    offsets: dict[int, int] = dataclasses.field(default_factory=dict)  # of the pieces that it writes, by their number
    size: int = 0
    # The ranks' checksums of a replicated tensor, times these, add up to zero for as long as they are equal.
    weights: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, number: int, piece: _Piece) -> int:
        offset = self.size + -(self.size + piece.head_bytes) % _ALIGNMENT
        self.offsets[number] = offset
        self.size = offset + piece.head_bytes + piece.data_bytes
        return offset


class Prepared:
    """What a layout needs to know of one save."""

    def __init__(self, contents: Contents, ranks: Ranks) -> None:
        self.contents = contents
        self.values = {key: record_of(each) for key, each in contents.values.items()} if ranks.rank == 0 else {}
        plain = {
            key: tensor
            for key, tensor in contents.tensors.items()
            if not is_distributed(tensor) and key not in contents.in_skeleton
        }
        self.checksums: dict[str, int] = {}
        if ranks.size > 1:
            # Weights that differ do so throughout. A buffer may differ in one element.
            whole = {key: _checksum(plain.pop(key)) for key in contents.may_differ & plain.keys()}
            self.checksums = whole | _sample_checksums(plain)
        self.signature = (
            [
                (key, each.shape, each.dtype, getattr(each, "placements", None))
                for key, each in contents.tensors.items()
            ],
            [(key, len(record)) for key, record in self.values.items()],
            contents.aliases,
        )

    def pieces(self) -> list[_Piece]:
        pieces = []
        for item in create_default_local_save_plan(self.contents.tensors, False).items:
            key, data = item.index.fqn, item.tensor_data
            head, tail = frame_of(tuple(data.chunk.sizes), data.properties.dtype)
            size = math.prod(data.chunk.sizes) * data.properties.dtype.itemsize + len(tail)
            is_in_skeleton = key in self.contents.in_skeleton
            pieces.append(_Piece(key, item.index, data, len(head), size, self.checksums.get(key), is_in_skeleton))
        for key, record in self.values.items():
            pieces.append(_Piece(key, metadata.MetadataIndex(key), None, 0, len(record)))
        return pieces


class _Planner:
    """On rank 0: deals out the pieces that several ranks have, and describes the result."""

    def __init__(self, pieces_by_rank: list[list[_Piece]]) -> None:
        self.shares = [_Share() for _ in pieces_by_rank]
        self.metadata = metadata.Metadata({}, planner_data={}, storage_data={})
        self.head_bytes: dict[str, int] = {}
        holders: dict[Any, list[tuple[int, int, _Piece]]] = collections.defaultdict(list)
        for rank, pieces in enumerate(pieces_by_rank):
            for number, piece in enumerate(pieces):
                holders[piece.index].append((rank, number, piece))
        for copies in sorted(holders.values(), key=lambda copies: (len(copies), -copies[0][2].data_bytes)):
            self._deal(copies)

    def _deal(self, copies: list[tuple[int, int, _Piece]]) -> None:
        first = copies[0][2]
        if len({piece.checksum for _, _, piece in copies}) > 1:
            for rank, number, piece in copies:
                self._place(rank, number, piece, own_key(piece.key, rank))
            return
        writer = copies[0] if first.is_in_skeleton else min(copies, key=lambda copy: self.shares[copy[0]].size)
        self._place(*writer, first.key)
        if first.checksum is not None:
            for rank, _, _ in copies:
                self.shares[rank].weights[first.key] = 1 - len(copies) if rank == writer[0] else 1

    def _place(self, rank: int, number: int, piece: _Piece, key: str) -> None:
        offset = self.shares[rank].add(number, piece)
        index = metadata.MetadataIndex(key, piece.index.offset)
        size = piece.head_bytes + piece.data_bytes
        self.metadata.storage_data[index] = filesystem._StorageInfo(data_file(rank), offset, size)
        if piece.tensor is None:
            self.metadata.state_dict_metadata[key] = metadata.BytesStorageMetadata()
            return
        self.head_bytes[form_of(piece.tensor.chunk.sizes, piece.tensor.properties.dtype)] = piece.head_bytes
        entry = metadata.TensorStorageMetadata(piece.tensor.properties, piece.tensor.size, [])
        self.metadata.state_dict_metadata.setdefault(key, entry).chunks.append(piece.tensor.chunk)

    def describe(self, aliases: dict[str, str], paths: dict[str, Any]) -> bytes:
        entries, places = self.metadata.state_dict_metadata, self.metadata.storage_data
        for alias, key in aliases.items():
            if key in entries and alias not in entries:
                entries[alias] = entries[key]
                offsets = entries[key].chunks[0].offsets
                places[metadata.MetadataIndex(alias, offsets)] = places[metadata.MetadataIndex(key, offsets)]
        self.metadata.planner_data = {key: paths.get(key, (key,)) for key in entries}
        return pickle.dumps(self.metadata)


class Layout:
    """All ranks make it together."""

    def __init__(self, prepared: Prepared, ranks: Ranks) -> None:
        self._signature = prepared.signature
        self._pieces = prepared.pieces()
        self.metadata = b""  # on rank 0
        self.head_bytes: dict[str, int] = {}  # likewise: where a tensor's bytes begin in its record, by its form
        shares = []
        if everything := ranks.gather((self._pieces, prepared.contents.aliases, prepared.contents.paths)):
            planner = _Planner([pieces for pieces, _, _ in everything])
            aliases = {alias: key for _, each, _ in everything for alias, key in each.items()}
            self.metadata = planner.describe(
                aliases, {key: path for _, _, each in everything for key, path in each.items()}
            )
            shares, self.head_bytes = planner.shares, planner.head_bytes
        self._share: _Share = ranks.scatter(shares)
        self.size = self._share.size

    def still_fits(self, prepared: Prepared, ranks: Ranks) -> bool:
        """All ranks must call it."""
        has_changed = prepared.signature != self._signature
        balance = sum(weight * prepared.checksums.get(key, 0) for key, weight in self._share.weights.items())
        return ranks.sum([has_changed, balance]) == [0, 0]

    def write(self, prepared: Prepared, memory: memoryview) -> None:
        for number, offset in self._share.offsets.items():
            piece = self._pieces[number]
            if piece.tensor is None:
                memory[offset : offset + piece.data_bytes] = prepared.values[piece.key]
                continue
            tensor = find_state_dict_object(prepared.contents.tensors, piece.index)
            begin = offset + piece.head_bytes
            head, tail = frame_of(tuple(tensor.shape), tensor.dtype)
            memory[offset:begin] = head
            memory[begin + tensor.nbytes : begin + piece.data_bytes] = tail
            if tensor.numel() > 0:
                target = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=begin)
                target.view(tensor.shape).copy_(tensor)
