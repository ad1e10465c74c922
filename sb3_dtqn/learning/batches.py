"""From a sampled batch on the host to one that the network can take."""

from typing import Any

import cv2
import numpy as np
import torch as th


def shift_images(images: np.ndarray, offsets: np.ndarray, limit: int) -> np.ndarray:
    """Moves each image by its own (down, right) offset of at most ``limit`` pixels, repeating the edges.

    :param images: (batch, height, width, channels)
    """
    shifted = np.empty_like(images)
    _, height, width, channels = images.shape
    for i, (top, left) in enumerate((limit - offsets).tolist()):
        padded = cv2.copyMakeBorder(images[i], limit, limit, limit, limit, cv2.BORDER_REPLICATE)
        shifted[i] = padded[top : top + height, left : left + width].reshape(height, width, channels)
    return shifted


def prepare_images(images: th.Tensor, random_shift: int, device: th.device) -> th.Tensor:
    """Shifts uint8 images (batch, channels, height, width) and moves them to the device, channels last in memory."""
    pixels = np.stack(list(images.numpy().swapaxes(0, 1)), axis=-1)  # several times faster than a strided copy
    if random_shift:
        pixels = shift_images(
            pixels, np.random.randint(-random_shift, random_shift + 1, (len(pixels), 2)), random_shift
        )
    return to_device(th.from_numpy(pixels), device).permute(0, 3, 1, 2)


def to_device(values: Any, device: th.device) -> Any:
    """Moves a tensor, or a dict of them, without waiting for a GPU."""
    if isinstance(values, dict):
        return {key: to_device(value, device) for key, value in values.items()}
    if values is None:
        return None
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)
