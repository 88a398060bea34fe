"""Turn audio into a mel autoencoder's scaled latents, or latents back into mels and audio.

    python -m tools.mel_latents encode runs/autoencoder-small/export sounds/ latents/
    python -m tools.mel_latents decode runs/autoencoder-small/export latents/ reconstructed/

IN is a file or a folder, and OUT is the same. In a folder, a.flac gives the latent a.flac.npy,
which gives a.flac.wav and a.flac.mel.npy. Files that cannot be used are named on stderr, and the
exit status is then 1.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from lib import media
from lib.config import make_parser
from lib.datasets.autoencoder import BLOCK_FRAMES, SUFFIXES, open_array, read_steps, stream_mel
from lib.distributed import find_device
from lib.errors import BadFile, require, run_main
from lib.files import atomic_file, check_apart, find_files
from lib.models.autoencoder.formats import load_autoencoder
from lib.models.autoencoder.vocoder import Vocoder


def save_array(path: Path, pieces: Iterable[Tensor]) -> None:
    """A .npy of the pieces joined on their last axis, written as they come."""
    with atomic_file(path) as temporary, open(temporary, "wb") as file:
        length = 0
        for piece in pieces:
            # In Fortran order the last axis can grow, and numpy leaves the header room for that.
            length += piece.shape[-1]
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": True, "shape": (*piece.shape[:-1], length)}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(piece.cpu().numpy().tobytes("F"))


class Coder:
    def __init__(self, export: Path) -> None:
        self.device = find_device()
        model, self.scale = load_autoencoder(export)
        self.model = model.to(self.device)
        self.cfg = model.cfg

    def encode(self, source: Path, target: Path) -> None:
        mels = (mel[None, None].to(self.device) for mel in stream_mel(source, self.cfg.mel))
        save_array(target, (self.scale * mean[0] for mean, _ in self.model.encode_long(mels)))

    def decode(self, source: Path, target: Path, vocoder: Vocoder) -> None:
        cfg = self.cfg
        mel_path = target.with_suffix(".mel.npy")
        check_apart(source, mel_path)
        array = open_array(source, (cfg.model.latent_channels, cfg.mel.bands // cfg.model.stride))
        starts = range(0, array.shape[-1], BLOCK_FRAMES)
        parts = (read_steps(source, array, start, BLOCK_FRAMES) for start in starts)
        mels = self.model.decode_long(part[None].to(self.device) / self.scale for part in parts)
        save_array(mel_path, (mel[0, 0] for mel in mels))
        audio = vocoder(mel.to(self.device) for mel in stream_mel(mel_path, cfg.mel))
        media.write_audio(target, audio, cfg.mel.sample_rate, 1)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("command", choices=("encode", "decode"))
    parser.add_argument("export", type=Path, help="the export folder of a train_autoencoder.py run")
    parser.add_argument("source", type=Path, metavar="IN")
    parser.add_argument("target", type=Path, metavar="OUT")
    parser.add_argument("--vocoder", help="a HiFi-GAN's name or folder, in place of the run's")
    args = parser.parse_args()
    check_apart(args.source, args.target)

    encoding = args.command == "encode"
    pairs = [(args.source, args.target)]
    if args.source.is_dir():
        found = map(Path, find_files(args.source, SUFFIXES if encoding else {".npy"}))
        pairs = [(path, args.target / path.relative_to(args.source)) for path in found]
        pairs = [(a, Path(f"{b}.npy") if encoding else b.with_suffix(".wav")) for a, b in pairs]
    elif not encoding and args.target.suffix.lower() not in media.AUDIO_SUFFIXES:
        raise BadFile(
            args.target, "must end like an audio file, such as in .wav; the mel goes beside it"
        )

    coder = Coder(args.export)
    skipped = 0
    if args.vocoder is not None:
        coder.cfg.vocoder.name = args.vocoder
    vocoder = None if encoding else Vocoder(coder.cfg.vocoder, coder.cfg.mel, coder.device)
    for source, target in tqdm(pairs, unit="file"):
        try:
            coder.decode(source, target, vocoder) if vocoder else coder.encode(source, target)
        except BadFile as error:
            tqdm.write(f"Skipping {error}", sys.stderr)
            skipped += 1
    require(not skipped, f"{skipped} of {len(pairs)} files could not be used")


if __name__ == "__main__":
    run_main(main)
