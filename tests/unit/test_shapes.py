import csv
import itertools

import numpy as np
import pytest
import torch

from lib import media
from tools.demo import shapes
from tools.demo.shape_reader import UNREADABLE, accuracy, read_attributes
from tools.demo.shapes import COMBINATIONS, HELD_OUT, SEEN, Attributes, draw

NOTHING = Attributes(UNREADABLE, UNREADABLE, UNREADABLE)


def drawn(combinations, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([draw(each, rng) for each in combinations])


def test_held_out_captions_are_new_but_any_two_of_their_words_are_not():
    assert not set(SEEN) & set(HELD_OUT) and len(SEEN) == 3 * len(HELD_OUT) == 48
    seen, held_out = (
        {pair for each in split for pair in itertools.combinations(each, 2)}
        for split in (SEEN, HELD_OUT)
    )
    assert seen == held_out


def test_every_combination_is_read_back_through_pixel_noise():
    clips = drawn(COMBINATIONS)
    noisy = (clips + np.random.default_rng(0).normal(0, 10, clips.shape)).clip(0, 255)
    assert [read_attributes(clip) for clip in noisy.astype(np.uint8)] == COMBINATIONS


def test_written_clips_show_their_captions(tmp_path):
    shapes.write(tmp_path / "val", len(HELD_OUT), np.random.default_rng(0))
    rows = list(csv.reader((tmp_path / "val.csv").read_text().splitlines()))
    assert [caption for _, caption in rows] == [each.caption for each in HELD_OUT]
    for path, caption in rows:
        clip = np.stack(list(media.read_frames(tmp_path / path, 4)))
        assert read_attributes(clip).caption == caption


def test_a_clip_drawn_another_way_is_read():
    clip = np.full((4, 32, 32, 3), 10, np.uint8)
    for index, frame in enumerate(clip):
        row = 22 - 3 * index  # row 0 is the top
        frame[row - 2 : row + 2, 9:23] = frame[row - 7 : row + 7, 14:18] = (255, 30, 30)
    assert read_attributes(clip) == ("red", "cross", "up")


def test_a_wrong_caption_fails_in_the_attribute_that_is_wrong():
    true = Attributes("red", "ball", "up")
    captions = [true, true._replace(colour="blue"), *[true._replace(shape="ring")] * 2]
    scores = accuracy(drawn([true] * 4), captions)
    assert scores == {"colour": 0.75, "shape": 0.5, "direction": 1, "all": 0.25}


def test_noise_and_flat_frames_are_unreadable():
    rng = np.random.default_rng(0)
    for clip in rng.integers(256, size=(8, 4, 32, 32, 3), dtype=np.uint8):
        assert read_attributes(clip) == NOTHING
    for level in (0, 255):
        assert read_attributes(np.full((4, 32, 32, 3), level, np.uint8)) == NOTHING


@pytest.mark.parametrize("true", HELD_OUT[::5])
def test_a_clip_that_is_partly_wrong_fails(true):
    clip = drawn([true])[0]
    assert read_attributes(clip[::-1]).direction not in (true.direction, UNREADABLE)
    for order in ([0, 0, 0, 0], [0, 2, 1, 3]):
        assert read_attributes(clip[order]) == true._replace(direction=UNREADABLE)
    other = next(each for each in SEEN if each.colour != true.colour and each.shape != true.shape)
    clip[-1] = drawn([other._replace(direction=true.direction)])[0, -1]
    assert read_attributes(clip) == NOTHING._replace(direction=true.direction)
    doubled = np.maximum(clip, np.roll(clip, (16, 16), (1, 2)))[:3]
    assert read_attributes(doubled).shape == UNREADABLE


@pytest.mark.soak
def test_held_out_clips_are_still_read_after_the_vae(tmp_path):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    shapes.write_vae(tmp_path, shapes.MAX_VAE_STEPS, np.random.default_rng(0))
    clips = drawn(HELD_OUT * 6)
    pixels = torch.from_numpy(clips).flatten(0, 1).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        recon = AutoencoderKL.from_pretrained(tmp_path)(pixels).sample
    recon = ((recon + 1) * 127.5).clamp(0, 255).byte().permute(0, 2, 3, 1)
    assert accuracy(recon.numpy().reshape(clips.shape), HELD_OUT * 6)["all"] >= 0.95
