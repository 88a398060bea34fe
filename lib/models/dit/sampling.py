"""From a prompt to a video, with classifier-free guidance and a diffusers scheduler."""

from typing import Any

import torch
from torch import Tensor

from ...schemas.dit import SCHEDULERS, DiTConfig
from .diffusion import FIRST_BETA, LAST_BETA, STEPS
from .stdit import STDiT


def make_scheduler(kind: str, name: str) -> Any:
    import diffusers

    name = name or SCHEDULERS[kind][0]
    if name == "euler":
        return diffusers.FlowMatchEulerDiscreteScheduler(STEPS)
    if kind == "flow":
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        return diffusers.DPMSolverMultistepScheduler(STEPS, **flow)
    schedule = STEPS, FIRST_BETA, LAST_BETA, "linear"
    options = {"clip_sample": False, "timestep_spacing": "trailing"}  # latents leave [-1, 1]
    if name == "ddpm":
        return diffusers.DDPMScheduler(*schedule, variance_type="learned_range", **options)
    if name == "ddim":
        return diffusers.DDIMScheduler(*schedule, **options)
    return diffusers.DPMSolverMultistepScheduler(*schedule)


@torch.no_grad()
def sample_latents(model: STDiT, cfg: DiTConfig, text: Tensor, mask: Tensor, seed: int) -> Tensor:
    """From one caption's text [1, tokens, channels] and mask [1, tokens] to [C, T, h, w]."""
    generator = torch.Generator().manual_seed(seed)
    text = text.expand(2, -1, -1)
    mask = mask.expand(2, -1)
    dropped = torch.tensor([False, True], device=text.device)
    scheduler = make_scheduler(cfg.diffusion.kind, cfg.sample.scheduler)
    scheduler.set_timesteps(cfg.sample.steps, device=text.device)

    latents = torch.randn(1, *model.sizes.latent, generator=generator).to(text.device)
    for timestep in scheduler.timesteps:
        output = model(torch.cat([latents, latents]), timestep.expand(2), text, mask, dropped)
        prediction, variance = output.chunk(2, dim=1)
        cond, uncond = prediction.chunk(2, dim=0)
        guided = uncond + cfg.sample.guidance * (cond - uncond)  # Ho and Salimans, 2022
        if cfg.sample.scheduler == "ddpm":
            guided = torch.cat([guided, variance[:1]], 1)
        latents = scheduler.step(guided, timestep, latents, generator=generator).prev_sample
    return latents[0]
