"""Tracking and preparing real faces."""

import json
import shutil

import numpy as np

from lib import media
from lib.faces.alignment import ANCHORS, CANVAS, anchor_points, face_clips
from lib.faces.download import LANDMARKER, model_path
from lib.faces.tracking import find_tracks
from tests import jobs
from tests.unit.test_media import SENTENCE, lag


def test_a_track_ends_at_a_cut_and_at_a_lost_face(shared):
    other = next((shared / "data/faces/train/grid_s4").glob("*.mp4"))
    a, b = (list(media.read_frames(path, 25))[:20] for path in (shared / SENTENCE, other))
    frames = a + b[:10] + [np.zeros_like(b[0])] * 6 + b[10:]
    tracks = find_tracks(frames, 25, model_path(LANDMARKER, shared / "models"))
    assert [(track.start, len(track)) for track in tracks] == [(0, 20), (20, 10), (36, 10)]


def test_a_crop_puts_eyebrows_and_nose_in_their_places(shared):
    model = model_path(LANDMARKER, shared / "models")
    (clip,) = face_clips(media.read_frames(shared / SENTENCE, 25), 25, model, 256)
    (again,) = find_tracks([media.resize(crop, (400, 300)) for crop in clip.crops[:10]], 25, model)
    assert np.abs(anchor_points(again.landmarks).mean(0) / (300 / CANVAS[0]) - ANCHORS).max() < 5


def test_prepare_faces(shared, tmp_path):
    source, target = tmp_path / "raw videos", tmp_path / "clips"
    (source / "видео").mkdir(parents=True)
    shutil.copy(shared / "data/awkward/made/face_29.97fps_stereo48k.mov", source / "видео/A.MOV")
    shutil.copy(shared / "data/awkward/found/av1_video.mkv", source / "mute.mkv")
    (source / "broken.mp4").write_text("not a video")
    (source / "notes.txt").write_text("stray")
    audio = media.read_soundtrack(shared / SENTENCE, 16000, 0, 48000)
    frames = media.read_frames(shared / SENTENCE, 25)
    media.write_video(source / "late.mp4", frames, 25, np.roll(audio, 3 * 640))

    def stamps(folder):
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}

    def prepare(*options):
        models = "--models", shared / "models", "--workers", 1
        return jobs.tool("prepare_faces", source, target, *models, *options).stdout

    def lag_of(name):
        return lag(media.read_soundtrack(target / name, 16000, 12000, 12000), audio[12000:24000])

    before, report = stamps(source), prepare()
    assert "2 clips from 2 videos; 2 videos skipped" in report
    assert "broken.mp4: cannot be read" in report and "mute.mkv: has no audio" in report
    assert media.count_frames(target / "видео/A.MOV.000.mp4", 25) == 75
    assert (lag_of("видео/A.MOV.000.mp4"), lag_of("late.mp4.000.mp4")) == (0, 3 * 640)
    made = stamps(target)
    assert prepare() == report and stamps(target) == made

    scores = [("late.mp4", 3, 0.9), ("видео/A.MOV", 0, 0.01)]
    rows = [{"path": f"{source}/{n}", "offset_frames": o, "confidence": c} for n, o, c in scores]
    (tmp_path / "scores.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "confidence 0.01 is below" in prepare("--scores", tmp_path / "scores.jsonl")
    assert lag_of("late.mp4.000.mp4") == 0 and len(list(target.rglob("*.mp4"))) == 1
    assert stamps(source) == before


def test_prepare_faces_never_writes_into_its_source(tmp_path):
    jobs.assert_refused(
        jobs.tool("prepare_faces", tmp_path, tmp_path / "x", check=False), "overlap"
    )
