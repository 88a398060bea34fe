"""Both prepare tools lose nothing, and end cleanly."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lib import media
from tests import jobs
from tests.media_files import best_match, noise

FIXTURES = jobs.ROOT / "tests/fixtures/version-1"
VIDEO = FIXTURES / "videos/portrait.mp4"
both_tools = pytest.mark.parametrize("tool", ["prepare_faces", "prepare_heads"])


@pytest.fixture
def options(shared):
    return "--models", shared / "models", "--size", 64, "--workers", 1


def put_video(path, frames=32, mirrored=False):
    images = list(media.read_frames(VIDEO, 25))[:32] * (frames // 32)
    images = [image[:, ::-1] if mirrored else image for image in images]
    media.write_video(path, images, 25, media.read_soundtrack(VIDEO, 16000, 0, 32 * 640))


def clips(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.mp4")}


@both_tools
def test_shards_renames_damage_and_pruning(tool, options, tmp_path):
    out = tmp_path / "out"
    put_video(tmp_path / "s1/00001.mp4")
    jobs.tool(tool, tmp_path / "s1", out, *options)
    (first,) = clips(out).values()
    shutil.rmtree(tmp_path / "s1")
    shard = tmp_path / "s2"
    put_video(shard / "00001.mp4", mirrored=True)
    report = jobs.tool(tool, shard, out, *options).stdout
    assert "1 clips from 1 videos that are gone are kept" in report and "s1/00001.mp4" in report
    (second,) = set(clips(out).values()) - {first}

    (shard / "00001.mp4").rename(shard / "renamed.mp4")
    jobs.tool(tool, shard, out, *options)
    assert clips(out) == {"00001.mp4.000.mp4": first, "renamed.mp4.000.mp4": second}
    (out / ".prepared/renamed.mp4.json").write_text("")
    jobs.tool(tool, shard, out, *options, "--prune")
    assert [path.name for path in out.glob("0*")] == [] and list(clips(out)) == [
        "renamed.mp4.000.mp4"
    ]

    (shard / "renamed.mp4").write_text("no longer a video")
    jobs.assert_refused(jobs.tool(tool, shard, out, *options, check=False), "no video gave a clip")
    assert not list(out.glob("renamed*"))


@pytest.mark.parametrize("kind, other", [("faces", "heads"), ("heads", "faces")])
def test_a_folder_from_the_release_is_redone_only_to_add_audio(kind, other, options, tmp_path):
    out = shutil.copytree(FIXTURES / kind, tmp_path / "out")
    done = jobs.tool(f"prepare_{other}", VIDEO.parent, out, *options, check=False)
    jobs.assert_refused(done, out, f"prepare_{kind}")
    report = jobs.tool(f"prepare_{kind}", VIDEO.parent, out, *options).stdout
    assert report == "1 clips from 1 videos; 0 videos skipped\n"
    assert clips(out).keys() == clips(FIXTURES / kind).keys()
    assert (clips(out) == clips(FIXTURES / kind)) == (kind == "faces")
    assert media.has_audio(out / "portrait.mp4.000.mp4")


def test_a_head_keeps_the_audio_of_its_own_frames_and_needs_none(options, tmp_path):
    images = list(media.read_frames(VIDEO, 25))[:26]
    audio = noise(0, 2)[0]
    media.write_video(tmp_path / "in/late.mp4", [0 * images[0]] * 9 + images, 25, audio)
    media.write_video(tmp_path / "in/mute.mp4", images, 25)
    jobs.tool("prepare_heads", tmp_path / "in", tmp_path / "out", *options)
    clip = tmp_path / "out/late.mp4.000.mp4"
    assert media.count_frames(clip, 25) == 26
    shift, error = best_match(media.read_soundtrack(clip, 16000, 0, 26 * 640), audio, 9 * 640, 700)
    assert shift == 0 and error < 0.1
    assert not media.has_audio(tmp_path / "out/mute.mp4.000.mp4")


def test_unfinished_scores_delete_nothing(options, tmp_path):
    out = shutil.copytree(FIXTURES / "faces", tmp_path / "out")
    source = shutil.copytree(VIDEO.parent, tmp_path / "in")
    put_video(source / "a.mp4")
    line = json.dumps({"path": str(source / "a.mp4"), "offset_frames": 0, "confidence": 100})
    (tmp_path / "scores.jsonl").write_text(f"{line}\n{line[:20]}")
    done = jobs.tool("prepare_faces", source, out, *options, "--scores", tmp_path / "scores.jsonl")
    assert "portrait.mp4: has no score; its earlier clips stay" in done.stdout
    assert len(clips(out)) == 2 and clips(FIXTURES / "faces").items() <= clips(out).items()


def running(pids, word=""):
    """Those of these processes that are alive, and whose command holds the word."""
    listed = jobs.run(
        ["ps", "-ww", "-o", "pid=,stat=,args=", "-p", ",".join(map(str, pids))], False
    )
    rows = [line.split(maxsplit=2) for line in listed.stdout.splitlines()]
    return [int(pid) for pid, state, command in rows if "Z" not in state and word in command]


@pytest.fixture
def at_work(options, tmp_path):
    """Starts a tool on a long video and a short one, and gives its processes."""
    started = []

    def start(tool):
        put_video(tmp_path / "in/a long one.mp4", 640)
        put_video(tmp_path / "in/b.mp4")
        command = sys.executable, "-m", f"tools.{tool}", tmp_path / "in", tmp_path / "out", *options
        with open(tmp_path / "log", "w") as log:
            process = subprocess.Popen(
                list(map(str, command)), cwd=jobs.ROOT, env=jobs.ENV, stdout=log, stderr=log
            )
        jobs.wait_for(lambda: running(jobs.family(process.pid), "spawn_main"), process, 0.05)
        time.sleep(0.3)
        started.extend(jobs.family(process.pid))
        return process, started

    yield start
    jobs.kill(running(started))


@both_tools
def test_a_killed_worker_names_its_video_and_the_rest_go_on(tool, at_work, tmp_path):
    process, family = at_work(tool)
    (worker,) = running(family, "spawn_main")
    os.kill(worker, signal.SIGKILL)
    status = process.wait(jobs.TIMEOUT)
    log = (tmp_path / "log").read_text()
    jobs.assert_refused(subprocess.CompletedProcess([], status, "", log))
    assert "a long one.mp4" in log.partition("error: ")[2]
    assert list(clips(tmp_path / "out")) == ["b.mp4.000.mp4"]


@pytest.mark.parametrize(
    "tool, stop", [("prepare_faces", signal.SIGTERM), ("prepare_heads", signal.SIGKILL)]
)
def test_no_worker_outlives_the_tool(tool, stop, at_work, tmp_path):
    process, family = at_work(tool)
    process.send_signal(stop)
    assert process.wait(jobs.TIMEOUT) != 0
    deadline = time.monotonic() + 30
    while running(family) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not running(family) and not clips(tmp_path / "out")
    assert "Traceback" not in (tmp_path / "log").read_text()
