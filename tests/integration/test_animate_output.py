"""What `tools.animate` writes: backgrounds and audio channels."""

import av
import numpy as np
import pytest

from lib import media
from tests import jobs

RELEASE = jobs.ROOT / "tests/fixtures/version-1"
INPUTS = RELEASE / "runs/avatar/export", RELEASE / "portrait.png"


def test_a_transparent_head_over_a_colour_is_that_background_and_stereo_stays(shared, tmp_path):
    tones = 0.3 * np.sin(2 * np.pi * np.outer([300, 500], np.arange(6400) / 16000))
    driver = tmp_path / "driver.mp4"
    media.write_video(driver, [media.read_image(RELEASE / "portrait.png")] * 10, 25, tones)
    for name, background in (("clear.mkv", "transparent"), ("blue.mp4", "#1e90ff")):
        options = "--out", tmp_path / name, "--background", background, "--size", 64
        jobs.tool("animate", *INPUTS, driver, *options, "--models", shared / "models")
        pieces = media.stream_soundtrack(tmp_path / name, 16000, 2, length=6400)
        assert np.abs(np.concatenate(list(pieces), 1) - tones).mean() < 0.05

    with av.open(tmp_path / "clear.mkv") as container:
        rgba = np.stack([frame.to_ndarray(format="rgba") for frame in container.decode(video=0)])
    alpha = rgba[..., 3:] / 255
    assert alpha.min() < 0.05 and alpha.max() > 0.5
    blue = np.stack(list(media.read_frames(tmp_path / "blue.mp4", 25)))
    assert np.abs(alpha * rgba[..., :3] + (1 - alpha) * [30, 144, 255] - blue).mean() < 5


@pytest.mark.parametrize(
    ("background", "words"),
    [("transparent", "a.mp4 cannot be transparent"), ("gren", "gren"), ("#00ff0080", "opaque")],
)
def test_an_impossible_background_is_refused_before_anything_is_read(tmp_path, background, words):
    options = "--out", tmp_path / "a.mp4", "--background", background
    done = jobs.tool("animate", "no-export", "no-photo.png", *options, check=False)
    jobs.assert_refused(done, words)
