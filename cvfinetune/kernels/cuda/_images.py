"""Images that travel as bytes, a quarter of their size in float32, and are normalised here."""

from collections.abc import Sequence

import cupy
import cupyx
import numpy as np

# Rounded after each step, as NumPy does it on the host.
_normalize = cupy.ElementwiseKernel(
    "uint8 pixel, float32 scale, float32 shift",
    "float32 value",
    "value = __fsub_rn(__fmul_rn(float(pixel), scale), shift)",
    "cvfinetune_normalize",
)


def upload_images(
    images: Sequence[np.ndarray],
    scales: cupy.ndarray,
    shifts: cupy.ndarray,
    mirror: bool,
    reverse_channels: bool,
) -> cupy.ndarray:
    """From uint8 of shape (H, W, 3) to float32 of shape (N, 3, H, W), channels-last in memory."""
    staged = cupyx.empty_pinned((len(images), *images[0].shape), np.uint8)
    pixels = cupy.asarray(np.stack(images, out=staged))
    pixels = pixels[:, :, :: -1 if mirror else 1, :: -1 if reverse_channels else 1]
    values = _normalize(pixels, scales, shifts, cupy.empty(pixels.shape, np.float32))
    return values.transpose(0, 3, 1, 2)
