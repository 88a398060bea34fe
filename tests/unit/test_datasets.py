import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from lib import manifest
from lib.datasets.base import FileDataset, ResumableBatchSampler
from lib.datasets.splits import list_split
from lib.errors import BadFile, UserError
from lib.files import find_files, read_file_list
from lib.schemas.common import DataConfig


def steps(count, ranks, batch, accumulation, start):
    """The keys that six steps see."""
    seen = [[] for _ in range(6)]
    for rank in range(ranks):
        sampler = DistributedSampler(range(count), ranks, rank, seed=3, drop_last=True)
        batches = ResumableBatchSampler(sampler, batch, accumulation)
        batches.start = start
        for number, keys in enumerate(itertools.islice(batches, 6 * accumulation)):
            seen[number // accumulation] += keys
    return [sorted(keys) for keys in seen]


@pytest.mark.parametrize("count", [12, 13, 35, 100])
def test_a_step_sees_the_same_items_in_any_layout_and_after_a_resume(count):
    expected = steps(count, 1, 12, 1, 0)
    for layout in ((2, 6, 1), (3, 2, 2), (1, 3, 4), (4, 1, 3)):
        assert steps(count, *layout, 0) == expected
        assert steps(count, *layout, 3)[:3] == expected[3:]
    keys = list(itertools.chain(*expected))
    assert len(set(keys)) == len(keys)


class Names(FileDataset):
    def load(self, index, rng):
        if "bad" in self.path(index):
            raise BadFile(self.path(index), "is broken")
        return {"index": torch.tensor(index)}


def test_an_unreadable_file_is_named_once_counted_and_replaced(capsys):
    dataset = Names(["a", "bad", "c"])
    items = [dataset[1, seed] for seed in range(5)]
    assert all(item["index"] != 1 and item["skipped_files"] >= 1 for item in items)
    assert capsys.readouterr().err == "Skipping bad: is broken\n"


def test_a_mostly_unreadable_or_empty_set_is_refused(tmp_path):
    with pytest.raises(UserError, match="bad0: is broken"):
        Names([f"bad{n}" for n in range(900)] + ["good"] * 100)
    with pytest.raises(UserError, match="holds no file"):
        find_files(tmp_path, {".mp4"})


def test_finding_files(tmp_path):
    for name in ("b/A.MP4", "b/._A.MP4", "b/notes.txt", ".trash/c.mp4", "клип 1.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_files(tmp_path, {".mp4"}) == [f"{tmp_path}/b/A.MP4", f"{tmp_path}/клип 1.mp4"]


def test_a_file_list_saved_on_windows(tmp_path):
    (tmp_path / "a 1.mp4").touch()
    (tmp_path / "list.txt").write_bytes(b'\xef\xbb\xbf"a 1.mp4"\r\n\r\nsub\\b.mp4 \r\n')
    assert read_file_list(tmp_path / "list.txt") == [f"{tmp_path}/a 1.mp4", f"{tmp_path}/sub/b.mp4"]


def test_a_million_files_start_without_opening_each(tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"{n}.mp4\n" for n in range(1_000_000)))
    opened = []

    class Counted(FileDataset):
        def load(self, index, rng):
            opened.append(index)

    assert len(Counted(read_file_list(tmp_path / "list.txt"))) == 1_000_000
    assert len(opened) < 50 and np.ptp(opened) > 900_000


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def training_files(root, train, val):
    cfg = DataConfig([f"{root}/{name}" for name in train], [], [f"{root}/{name}" for name in val])
    return [path.removeprefix(f"{root}/") for path in list_split(cfg, "train", {".wav"})]


def test_a_folder_reached_twice_counts_once(tmp_path):
    touch(tmp_path, "data/a/1.wav", "data/c/1.wav", "val/1.wav")
    for link in ("data/b", "data/c/again", "other"):
        (tmp_path / link).symlink_to(tmp_path / "data/a")
    found = training_files(tmp_path, ["data", "other"], ["val"])
    assert found == ["data/a/1.wav", "data/c/1.wav"]


def test_validation_files_are_never_trained_on_by_any_name(tmp_path, capsys):
    touch(tmp_path, "data/1.wav", "data/val/1.wav", "data/val/2.wav")
    (tmp_path / "data/link.wav").symlink_to(tmp_path / "data/val/2.wav")
    (tmp_path / "held").symlink_to(tmp_path / "data/val")
    assert training_files(tmp_path, ["data"], ["held"]) == ["data/1.wav"]
    assert "Leaving 3 validation files out" in capsys.readouterr().out
    with pytest.raises(UserError, match="within the validation set"):
        training_files(tmp_path, ["held"], ["data"])


def test_only_a_runs_samples_are_left_out(tmp_path):
    touch(tmp_path, "val/1.wav", "data/samples/1.wav", "data/run/samples/step-1/1.wav")
    touch(tmp_path, "data/run/config.yaml", "data/run/metrics.jsonl")
    assert training_files(tmp_path, ["data"], ["val"]) == ["data/samples/1.wav"]
    assert training_files(tmp_path, ["data/run/samples"], ["val"])  # asked for by name


def test_a_large_set_is_known_by_every_size_and_some_content(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "FILES_READ", 4)
    names = [f"{n:02d}.wav" for n in range(40)]
    touch(tmp_path, *names)

    def changes(names, captions=()):
        now = manifest.Manifest([bytes(tmp_path / name) for name in names], captions)
        return now.digest != before.digest and now.changes_since(tmp_path, before.digest)

    before = manifest.Manifest([bytes(tmp_path / name) for name in names])
    before.write(tmp_path)
    assert not changes(names)
    assert changes(names[1:]) == "1 removed (00.wav)"
    assert changes(names[::-1]) == "the same files in another order"
    assert changes(names, [""] * 39 + ["a caption"]) == "1 changed (39.wav)"
    (tmp_path / "07.wav").write_text("a longer file")
    assert changes(names) == "1 changed (07.wav)"
    for name in names:
        (tmp_path / name).write_text("equal!")
    assert changes(names).startswith("4 changed")
