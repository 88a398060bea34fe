"""The codec: encoder, quantiser and decoder."""

import math
from collections.abc import Iterable, Iterator

import torch
from einops import rearrange
from torch import Tensor, nn

from lib.datasets.base import FileDataset
from lib.distributed import gather_by_index
from lib.models.quantizer import ResidualQuantizer
from lib.models.seanet import build_decoder, build_encoder
from lib.schemas.codec import CodecModelConfig

VECTORS_PER_CODE = 8  # for k-means


class Codec(nn.Module):
    def __init__(self, cfg: CodecModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder, self.decoder = build_encoder(cfg), build_decoder(cfg)
        self.quantizer = ResidualQuantizer(cfg.codebooks, cfg.codebook_size, cfg.dimension)

    def forward(self, wave: Tensor, codebooks: Tensor | None) -> tuple[Tensor, Tensor]:
        """[B, channels, samples] rebuilt through each item's number of codebooks (None: without
        the quantiser), and the commitment loss."""
        latent, commitment = self.encoder(wave), wave.new_zeros(())
        if codebooks is not None:
            latent, commitment = self.quantizer(latent, codebooks)
        return self.decoder(latent)[..., : wave.shape[-1]].float(), commitment

    @torch.no_grad()
    def encode(self, pieces: Iterable[Tensor], codebooks: int) -> Iterator[Tensor]:
        """Pieces [B, channels, samples] of any length to codes [B, codebooks, frames]."""
        for latent in self.encoder.stream(pieces):
            yield self.quantizer.encode(latent, codebooks)

    @torch.no_grad()
    def decode(self, codes: Iterable[Tensor]) -> Iterator[Tensor]:
        yield from self.decoder.stream(map(self.quantizer.decode, codes))

    @torch.no_grad()
    def start_codebooks(self, dataset: FileDataset, samples: int) -> None:
        """Fits them to training clips of this length, unless they have learned. A collective."""
        if self.quantizer.started:
            return
        frames, latents = math.ceil(samples / self.cfg.hop), {}
        clips = math.ceil(VECTORS_PER_CODE * self.cfg.codebook_size / frames)
        device = self.quantizer.usage.device
        for number, item in dataset.fixed_items(clips):
            latents[number] = self.encoder(item["wave"][None].to(device))[0].cpu()
        vectors = rearrange(gather_by_index(latents), "n d t -> (n t) d")
        self.quantizer.fit(vectors.to(device))
