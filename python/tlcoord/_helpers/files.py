"""Reads a compressed file, a CSV file or a Parquet file for common/data/file_stream.cc.

Each answer has the bytes of the file that are done, in eight bytes, and then the next piece of text. A table becomes
JSONL, in which a row has the line that it has in a CSV file, or its own number in a Parquet file.
"""

import csv
import io
import itertools
import json
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

from tlcoord._helpers import channel
from tlcoord._helpers.channel import Failure, Refusal
from tlcoord._helpers.chat_rows import LISTS_OF_TURNS

_PIECE_BYTES = 1 << 18
_MOST_ROW_BYTES = 64 << 20
_PARQUET_BATCH_ROWS = 64

_MAIN_COLUMNS = ("text", "prompt", "instruction", "tokens", *LISTS_OF_TURNS)
_TEXT_COLUMNS = ("text", "prompt", "completion", "instruction", "input", "output")  # an empty cell is an empty text
_COLUMNS = {*_MAIN_COLUMNS, *_TEXT_COLUMNS, "system", "history", "tools", "documents", "chat_template_kwargs"}


def main(request: dict[str, Any]) -> None:
    path = os.fsdecode(bytes(request["path"]))
    try:
        with open(path, "rb") as file:
            if request["table"] == "parquet":
                _send_lines(_parquet_lines(path, file))
                return
            stream = _decompressed(file, request["compression"]) if request["compression"] else file
            if request["table"] == "csv":
                _send_lines((file.tell(), line) for line in _csv_lines(path, stream))
            else:
                while piece := stream.read(_PIECE_BYTES):
                    _send(file.tell(), piece)
    except OSError as error:
        if error.errno is not None:
            raise Failure(f"cannot read {path}: {error.strerror}") from None
        raise _damaged(path, error) from None  # pyarrow's own errors have no number


def _damaged(path: str, error: Exception) -> Refusal:
    return Refusal(f"{path} is damaged or incomplete; copy it again. {' '.join(str(error).split())[:300]}")


def _decompressed(file: IO[bytes], compression: str) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, compression))


def _send(done: int, text: bytes) -> None:
    for begin in range(0, len(text), _PIECE_BYTES):
        channel.send(struct.pack("=q", done) + text[begin : begin + _PIECE_BYTES])


def _send_lines(lines: Iterator[tuple[int, str]]) -> None:
    waiting = bytearray()
    done = 0
    for done, line in lines:
        waiting += line.encode(errors="surrogateescape")  # the reader refuses bytes that are not UTF-8, by line
        if len(waiting) >= _PIECE_BYTES:
            _send(done, bytes(waiting))
            waiting.clear()
    _send(done, bytes(waiting))


def _json_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def _known_columns(place: str, names: list[str]) -> dict[str, int]:
    """Each column that tlcoord reads, with its position."""
    plain = [name.strip().lower() for name in names]
    if not set(plain) & set(_MAIN_COLUMNS):
        found = ", ".join(f"'{name}'" for name in names)[:200] or "none"
        raise Refusal(
            f"{place}: the columns must include 'messages', or 'text', or 'prompt' and 'completion', or "
            f"'instruction' and 'output'; the header has {found}"
        )
    for name in sorted(_COLUMNS):
        if plain.count(name) > 1:
            raise Refusal(f"{place}: there are two columns named '{name}'; remove or rename one")
    return {name: index for index, name in enumerate(plain) if name in _COLUMNS}


def _text_lines(path: str, stream: IO[bytes]) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="")
    for number, line in enumerate(iter(lambda: text.readline(_MOST_ROW_BYTES), ""), 1):
        if len(line) == _MOST_ROW_BYTES:
            raise Refusal(f"{path}:{number}: this line is over 64 MiB long")
        yield line
    text.detach()  # the caller closes the file


def _delimiter_of(path: str, header: str) -> str:
    def known(delimiter: str) -> int:
        return sum(name.strip().strip('"').lower() in _COLUMNS for name in header.split(delimiter))

    return max("\t,;|" if ".tsv" in os.path.basename(path).lower() else ",;\t|", key=known)


def _csv_lines(path: str, stream: IO[bytes]) -> Iterator[str]:
    csv.field_size_limit(_MOST_ROW_BYTES)
    lines = _text_lines(path, stream)
    # Blank lines may come before the header, and so may the line in which Excel names the delimiter.
    header_line, header = next(
        ((n, x) for n, x in enumerate(lines, 1) if x.strip(" \r\n,;\t") and x[:4] != "sep="), (0, "")
    )
    if not header:
        return
    delimiter = _delimiter_of(path, header)
    # A space after each of the header's delimiters shows that such spaces are only for the eye.
    is_spaced = 0 < header.count(delimiter) == header.count(delimiter + " ")
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = header_line  # on which the next row starts
    written = 0
    try:
        names = next(reader)
        columns = _known_columns(f"{path}:{header_line}", names)
        width = max(index for index, name in enumerate(names, 1) if name.strip())
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield "\n" * (line - 1 - written) + _json_line(_csv_row(f"{path}:{line}", cells, width, columns))
                written = line
            line = header_line + reader.line_num
    except csv.Error as error:
        raise Refusal(
            f'{path}:{line}: this row is not valid CSV: {error}; close each quoted cell, and double a " within it'
        ) from None


def _csv_row(place: str, cells: list[str], width: int, columns: dict[str, int]) -> dict[str, str]:
    if len(cells) < width or any(cells[width:]):
        raise Refusal(
            f"{place}: the header has {width} cells, and this row has {len(cells)}; put quotes around a cell that "
            "holds the delimiter or a line break"
        )
    return {name: cells[index] for name, index in columns.items() if cells[index] or name in _TEXT_COLUMNS}


def _without_nulls(value: Any) -> Any:
    """A Parquet struct has the fields of all rows, so a null is a field that this row lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _parquet_lines(path: str, file: IO[bytes]) -> Iterator[tuple[int, str]]:
    import pyarrow
    import pyarrow.parquet

    size = os.fstat(file.fileno()).st_size
    done = 0
    try:
        # With a buffer, pyarrow reads a page at a time, and not a whole row group.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = {name: names[index] for name, index in _known_columns(path, names).items()}
        for batch in table.iter_batches(_PARQUET_BATCH_ROWS, columns=list(columns.values()), use_threads=False):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                done += 1
                known = {name: row[stated] for name, stated in columns.items()}
                yield size * done // max(done, table.metadata.num_rows), _json_line(_without_nulls(known))
    except (pyarrow.ArrowException, UnicodeDecodeError, KeyError) as error:
        raise _damaged(f"{path}, after row {done}," if done else path, error) from None
