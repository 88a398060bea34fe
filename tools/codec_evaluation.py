"""`python -m tools.codec evaluate`: a codec beside Opus at the same bitrates."""

import functools
import importlib.util
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from lib import media
from lib.errors import BadFile, require
from lib.files import find_files
from lib.inference.codec import AudioCodec
from lib.models.codec.formats import read_codec
from lib.models.codec.losses import audio_scores
from lib.plotting import chart

MAX_SECONDS = 60  # of each file
CODECS = ("ours", "Opus")
HAS_STOI = importlib.util.find_spec("pystoi") is not None
COLUMNS = ["real kbit/s", "SI-SNR (dB)", "mel distance"] + ["STOI"] * HAS_STOI


@functools.cache
def _codec(export: str) -> AudioCodec:
    return AudioCodec(read_codec(export), torch.device("cpu"))


def _scores(recon: Tensor, wave: Tensor, rate: int) -> list[float]:
    recon = F.pad(recon, (0, wave.shape[-1] - recon.shape[-1]))
    found = audio_scores(recon, wave, rate)
    scores = [found.get("si_snr", np.nan), found["mel"]]
    if HAS_STOI:
        from pystoi import stoi

        try:
            with warnings.catch_warnings(action="error"):
                scores.append(stoi(wave[0].mean(0).numpy(), recon[0].mean(0).numpy(), rate))
        except (RuntimeWarning, ValueError):  # too little audio to judge
            scores.append(np.nan)
    return scores


def _through_opus(wave: Tensor, rate: int, kbps: float) -> tuple[Tensor, int]:
    """The audio that comes back, and the bytes of its packets."""
    _, channels, length = wave.shape
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "audio.opus")
        size = media.write_audio(
            path, [wave[0].numpy()], rate, channels, max(round(1000 * kbps), 500)
        )
        return torch.from_numpy(media.read_audio(path, rate, channels, 0, length))[None], size


def _score_file(export: str, path: str) -> np.ndarray | None:
    """[CODECS, bitrates, COLUMNS]"""
    codec = _codec(export)
    cfg = codec.cfg
    rate = codec.cfg.sample_rate
    try:
        audio = media.read_audio(path, rate, cfg.channels, 0, MAX_SECONDS * rate)
    except BadFile as error:
        print(f"Skipping {error}", file=sys.stderr)
        return None
    wave = torch.from_numpy(audio)[None]
    seconds = audio.shape[1] / rate
    codes = codec.encode(wave)
    ours = []
    opus = []
    for kbps in cfg.bandwidths:
        kept = codes[:, : cfg.codebooks_at(kbps)]
        recon = codec.decode(kept)
        ours.append([kept.numel() * cfg.bits / seconds / 1000, *_scores(recon, wave, rate)])
        recon, size = _through_opus(wave, rate, kbps)
        opus.append([8 * size / seconds / 1000, *_scores(recon, wave, rate)])
    return np.array([ours, opus])


def evaluate(export: str, folder: Path, plot: Path, workers: int) -> None:
    paths = find_files(folder, media.AUDIO_SUFFIXES)
    bandwidths = _codec(export).cfg.bandwidths
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        results = pool.map(functools.partial(_score_file, export), paths)
        files = [s for s in tqdm(results, total=len(paths), unit="file") if s is not None]
    require(files, f"no file in {folder} could be read")
    means = np.nanmean(files, 0)

    print(
        f"Means over {len(files)} files" + ("" if HAS_STOI else "; `pip install pystoi` adds STOI")
    )
    print(f"| codec | kbit/s | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for name, rows in zip(CODECS, means, strict=True):
        for kbps, row in zip(bandwidths, rows, strict=True):
            print(f"| {name} | {kbps:g} | {' | '.join(f'{value:.3f}' for value in row)} |")
    with chart(plot, 1, len(COLUMNS) - 1, (3.4, 2.8)) as axes:
        for column, axis in enumerate(axes.flat, 1):
            for name, rows in zip(CODECS, means, strict=True):
                axis.plot(rows[:, 0], rows[:, column], "o-", label=name)
            axis.set(xlabel=COLUMNS[0], ylabel=COLUMNS[column])
            axis.legend()
    print(f"Plot: {plot}")
