"""A CSV of paths and captions, as Open-Sora or a spreadsheet writes it."""

import csv
import io
import os
import re

from .. import media
from ..errors import BadFile
from ..files import read_text

SUFFIXES = media.VIDEO_SUFFIXES | media.IMAGE_SUFFIXES | {".gif"}
PATH_COLUMNS = ("path", "video", "file", "filename", "file_name", "video_path")
CAPTION_COLUMNS = ("text", "caption", "prompt")


def _columns(first_row: list[str]) -> tuple[int, int, bool] | None:
    """The columns of the path and the caption, and whether this row is a header."""
    cells = [cell.strip().lower() for cell in first_row]
    if len(cells) > 1 and os.path.splitext(cells[0])[1] in SUFFIXES:
        return 0, 1, False
    paths, captions = (
        [n for n in names if n in cells] for names in (PATH_COLUMNS, CAPTION_COLUMNS)
    )
    return (cells.index(paths[0]), cells.index(captions[0]), True) if paths and captions else None


def read_captions(path: str, root: str = "") -> list[tuple[str, str]]:
    """Each row's file and caption. Relative paths start at `root`, or else beside the CSV."""
    content = re.sub(r"\Asep=.\n", "\n", read_text(path))  # Excel's hint; the line numbers stay
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
        try:
            first = next((row for row in reader if "".join(row).strip()), [])
        except csv.Error:
            continue
        if columns := _columns(first):
            break
    else:
        raise BadFile(path, "must start with a file and its caption, or a header such as path,text")
    path_column, caption_column, has_header = columns
    width = len(first) if has_header else 2
    folder = root or os.path.dirname(path)

    reader = csv.reader(
        io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    try:
        for row in reader:
            cells = [" ".join(cell.split()) for cell in row] + [""] * width
            if not any(cells):
                continue
            if any(cells[width:]):
                raise csv.Error(
                    f"more than {width} cells; quote a caption that holds {delimiter!r}"
                )
            if not cells[path_column] or not cells[caption_column]:
                raise csv.Error("a path and a caption are both needed")
            name = row[path_column].strip().replace("\\", "/")
            rows.append((os.path.join(folder, name), cells[caption_column]))
    except csv.Error as error:
        raise BadFile(path, f"line {reader.line_num}: {error}") from None
    if len(rows) == has_header:
        raise BadFile(path, "has a header and no rows")
    return rows[has_header:]
