"""Residual vector quantization, with codebooks that follow running means and not gradients."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...schemas.codec import QuantizerConfig

KMEANS_ROUNDS = 10


def nearest(vectors: Tensor, codebook: Tensor, squared_norms: Tensor | None = None) -> Tensor:
    squared_norms = codebook.square().sum(1) if squared_norms is None else squared_norms
    return torch.addmm(squared_norms, vectors, codebook.T, alpha=-2).argmin(1)


def _totals(vectors: Tensor, codes: Tensor, size: int) -> Tensor:
    """For each code, the sum of its vectors and then their number: [size, dimension + 1]."""
    counted = F.pad(vectors, (0, 1), value=1)
    return counted.new_zeros(size, counted.shape[1]).index_add_(0, codes, counted)


class ResidualQuantizer(nn.Module):
    codebooks: Tensor  # [stages, size, dimension]
    usage: Tensor  # [stages, size]; a running share of the vectors, scaled so that its mean is 1
    started: Tensor  # whether the codebooks have learned anything
    seen: Tensor  # this step's totals on this rank

    def __init__(self, stages: int, size: int, dimension: int) -> None:
        super().__init__()
        self.register_buffer("codebooks", torch.zeros(stages, size, dimension))
        self.register_buffer("usage", torch.ones(stages, size))
        self.register_buffer("started", torch.tensor(False))
        self.register_buffer("seen", torch.zeros(stages, size, dimension + 1), persistent=False)

    @torch.no_grad()
    def encode(self, latent: Tensor, stages: int | None = None, learn: bool = False) -> Tensor:
        """[B, dimension, frames] to codes [B, stages, frames]."""
        residual = rearrange(latent.float(), "b d t -> (b t) d")
        codebooks = self.codebooks[:stages]
        residuals = []
        codes = []
        # Stages go one after another, in small kernels, so all else stays out of this loop.
        with torch.autocast(latent.device.type, enabled=False):
            for codebook, squared_norms in zip(codebooks, codebooks.square().sum(2), strict=True):
                codes.append(nearest(residual, codebook, squared_norms))
                if learn:
                    residuals.append(residual)
                residual = residual - codebook[codes[-1]]
        stacked = torch.stack(codes)  # [stages, B x frames]
        if learn:
            self._note(torch.cat(residuals), stacked)
        return rearrange(stacked, "q (b t) -> b q t", b=len(latent))

    def _note(self, residuals: Tensor, codes: Tensor) -> None:
        seen = self.seen[: len(codes)].flatten(0, 1)
        firsts = torch.arange(0, len(seen), self.seen.shape[1], device=codes.device)
        seen += _totals(residuals, (firsts[:, None] + codes).flatten(), len(seen))

    def _vectors(self, codes: Tensor) -> Tensor:
        stages = torch.arange(codes.shape[1], device=codes.device)[:, None]
        return rearrange(self.codebooks[stages, codes], "b q t d -> b q d t")

    def decode(self, codes: Tensor) -> Tensor:
        return self._vectors(codes).sum(1)

    def forward(self, latent: Tensor, stages: Tensor) -> tuple[Tensor, Tensor]:
        """The latent after each item's number of `stages`, and the commitment loss."""
        latent = latent.float()
        partial = self._vectors(self.encode(latent, learn=self.training)).cumsum(1)  # [B, Q, D, T]
        errors = (partial - latent[:, None]).square().mean((2, 3))
        used = torch.arange(errors.shape[1], device=stages.device) < stages[:, None]
        quantized = partial[torch.arange(len(stages), device=stages.device), stages - 1]
        return latent + (quantized - latent).detach(), ((errors * used).sum(1) / stages).mean()

    @torch.no_grad()
    def update(self, cfg: QuantizerConfig, seed: int, finite: Tensor) -> Tensor:
        """Learns from all ranks' vectors since the last call. Returns how many codes it revived."""
        dist.all_reduce(self.seen)
        sums = self.seen[..., :-1]
        counts = self.seen[..., -1]
        means = sums / counts.clamp(min=1)[..., None]
        fresh = (1 - cfg.decay) * counts / counts.mean(1, keepdim=True)
        usage = cfg.decay * self.usage + fresh
        codebooks = self.codebooks.lerp(means, (fresh / usage.clamp(min=1e-12))[..., None])

        # A dead code moves to where a live one's vectors fell this step, drawn by their number.
        # That needs only the summed totals, so every rank and every layout does the same.
        noise = torch.empty(counts.shape, pin_memory=counts.is_cuda)
        noise.exponential_(generator=torch.Generator().manual_seed(seed))
        donors = (counts / noise.to(counts.device, non_blocking=True)).argsort(1, descending=True)
        dead = usage < cfg.dead_below
        donors = donors.gather(1, (dead.cumsum(1) - 1).clamp(min=0))
        revived = dead & (counts.gather(1, donors) > 0)
        codebooks = means.take_along_dim(donors[..., None], 1).where(revived[..., None], codebooks)

        self.codebooks.copy_(codebooks.where(finite, self.codebooks))
        self.usage.copy_(usage.masked_fill(revived, 1).where(finite, self.usage))
        self.started |= finite
        self.seen.zero_()
        return (revived & finite).sum()

    @torch.no_grad()
    def fit(self, residual: Tensor) -> None:
        """k-means on [vectors, dimension], stage by stage. Every rank takes rank 0's result."""
        generator = torch.Generator().manual_seed(0)
        size = self.codebooks.shape[1]
        for codebook in self.codebooks:
            codebook.copy_(residual[torch.randperm(len(residual), generator=generator)[:size]])
            for _ in range(KMEANS_ROUNDS):
                totals = _totals(residual, nearest(residual, codebook), size)
                counts = totals[:, -1:]
                codebook.copy_((totals[:, :-1] / counts).where(counts > 0, codebook))
            residual = residual - codebook[nearest(residual, codebook)]
        dist.broadcast(self.codebooks, 0)
