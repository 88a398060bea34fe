"""Scenes of Gaussians. As a program, it renders a file of them in Triton's interpreter.

The interpreter is chosen before Triton is imported, and so needs a process of its own.
"""

import sys
from unittest import mock

import torch

from lib.models.avatar.rasterizer import splat

CAMERAS = torch.tensor([[1.1, 0.9, 0.3, 0.65], [0.8, 0.8, 0.5, 0.5]])  # the first is off centre


def scene(seed, count=14):
    torch.manual_seed(seed)
    means = torch.randn(2, count, 3) * torch.tensor([0.5, 0.5, 0.3]) + torch.tensor([0, 0, 1.2])
    means[:, 0, 2], means[:, 1, 0] = -1, 1.5  # one behind the camera, one far to the side
    axes, opacities = 0.12 * torch.randn(2, count, 3, 3), torch.rand(2, count)
    axes[:, 1] *= 4
    opacities[:, 2], opacities[:, 3] = 1, 0.003
    return means, axes, opacities, torch.rand(2, count, 3)


def image_and_gradients(function, gaussians, size, *options):
    leaves = means, axes, opacities, colours = [x.clone().requires_grad_() for x in gaussians]
    image = function(means, axes @ axes.mT, opacities, colours, CAMERAS.to(means), size, *options)
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    return [image, *torch.autograd.grad(image, leaves, weights.to(image))]


if __name__ == "__main__":
    results = {}
    for name, (gaussians, size, words) in torch.load(sys.argv[1]).items():
        with mock.patch("lib.models.avatar.splat_triton.WORDS", words):
            results[name] = image_and_gradients(splat, gaussians, size, "triton")
    torch.save(results, sys.argv[2])
