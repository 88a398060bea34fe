"""Images as tensors."""

import numpy as np
from torch import Tensor


def to_frames(images: Tensor) -> np.ndarray:
    """[N, 3, H, W] in 0 to 1 to uint8 [N, H, W, 3]."""
    return (255 * images).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()


def to_grey(rgb: Tensor) -> Tensor:
    """[..., 3] to float luma [...]."""
    red, green, blue = rgb.unbind(-1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
