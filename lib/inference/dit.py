"""A trained diffusion transformer: text, or text and an image, to video."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from .. import media
from ..datasets.buckets import Buckets
from ..distributed import auto_dtype
from ..errors import require
from ..models.dit.formats import load_dit
from ..models.dit.sampling import sample_latents
from ..models.saved import SavedModel
from ..schemas.dit import DiTConfig, Shape


class VideoGenerator:
    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self.saved = saved
        self.cfg = saved.cfg(DiTConfig, "dit")
        self.device = device
        self.dtype = auto_dtype(device) if self.cfg.run.mixed_precision_training else torch.float32
        self.model, self.encoders = load_dit(saved, device, self.dtype)
        self.fps = self.cfg.sample_fps

    def generate(
        self,
        prompt: str,
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
        scheduler: str | None = None,
        *,
        negative_prompt: str | None = None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        image: Path | str | None = None,
    ) -> Tensor:
        """Frames [T, 3, H, W] in 0 to 1. What is not given is as in the run's config.

        `image` is a file, which becomes the first frame and chooses among the run's sizes.
        """
        cfg = deepcopy(self.cfg)
        given = {
            "steps": steps,
            "guidance": guidance,
            "scheduler": scheduler and scheduler.lower(),
            "negative_prompt": negative_prompt,
        }
        vars(cfg.sample).update({key: value for key, value in given.items() if value is not None})
        cfg.sample.check(cfg.diffusion.kind)

        size = cfg.data.height, cfg.data.width
        if image:
            require(
                cfg.diffusion.first_frame or self.encoders.takes_first_frame,
                f"{self.saved.source} takes no image; that needs Wan, trained with "
                "diffusion.first_frame above 0",
            )
            size = Buckets(cfg.data, self.encoders.grid).size_for(
                *media.read_image(image).shape[:2]
            )
        sides = {"frames": num_frames, "height": height, "width": width}
        shape = Shape(cfg.data.num_frames, *size)
        shape = shape._replace(**{name: n for name, n in sides.items() if n is not None})
        self.encoders.grid.check(shape, "")
        first = torch.tensor(media.read_image(image, shape[1:]).copy()) if image else None
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            latents = sample_latents(self.model, self.encoders, cfg, prompt, seed, shape, first)
        return self.encoders.decode(latents)
