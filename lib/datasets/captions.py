"""Clips and their captions: from a CSV, from JSON lines, or from a text file beside each clip."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import media
from ..distributed import print0
from ..errors import BadFile, require
from ..files import read_text
from .splits import search_folders

SUFFIXES = media.VIDEO_SUFFIXES | media.IMAGE_SUFFIXES | {".gif"}
PATH_COLUMNS = ("path", "video", "file", "filename", "file_name", "video_path", "image_path")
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


def _csv_rows(path: str, lines: list[str]) -> Iterator[tuple[int, str, str]]:
    """Each row's line number, file and caption."""
    layout = _layout(path, lines)
    for line, record in _records(lines, layout):
        if isinstance(record, str):
            raise BadFile(path, f"line {line}: {record}")
        cells = [cell.strip() for cell in record] + [""] * layout.width
        if any(cells[layout.width :]):
            advice = f"quote a caption that holds {layout.delimiter!r}"
            raise BadFile(path, f"line {line}: more than {layout.width} cells; {advice}")
        if any(cells):
            yield line, cells[layout.path], cells[layout.caption]


def _json_rows(path: str, lines: list[str]) -> Iterator[tuple[int, str, str]]:
    for line, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except json.JSONDecodeError as error:
            raise BadFile(path, f"line {line}: is not JSON ({error.msg})") from None
        items = record.items() if isinstance(record, dict) else ()
        cells = {key.lower(): value for key, value in items if isinstance(value, str)}
        names = [cells[key] for key in PATH_COLUMNS if key in cells]
        captions = [cells[key] for key in CAPTION_COLUMNS if key in cells]
        if not names or not captions:
            raise BadFile(path, f'line {line}: must be like {{"path": "a.mp4", "text": "a cat"}}')
        yield line, names[0].strip(), captions[0].strip()


def read_captions(path: str, root: str = "") -> list[tuple[str, str]]:
    """Each row's file and caption. Relative paths start at `root`, or else beside the table."""
    text = read_text(path)
    read_rows = _json_rows if text.lstrip().startswith("{") else _csv_rows
    rows = []
    for line, name, caption in read_rows(path, io.StringIO(text).readlines()):
        if not name or not caption:
            raise BadFile(path, f"line {line}: a path and a caption are both needed")
        file = os.path.join(root or os.path.dirname(path), name.replace("\\", "/"))
        rows.append((file, " ".join(caption.split())))
    if not rows:
        raise BadFile(path, "has a header and no rows")
    return rows


def _caption_beside(path: str) -> str:
    """Empty if there is none."""
    for stem, suffix in itertools.product((path, os.path.splitext(path)[0]), (".txt", ".TXT")):
        if os.path.isfile(stem + suffix):
            return " ".join(read_text(stem + suffix).split())
    return ""


def _read_folder(folder: str, root: str) -> list[tuple[str, str]]:
    captions = {path: _caption_beside(path) for path in search_folders([folder], SUFFIXES)}
    bare = [path for path in captions if not captions[path]]
    if len(bare) == len(captions):
        tables = sorted(Path(folder).glob("[!.]*.jsonl"))
        require(tables, f"{folder} has no captions: put a.txt beside a.mp4, or add a .jsonl file")
        return [row for table in tables for row in read_captions(str(table), root)]
    if bare:
        print0(f"Leaving out {len(bare)} files with no caption in a .txt, such as {bare[0]}")
    return [(path, caption) for path, caption in captions.items() if caption]


def find_captions(sources: Sequence[str], root: str = "") -> list[tuple[str, str]]:
    """The files and captions of these tables and folders."""
    rows = []
    for source in sources:
        require(os.path.exists(source), f"{source} does not exist")
        rows += _read_folder(source, root) if os.path.isdir(source) else read_captions(source, root)
    return rows
