import csv
import io

import pytest

from lib.datasets.captions import read_captions
from lib.errors import BadFile

ROWS = [("clips/a 1.MP4", 'a dog, "Rex"; runs'), ("видео.png", "010")]


def saved(rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        saved(lineterminator="\n"),
        saved(lineterminator="\r").rstrip(),
        "\ufeffpath,text\r\n" + saved(),
        "Path;Caption\r\n" + saved(delimiter=";"),
        "sep=;\r\n" + saved(delimiter=";"),
        saved(delimiter="\t"),
        saved(quoting=csv.QUOTE_ALL),
        "\r\n" + saved([(*row, "") for row in ROWS]) + ",,\r\n\r\n",
        ",text,num_frames,path\n" + saved([(0, text, 9, path) for path, text in ROWS]),
        saved().replace("/", "\\").replace(",010", ", 010 ").replace("; ", ";\n"),
    ],
)
def test_ordinary_ways_of_saving_give_the_same_rows(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read_captions(f"{tmp_path}/a.csv") == [(f"{tmp_path}/{p}", text) for p, text in ROWS]
    assert read_captions(f"{tmp_path}/a.csv", "root")[0][0] == "root/clips/a 1.MP4"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.mp4,one\nb.mp4,a dog, running\n", "line 2: more than 2 cells"),
        (b'a.mp4,"one\nb.mp4,two\n', "line 2: unexpected end"),
        (b"a.mp4,one\nb.mp4\n", "line 2: a path and a caption"),
        (b"path,text\n", "no rows"),
        (b"", "must start with"),
        ("a.mp4,café".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(BadFile, match=f"a.csv: .*{message}"):
        read_captions(f"{tmp_path}/a.csv")
