"""A table of paths and captions, as Open-Sora or a spreadsheet writes it."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from .. import media
from ..errors import BadFile
from ..files import read_text

SUFFIXES = media.VIDEO_SUFFIXES | media.IMAGE_SUFFIXES | {".gif"}
PATH_COLUMNS = ("path", "video", "file", "filename", "file_name", "video_path")
CAPTION_COLUMNS = ("text", "caption", "prompt")
MAX_TITLE_LINES = 20


class Layout(NamedTuple):
    delimiter: str
    first_row: int  # the index of its line
    path: int  # the index of its column
    caption: int
    width: int


def _is_path(cell: str) -> bool:
    return os.path.splitext(cell.strip(' "\n'))[1].lower() in SUFFIXES


def _layout(path: str, lines: list[str]) -> Layout:
    """From the first line that is a header or a row. What stands above it is a title."""
    for (index, line), delimiter in itertools.product(enumerate(lines[:MAX_TITLE_LINES]), "\t,;"):
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip().lower() for cell in row]
        paths = [cells.index(name) for name in PATH_COLUMNS if name in cells]
        captions = [cells.index(name) for name in CAPTION_COLUMNS if name in cells]
        if len(cells) > 1 and _is_path(cells[0]):
            layout = Layout(delimiter, index, 0, 1, 2)
        elif paths and captions:
            layout = Layout(delimiter, index + 1, paths[0], captions[0], len(cells))
        else:
            continue
        if not any(_is_path(cell) for title in lines[:index] for cell in re.split("[\t,;]", title)):
            return layout
    raise BadFile(path, "must start with a file and its caption, or a header such as path,text")


def _names_a_file(line: str, layout: Layout) -> bool:
    cells = line.split(layout.delimiter)
    return len(cells) > 1 and any(map(_is_path, cells))


def _records(lines: list[str], layout: Layout) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's line number, and its cells or what is wrong with it."""
    at = layout.first_row
    while at < len(lines):
        rest = (lines[index] for index in range(at, len(lines)))
        reader = csv.reader(rest, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
        record: list[str] | str
        try:
            record = next(reader)
        except csv.Error:
            record = "a quote does not enclose a whole cell; quote the cell, and double its quotes"
        span = reader.line_num
        if span > 1 and sum(_names_a_file(line, layout) for line in lines[at : at + span]) > 1:
            record = "a quote is not closed"
        if isinstance(record, str) and layout.delimiter == "\t":  # such tables need no quoting
            record = lines[at].split("\t")
            span = 1
        yield at + 1, record
        at += span


def read_captions(path: str, root: str = "") -> list[tuple[str, str]]:
    """Each row's file and caption. Relative paths start at `root`, or else beside the table."""
    lines = io.StringIO(read_text(path)).readlines()
    layout = _layout(path, lines)
    rows = []
    for line, record in _records(lines, layout):
        if isinstance(record, str):
            raise BadFile(path, f"line {line}: {record}")
        cells = [" ".join(cell.split()) for cell in record] + [""] * layout.width
        if not any(cells):
            continue
        if any(cells[layout.width :]):
            advice = f"quote a caption that holds {layout.delimiter!r}"
            raise BadFile(path, f"line {line}: more than {layout.width} cells; {advice}")
        if not cells[layout.path] or not cells[layout.caption]:
            raise BadFile(path, f"line {line}: a path and a caption are both needed")
        name = record[layout.path].strip().replace("\\", "/")
        rows.append((os.path.join(root or os.path.dirname(path), name), cells[layout.caption]))
    if not rows:
        raise BadFile(path, "has a header and no rows")
    return rows
