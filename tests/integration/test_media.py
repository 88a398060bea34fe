import time

import numpy as np
import pytest

from lib import media


@pytest.mark.parametrize("suffix", [".flac", ".mp3"])
def test_a_segment_of_an_hour_costs_what_one_of_a_minute_does(tmp_path, suffix):
    minute = np.random.default_rng(0).normal(0, 0.1, (1, 60 * 8000))

    def cost(minutes):
        path, times = tmp_path / f"{minutes}{suffix}", []
        media.write_audio(path, [minute] * minutes, 8000, 1)
        for share in np.linspace(0.1, 0.9, 9):
            began = time.process_time()
            media.read_audio(
                path, 8000, 1, int(share * media.audio_info(path).seconds * 8000), 8000
            )
            times.append(time.process_time() - began)
        return np.median(times)

    assert cost(60) < 4 * cost(1)
