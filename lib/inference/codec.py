"""A trained codec: audio to codes, and back."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..errors import BadFile, require
from ..models.codec.formats import as_exported, fingerprint, load_codec
from ..models.saved import SavedModel, keep_if_in_a_run


class AudioCodec:
    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self.saved = saved
        self.device = device
        self.model = load_codec(saved, device)
        self.cfg = self.model.cfg
        if not self.cfg.codebooks:
            raise BadFile(saved.source, "holds a vocoder, which has no codes; this needs a codec")
        self.sample_rate = self.cfg.sample_rate
        self.channels = self.cfg.channels

    @functools.cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.saved)

    def keep(self) -> None:
        """Keeps this model in its run's export/versions/, where further training leaves it."""
        keep_if_in_a_run(as_exported(self.saved), self.fingerprint)

    def codebooks_at(self, kbps: float | None) -> int:
        lowest = self.cfg.codebook_rate / 1000
        highest = self.cfg.bandwidths[-1]
        kbps = highest if kbps is None else kbps
        require(
            lowest <= kbps <= highest, f"kbps must be from {lowest:g} to {highest:g} for this model"
        )
        return max(self.cfg.codebooks_at(kbps), 1)

    def encode(self, wave: Tensor, kbps: float | None = None) -> Tensor:
        """[B, channels, samples] at `sample_rate` to codes [B, codebooks, frames]."""
        wave = torch.as_tensor(wave)
        require(
            wave.dim() == 3 and wave.shape[1] == self.channels and wave.numel(),
            f"wave must be [B, {self.channels}, samples], not {list(wave.shape)}",
        )
        require(wave.is_floating_point(), f"wave must be floats in -1 to 1, not {wave.dtype}")
        return torch.cat(list(self.encode_stream([wave], kbps)), -1)

    def decode(self, codes: Tensor) -> Tensor:
        """[B, codebooks, frames] to [B, channels, samples], a whole number of frames long."""
        codes = torch.as_tensor(codes)
        require(
            codes.dim() == 3 and codes.shape[1] <= self.cfg.codebooks and codes.numel(),
            f"codes must be [B, up to {self.cfg.codebooks}, frames], not {list(codes.shape)}",
        )
        size = self.cfg.codebook_size
        require(0 <= codes.min() <= codes.max() < size, f"codes must be from 0 to {size - 1}")
        return torch.cat(list(self.decode_stream([codes])), -1)

    def encode_stream(self, waves: Iterable[Tensor], kbps: float | None = None) -> Iterator[Tensor]:
        """As `encode` of the pieces joined, in bounded memory."""
        pieces = (wave.to(self.device, torch.float32) for wave in waves)
        return self.model.encode_stream(pieces, self.codebooks_at(kbps))

    def decode_stream(self, codes: Iterable[Tensor]) -> Iterator[Tensor]:
        return self.model.decode_stream(piece.to(self.device, torch.long) for piece in codes)
