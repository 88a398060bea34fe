"""From cosines to a video's line, and from that line to the faces that are kept."""

import json

import numpy as np
import pytest

from lib.errors import BadFile
from lib.faces import curation
from lib.faces.curation import MIN_CONFIDENCE, Span, contested, read_scores
from lib.inference.sync_report import OFFSETS, ScoredClip, report

LEFT = [0, 0, 100, 130]
RIGHT = [300, 0, 400, 130]


def clip(track, start, box, offset, frames=75):
    """With no offset, a face that does not speak."""
    noise = np.random.default_rng([track, start]).normal(0.1, 0.05, (frames - 15, len(OFFSETS)))
    peak = 0 if offset is None else 0.8 * np.exp(-((OFFSETS - offset) ** 2) / 2)
    return ScoredClip(track, start, frames, np.tile(box, (frames, 1)), noise + peak)


@pytest.fixture
def verdicts(tmp_path):
    def of(line):
        (tmp_path / "scores.jsonl").write_text(json.dumps({"path": "a.mp4"} | line))
        (scores,) = read_scores(tmp_path / "scores.jsonl").values()
        return [curation.rejected(s, scores, MIN_CONFIDENCE) or s.offset_frames for s in scores]

    return of


def test_two_shots_keep_their_own_offsets(verdicts):
    line = report([clip(0, 0, LEFT, 0), clip(1, 75, LEFT, 5, frames=100)], 25)
    assert [(track["start"], track["end"]) for track in line["tracks"]] == [(0, 3), (3, 7)]
    assert verdicts(line) == [0, 5] and line["offset_frames"] == 5
    assert [track["sync"] for track in line["tracks"]] == pytest.approx([0.9, 0.1], abs=0.03)
    assert line["sync"] == pytest.approx((60 * 0.9 + 85 * 0.1) / 145, abs=0.03)


def test_two_faces_that_take_turns_are_each_kept_while_they_speak(verdicts):
    first = [clip(0, 0, LEFT, 2, 250), clip(1, 0, RIGHT, None, 250)]
    line = report([*first, clip(0, 250, LEFT, None, 250), clip(1, 250, RIGHT, 2, 250)], 25)
    silent = "a face that does not speak was left out"
    assert len(line["tracks"]) == 2 and verdicts(line) == [2, silent, silent, 2]
    assert line["confidence"] == pytest.approx(report(first[:1], 25)["confidence"], rel=0.5)


def test_a_peak_at_the_edge_or_none_at_all_is_dropped(verdicts):
    short = clip(0, 0, LEFT, 9)
    short.cosines[:, np.abs(OFFSETS) > 8] = np.nan
    for scored in (clip(0, 0, LEFT, -16), short):
        assert "edge of the search" in verdicts(report([scored], 25))[0]
    assert "edge of the search" in verdicts({"offset_frames": 15, "confidence": 100})[0]
    assert "is below" in verdicts(report([clip(0, 0, LEFT, None)], 25) | {"at_edge": False})[0]


def test_without_scores_only_a_much_larger_face_is_kept():
    face = Span(0, 10, LEFT, 100)
    for other, kept in [
        (Span(0, 10, RIGHT, 60), True),
        (Span(0, 10, RIGHT, 75), False),
        (Span(0, 10, RIGHT, 200), False),
        (Span(4, 4.5, RIGHT, 100), True),
        (Span(10, 20, RIGHT, 100), True),
    ]:
        assert (not contested(face, [face, other])) == kept


@pytest.mark.parametrize("bad", ['{"path": "b.mp4"}', '{"path": "b\n', "[]"])
def test_a_bad_line_of_scores_is_named(tmp_path, bad):
    good = json.dumps({"path": "a.mp4", "offset_frames": 0, "confidence": 1})
    (tmp_path / "scores.jsonl").write_text(f"{good}\n{bad}")
    with pytest.raises(BadFile, match="line 2"):
        read_scores(tmp_path / "scores.jsonl")
