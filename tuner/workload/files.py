"""Streams a workload file as rows, recognising its encoding and format from its content."""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tuner.errors import InputError
from tuner.workload.entries import BadRowError, EntryReader
from tuner.workload.layouts import Entries, find_header, json_entries, table_entries, text_entries
from tuner.workload.rows import Row

_HEAD_CHARACTERS = 1 << 16
_MOST_TITLE_LINES = 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_JSON_START = re.compile(r'\s*(\{\s*(["\'}]|\w+\s*:)|\[\s*(\{|\]\s*$|"(?:[^"\\]|\\.)*"\s*[,\]]))')
_FORMATS = "Use JSON Lines, a JSON array, CSV or plain text."


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    failed = cast(UnicodeDecodeError, error)
    return failed.object[failed.start : failed.end].decode("cp1252", "replace"), failed.end


codecs.register_error("tuner-cp1252", _as_windows_1252)


def read_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    """Raises InputError, naming the line of a bad row. Once exhausted, `notes` says what was left out."""
    reader, left_out, line = EntryReader(), Counter[str](), 1
    try:
        with ExitStack() as stack:
            for line, entry in _entries(_open(path, stack)):
                row = reader.row(line, entry)
                if isinstance(row, Row):
                    yield row
                else:
                    left_out[row] += 1
    except BadRowError as error:
        raise InputError(f"{path}:{error.line or line}: {error}") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read the workload file: {reason}.") from None
    notes += [f"{path.name}: left out {count:,} with {reason}." for reason, count in left_out.items()]


def _open(path: Path, stack: ExitStack) -> TextIO:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: workload.file must be a regular file.")
    raw: BinaryIO = stack.enter_context(path.open("rb"))
    if _peek(raw).startswith(b"\x1f\x8b"):
        raw = cast(BinaryIO, stack.enter_context(gzip.open(raw)))
    head = _peek(raw)
    if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: this is a spreadsheet, an archive or Parquet. {_FORMATS}")
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in head:
        if not re.match(rb"([\t-~]\0){2}|(\0[\t-~]){2}", head):
            raise InputError(f"{path}: this is not a text file. {_FORMATS}")
        encoding = "utf-16-le" if head[0] else "utf-16-be"
    errors = "tuner-cp1252" if encoding == "utf-8-sig" else "strict"
    return stack.enter_context(io.TextIOWrapper(raw, encoding, errors))


def _peek(raw: BinaryIO) -> bytes:
    head = raw.read(1024)
    raw.seek(0)
    return head


def _entries(file: TextIO) -> Entries:
    lines = file.read(_HEAD_CHARACTERS).split("\n")
    file.seek(0)

    def skip(count: int) -> TextIO:
        for _ in range(count):
            file.readline()
        return file

    filled = [(index, line) for index, line in enumerate(lines) if line.strip()][:_MOST_TITLE_LINES]
    for place, (index, line) in enumerate(filled):
        rest = "\n".join(lines[index:])
        # Below the first line, only rows to the end make JSON: a prompt may quote some.
        if _JSON_START.match(rest) and (not place or all(_is_json(own) for _, own in filled[place:])):
            for broken, title in filled[:place]:
                if '":' in title and not title.lstrip().startswith(("#", "//")):
                    raise BadRowError("this row is not valid JSON.", broken + 1)
            return json_entries(skip(index), index + 1)
        if header := find_header(line, first=not place):
            return table_entries(skip(index + 1), index + 2, *header)
    figures = [line for _, line in filled if re.fullmatch(r'[\d\s.:/T"+-]*\d"?([,;\t|]"?[\w .-]*"?)+', line)]
    if sum(bool(re.search(r'[,;\t|]\s*"?\d', line)) for line in figures) * 2 >= len(filled) > 0:
        raise BadRowError(
            "this looks like a trace, but no header names its columns. "
            "Start it with `timestamp,input_tokens,output_tokens`, or the like.",
            filled[0][0] + 1,
        )
    return text_entries(file)


def _is_json(line: str) -> bool:
    return line.lstrip().startswith(("{", "}", "[", "]", '"', "#", "//"))
