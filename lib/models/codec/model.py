"""The codec: encoder, quantizer and decoder."""

from collections.abc import Iterable, Iterator

import torch
from einops import rearrange
from torch import Tensor, nn

from ...distributed import eager_mode
from ...schemas.codec import CodecModelConfig
from .encodec import build_decoder, build_encoder
from .quantizer import ResidualQuantizer


class Codec(nn.Module):
    def __init__(self, cfg: CodecModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder = build_encoder(cfg)
        self.decoder = build_decoder(cfg)
        self.quantizer = ResidualQuantizer(cfg.codebooks, cfg.codebook_size, cfg.dimension)

    @property
    def device(self) -> torch.device:
        return self.quantizer.usage.device

    def forward(self, wave: Tensor, codebooks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The reconstruction [B, channels, samples] and the commitment loss.

        Each item goes through its number of `codebooks` [B]; with None, through no quantizer.
        """
        latent = self.encoder(wave)
        commitment = wave.new_zeros(())
        if codebooks is not None:
            latent, commitment = self.quantizer(latent, codebooks)
        return self.decoder(latent)[..., : wave.shape[-1]].float(), commitment

    @torch.no_grad()
    def encode_stream(self, pieces: Iterable[Tensor], codebooks: int) -> Iterator[Tensor]:
        """Pieces [B, channels, samples] of any length to codes [B, codebooks, frames]."""
        for latent in self.encoder.stream(pieces):
            yield self.quantizer.encode(latent, codebooks)

    @torch.no_grad()
    def decode_stream(self, codes: Iterable[Tensor]) -> Iterator[Tensor]:
        yield from self.decoder.stream(map(self.quantizer.decode, codes))

    @torch.no_grad()
    @eager_mode()
    def kmeans_init(self, waves: list[Tensor]) -> None:
        """Fits the codebooks to segments [channels, samples]. A collective."""
        latents = [self.encoder(wave[None].to(self.device))[0] for wave in waves]
        self.quantizer.fit(rearrange(latents, "n d t -> (n t) d"))
