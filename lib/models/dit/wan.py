"""diffusers' WanTransformer3DModel as a denoiser, whole or with LoRA."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from einops import repeat
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...distributed import eager_mode, gather
from ...schemas.dit import DiTConfig
from ...weights import is_sharded, load_weights
from ..pretrained import load_pretrained
from .denoiser import Denoiser, Sizes
from .lora import adapter_of, add_lora


def _without_autocast(layer: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return type(layer).forward(layer, x)


class Wan(Denoiser):
    keeps_dtypes = True  # its norms, modulation and time embedder are fp32 beside a bf16 base

    def __init__(
        self, cfg: DiTConfig, sizes: Sizes, device: torch.device, dtype: torch.dtype
    ) -> None:
        from diffusers import WanTransformer3DModel
        from huggingface_hub.constants import HF_HUB_OFFLINE

        super().__init__()
        self.sizes = sizes
        self.has_lora = cfg.lora.rank > 0
        self.dtype = dtype if self.has_lora else torch.float32
        options = {"subfolder": "transformer", "torch_dtype": self.dtype, "device_map": device}
        options["local_files_only"] = HF_HUB_OFFLINE  # or it still asks the hub for the shards
        name = cfg.model.pretrained
        transformer = load_pretrained(WanTransformer3DModel, name, "model.pretrained", **options)
        self.transformer = transformer.to(device)  # device_map leaves the rotary tables behind
        embedder = transformer.condition_embedder.time_embedder
        embedder.forward = functools.partial(_without_autocast, embedder)  # as in the pipeline
        if self.has_lora:
            add_lora(transformer, cfg.lora.rank)
        if cfg.model.gradient_checkpointing:
            recomputed = set(self.blocks[: cfg.model.recomputed_blocks or None])

            def run(block: nn.Module, *inputs: Any) -> Tensor:
                saving = block in recomputed
                return checkpoint(block, *inputs, use_reentrant=False) if saving else block(*inputs)

            transformer.enable_gradient_checkpointing(run)
        self.train()

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.transformer.blocks

    @property
    def stored(self) -> nn.Module:
        return adapter_of(self.transformer) if self.has_lora else self.transformer

    def forward(
        self, latents: Tensor, timesteps: Tensor, text: Tensor, mask: Tensor, dropped: Tensor
    ) -> Tensor:
        """Wan attends to all of the text, and the encoders have emptied dropped captions."""
        if timesteps.dim() == 2:
            _, patch_height, patch_width = self.transformer.config.patch_size
            patches = latents.shape[3] // patch_height * (latents.shape[4] // patch_width)
            timesteps = repeat(timesteps, "b t -> b (t s)", s=patches)
        output = self.transformer(latents.to(self.dtype), timesteps, text.to(self.dtype))
        return output.sample.float()

    @contextlib.contextmanager
    def averaged(self, ema: nn.Module) -> Iterator[Denoiser]:
        """The average stands in for the trained weights, as a second base would not fit."""
        stored = self.stored
        trained = {name: tensor.clone() for name, tensor in stored.state_dict().items()}
        load_weights(stored, ema.state_dict(), "the EMA")
        sharded = is_sharded(next(self.parameters()))
        with self._ranks_in_step() if sharded else contextlib.nullcontext():
            yield self.eval()
        stored.load_state_dict(trained)
        self.train()

    @contextlib.contextmanager
    def _ranks_in_step(self) -> Iterator[None]:
        """A sharded pass needs every rank, so those that are done run tiny ones until all are."""

        def announce(*_: Any) -> None:
            gather(True)

        with self.register_forward_pre_hook(announce, prepend=True):
            yield
        device = self.transformer.device
        channels, *_ = self.sizes.latent
        latents = torch.zeros(1, channels, *self.transformer.config.patch_size, device=device)
        text = torch.zeros(1, *self.sizes.text, device=device)
        with torch.no_grad(), eager_mode():
            while any(gather(False)):
                self(latents, torch.zeros(1, device=device), text, None, None)
        self.reshard()  # type: ignore[operator]
