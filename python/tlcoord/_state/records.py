"""The bytes of `torch.save`, made so that saving a tensor is one copy.

A record is a zip archive with the tensor's bytes in its middle. What comes before and after them depends only on the
shape and the dtype, if their CRC is left out, as PyTorch allows. So that frame is made once, and reused.
"""

import functools
import io
import os
import struct
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

_VALUE_BLOCK_BYTES = 4096
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: the lengths of its name and its extra field


class Frame(NamedTuple):
    head: bytes
    tail: bytes


def form_of(shape: Sequence[int], dtype: Any) -> str:
    return f"{dtype}{list(shape)}"


@functools.cache
def frame_of(shape: tuple[int, ...], dtype: Any) -> Frame:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    with open(os.memfd_create("tlcoord-frame"), "w+b") as file:
        with torch.serialization.skip_data():  # which leaves a hole in the file
            torch.save(tensor, file)
        with zipfile.ZipFile(file) as archive:
            entry = next(each for each in archive.infolist() if each.filename.endswith("/data/0"))
        file.seek(entry.header_offset)
        begin = entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        file.seek(0)
        head = file.read(begin)
        file.seek(begin + tensor.nbytes)
        return Frame(head, file.read())


def record_of(value: Any) -> bytes:
    """For any other value. It is padded, so that a value whose length varies rarely needs a new layout."""
    record = io.BytesIO()
    torch.save(value, record)
    return record.getvalue() + bytes(-record.tell() % _VALUE_BLOCK_BYTES)
