"""A trained diffusion transformer: text to video."""

from copy import deepcopy

import torch
from torch import Tensor

from ..distributed import auto_dtype
from ..models.dit.formats import load_dit
from ..models.dit.sampling import sample_latents
from ..models.saved import SavedModel
from ..schemas.dit import DiTConfig


class VideoGenerator:
    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self.saved = saved
        self.cfg = saved.cfg(DiTConfig, "dit")
        self.device = device
        self.dtype = auto_dtype(device) if self.cfg.run.mixed_precision_training else torch.float32
        self.model, self.encoders = load_dit(saved, device, self.dtype)
        self.fps = self.cfg.sample.fps

    def generate(
        self,
        prompt: str,
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
        scheduler: str | None = None,
    ) -> Tensor:
        """Frames [T, 3, H, W] in 0 to 1. What is not given is as in the run's `sample` section."""
        cfg = deepcopy(self.cfg)
        given = {"steps": steps, "guidance": guidance, "scheduler": scheduler and scheduler.lower()}
        vars(cfg.sample).update({key: value for key, value in given.items() if value is not None})
        cfg.sample.check(cfg.diffusion.kind)
        text, mask = self.encoders.embed([prompt])
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            latents = sample_latents(self.model, cfg, text.float(), mask, seed)
        return self.encoders.decode(latents)
