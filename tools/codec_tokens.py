"""`python -m tools.codec tokenize` and `detokenize`: whole data sets, over torchrun's ranks."""

import collections
import functools
import json
import math
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from lib import distributed, media
from lib.errors import BadFile, UserError, require
from lib.files import atomic_file, find_files, read_file_list, read_json
from lib.inference.codec import AudioCodec
from lib.inference.coded_audio import BLOCK_FRAMES
from lib.inference.tokens import (
    Origin,
    Source,
    decode_tokens,
    read_origin,
    source_digest,
    write_tokens,
)
from lib.media.streaming import in_blocks
from lib.models.saved import read_saved, versions_folder
from tools.arguments import check_audio_output

Pair = tuple[Path, Path]  # source, target
Clip = tuple[Source, np.ndarray, Path]  # with its wave [channels, samples] and its target

CARD = "tokens.json"
LONGEST_BATCHED = 30  # seconds; a longer file is streamed
MIN_FRAMES = 32
PREFETCHED = 16  # files, by each worker


def find_sources(source: Path, suffixes: Collection[str]) -> list[tuple[Path, Path]]:
    """Each file of a folder or list, or the one file, with the name that its output builds on."""
    if source.is_dir():
        return [
            (path, path.relative_to(source)) for path in map(Path, find_files(source, suffixes))
        ]
    require(source.exists(), f"{source} does not exist")
    if source.suffix.lower() in suffixes:
        return [(source, Path(source.name))]
    paths = list(dict.fromkeys(map(os.path.abspath, read_file_list(source))))
    root = os.path.abspath(source.parent)
    if os.path.commonpath([root, *paths]) != root:
        root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [(Path(path), Path(path).relative_to(root)) for path in paths]


class Job:
    """This rank's share of the files, and what became of them."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs[dist.get_rank() :: dist.get_world_size()]
        self.counts: collections.Counter[str] = collections.Counter()
        label = f"rank 0 of {dist.get_world_size()}" if dist.get_world_size() > 1 else None
        self.bar = tqdm(desc=label, total=len(self.pairs), unit="file", disable=dist.get_rank() > 0)

    def count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self.bar.update()

    def skip(self, error: Exception) -> None:
        tqdm.write(f"Skipping {error}", sys.stderr)
        self.count("failed")


@contextmanager
def shared_job(pairs: list[Pair]) -> Iterator[Job]:
    """No rank reports a failure before all have ended, or torchrun would stop the others."""
    dist.init_process_group("gloo", timeout=timedelta(days=30), **distributed.rendezvous())
    try:
        job = Job(pairs)
        with job.bar:
            yield job
        total = sum(distributed.gather(job.counts), collections.Counter())
        distributed.print0(f"Wrote {total['written']} files; {total['kept']} were there already")
    finally:
        dist.destroy_process_group()
    require(not total["failed"], f"{total['failed']} of {len(pairs)} files could not be used")


def _read_card(folder: Path) -> tuple[bytes, int] | None:
    """The model and the number of codebooks that a folder's tokens have."""
    if not (folder / CARD).exists():
        return None
    card = read_json(folder / CARD)
    try:
        return bytes.fromhex(card["model"]), card["codebooks"]
    except (KeyError, TypeError, ValueError):
        raise BadFile(folder / CARD, "was not written by `tools.codec tokenize`") from None


def _claim_folder(folder: Path, codec: AudioCodec, codebooks: int) -> None:
    """A folder's tokens are all of one model and bitrate."""
    cfg = codec.cfg
    model, then = _read_card(folder) or (codec.fingerprint, codebooks)
    earlier = versions_folder(codec.saved) / model.hex()
    advice = f"go on with {earlier}, or " if earlier.exists() else ""
    require(
        model == codec.fingerprint,
        f"{folder} holds tokens of another model; {advice}use a new folder",
    )
    require(
        then == codebooks,
        f"{folder} holds tokens of {then} codebooks, and this --kbps gives {codebooks}; "
        "use a new folder",
    )
    card = {"model": model.hex(), "codebooks": codebooks, "codebook_size": cfg.codebook_size}
    card |= {"kbps": codebooks * cfg.codebook_rate / 1000, "frame_rate": cfg.sample_rate / cfg.hop}
    codec.keep()
    with atomic_file(folder / CARD) as temporary:
        temporary.write_text(json.dumps(card, indent=1))


class _Loading(Dataset):
    """An item is None if it is done, an error, or a source with its wave unless that is long."""

    def __init__(self, pairs: list[Pair], codec: AudioCodec, codebooks: int) -> None:
        self.pairs = pairs
        self.model = codec.fingerprint
        self.format = codec.sample_rate, codec.channels
        self.codebooks = codebooks

    def __len__(self) -> int:
        return len(self.pairs)

    def _is_done(self, path: Path, target: Path) -> bool:
        if not target.exists() or not target.stat().st_size:
            return False
        origin = read_origin(target)
        if not origin or origin.model != self.model:
            raise BadFile(target, "exists and is not this model's tokens, so it is left alone")
        codebooks = len(np.lib.format.open_memmap(target, "r"))
        return (origin.digest, codebooks) == (source_digest(path), self.codebooks)

    def __getitem__(self, index: int) -> tuple[Source, np.ndarray | None] | Exception | None:
        path, target = self.pairs[index]
        try:
            if self._is_done(path, target):
                return None
            source = Source(path, *self.format)
            if source.info.seconds > LONGEST_BATCHED:
                return source, None
            return source, np.concatenate(list(source.pieces()), 1)
        except (BadFile, OSError) as error:
            return error


def _unchanged(item: object) -> object:
    return item


def padded_frames(frames: int) -> int:
    """The next of four sizes an octave."""
    step = 1 << max(frames.bit_length() - 3, 0)
    return max(step * math.ceil(frames / step), MIN_FRAMES)


def _stored(codes: Tensor, codec: AudioCodec) -> np.ndarray:
    return codes.cpu().numpy().astype(np.int16 if codec.cfg.bits < 16 else np.int32)


def _encode_batch(
    codec: AudioCodec, codebooks: int, clips: list[Clip], rows: int, frames: int
) -> None:
    """Rounding can differ with a batch's shape. So that follows from a clip's length alone."""
    hop = codec.cfg.hop
    waves = torch.zeros(rows, codec.channels, frames * hop)
    lengths = torch.ones(rows, dtype=torch.long)
    for row, (_, wave, _) in enumerate(clips):
        waves[row, :, : wave.shape[1]] = torch.from_numpy(wave)
        lengths[row] = wave.shape[1]
    codes = codec.model.encode(waves.to(codec.device), codebooks, lengths.to(codec.device))
    for tokens, (source, wave, target) in zip(_stored(codes, codec), clips, strict=False):
        write_tokens(target, tokens[:, : math.ceil(wave.shape[1] / hop)], codec, source)


def _encode_long(codec: AudioCodec, kbps: float | None, source: Source, target: Path) -> None:
    waves = (torch.from_numpy(piece)[None] for piece in source.pieces())
    blocks = in_blocks(waves, BLOCK_FRAMES * codec.cfg.hop)  # a causal model answers each piece
    pieces = [_stored(codes[0], codec) for codes in codec.encode_stream(blocks, kbps)]
    write_tokens(target, np.concatenate(pieces, 1), codec, source)


def tokenize(
    codec: AudioCodec,
    source: Path,
    folder: Path,
    kbps: float | None,
    batch_seconds: float,
    workers: int,
) -> None:
    codebooks = codec.codebooks_at(kbps)
    found = find_sources(source, media.AUDIO_SUFFIXES)
    _claim_folder(folder, codec, codebooks)
    hop = codec.cfg.hop
    waiting: dict[int, list[Clip]] = collections.defaultdict(list)  # by their padded frames

    def rows(frames: int) -> int:
        return max(int(batch_seconds * codec.sample_rate) // (frames * hop), 1)

    def flush(frames: int) -> None:
        clips = waiting.pop(frames)
        _encode_batch(codec, codebooks, clips, rows(frames), frames)
        for _ in clips:
            job.count("written")

    with shared_job([(path, folder / f"{name}.npy") for path, name in found]) as job:
        loader = DataLoader(
            _Loading(job.pairs, codec, codebooks),
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            prefetch_factor=PREFETCHED if workers else None,
        )
        for (_, target), item in zip(job.pairs, loader, strict=True):
            if item is None:
                job.count("kept")
                continue
            if isinstance(item, Exception):
                job.skip(item)
                continue
            audio, wave = item
            if wave is not None:
                frames = padded_frames(math.ceil(wave.shape[1] / hop))
                waiting[frames].append((audio, wave, target))
                if len(waiting[frames]) == rows(frames):
                    flush(frames)
                continue
            try:
                _encode_long(codec, kbps, audio, target)
                job.count("written")
            except BadFile as error:
                job.skip(error)
        for frames in list(waiting):
            flush(frames)


def _is_decoded(origin: Origin, path: Path, target: Path) -> bool:
    """Whether the audio is newer than the tokens, and as long as they say."""
    if not target.exists() or target.stat().st_mtime < path.stat().st_ctime:
        return False
    seconds = media.audio_info(target).seconds if target.stat().st_size else 0
    return round(seconds * origin.rate) == origin.samples


def detokenize(codec: AudioCodec, source: Path, folder: Path) -> None:
    found = find_sources(source, {".npy"})
    versions = versions_folder(codec.saved)
    card = _read_card(source)

    @functools.cache
    def earlier(model: bytes) -> AudioCodec:
        return AudioCodec(read_saved(versions / model.hex()), codec.device)

    def decode(path: Path, target: Path) -> str:
        origin = read_origin(path)
        model = origin.model if origin else card[0] if card else codec.fingerprint
        if model != codec.fingerprint and not (versions / model.hex()).exists():
            raise BadFile(path, "holds tokens of another model")
        check_audio_output(target)
        if origin and _is_decoded(origin, path, target):
            return "kept"
        decode_tokens(codec if model == codec.fingerprint else earlier(model), path, target)
        return "written"

    with shared_job([(path, folder / name.with_suffix(".wav")) for path, name in found]) as job:
        for path, target in job.pairs:
            try:
                job.count(decode(path, target))
            except (UserError, FileNotFoundError, PermissionError) as error:
                job.skip(error)
