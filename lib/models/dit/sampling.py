"""From a prompt to a video, with classifier-free guidance and a diffusers scheduler."""

from typing import Any

import torch
from torch import Tensor

from ...schemas.dit import SCHEDULERS, DiTConfig
from .diffusion import FIRST_BETA, LAST_BETA, STEPS
from .encoders import Encoders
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
def sample_latents(
    model: STDiT, encoders: Encoders, cfg: DiTConfig, prompt: str, seed: int
) -> Tensor:
    """[C, T, h, w]"""
    device = encoders.device
    generator = torch.Generator().manual_seed(seed)
    tokens, mask = (tensor[None].to(device) for tensor in encoders.tokenize(prompt))
    captions = encoders.embed(tokens, mask).float().expand(2, -1, -1), mask.expand(2, -1)
    dropped = torch.tensor([False, True], device=device)
    scheduler = make_scheduler(cfg.diffusion.kind, cfg.sample.scheduler)
    scheduler.set_timesteps(cfg.sample.steps, device=device)

    latents = torch.randn(1, *model.sizes.latent, generator=generator).to(device)
    for timestep in scheduler.timesteps:
        output = model(torch.cat([latents, latents]), timestep.expand(2), *captions, dropped)
        (cond, uncond), (variance, _) = (half.chunk(2) for half in output.chunk(2, 1))
        guided = uncond + cfg.sample.guidance * (cond - uncond)
        if cfg.sample.scheduler == "ddpm":
            guided = torch.cat([guided, variance], 1)
        latents = scheduler.step(guided, timestep, latents, generator=generator).prev_sample
    return latents[0]
