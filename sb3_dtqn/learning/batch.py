"""Turns trajectories from the replay buffer, on the host, into a batch of tensors on the device."""

from typing import Any, NamedTuple

import cv2
import numpy as np
import torch as th

from sb3_dtqn.actions import Choices
from sb3_dtqn.replay.trajectories import Returns, Trajectories
from sb3_dtqn.spaces import MASK


class Batch(NamedTuple):
    """``Trajectories`` and their ``Returns``, as tensors."""

    observations: Any
    next_observations: Any
    valid: th.Tensor | None  # (batch, steps): which steps of a window aren't padding; None without windows
    columns: th.Tensor  # (batch, steps, choices): the columns of the options that were taken
    options: th.Tensor | None  # as in ``Choices``, if there are several choices
    weights: th.Tensor | None  # (batch,)
    lost_life: th.Tensor | None  # (batch,)
    masks: th.Tensor | None  # (batch, steps, columns)
    is_new: th.Tensor | None  # (batch,)
    rewards: th.Tensor  # (batch, steps), like the next three
    discounts: th.Tensor
    dones: th.Tensor
    next_positions: th.Tensor
    next_masks: th.Tensor | None  # (batch, steps, columns)

    def mean_over_steps(self, values: th.Tensor) -> th.Tensor:
        """(..., batch, steps, choices) -> (..., batch)"""
        if self.valid is None:
            return values.mean(dim=(-2, -1))
        return th.where(self.valid, values.mean(dim=-1), 0).sum(dim=-1) / self.valid.sum(dim=-1)


def make_batch(
    drawn: Trajectories, returns: Returns, choices: Choices, device: th.device, random_shift: int | None, windows: bool
) -> Batch:
    """:param random_shift: the most pixels by which to shift uint8 images; None leaves observations as they are"""
    successors = _without_nan(drawn.next_observations, drawn.terminal)
    states = [
        _to_device(values, device)
        if random_shift is None
        else _to_device(shift_images(values, _offsets(len(values), random_shift)), device).permute(0, 3, 1, 2)
        for values in (drawn.observations, successors)
    ]
    columns = choices.columns(drawn.actions).clip(0, choices.n_columns - 1)  # a window's padding may be out of range
    options = choices.options if len(choices) > 1 else None
    arrays = columns, options, drawn.weights, drawn.lost_life, drawn.masks, drawn.is_new
    valid = states[0][MASK] > 0 if windows else None
    return Batch._make([*states, valid, *(_to_device(values, device) for values in (*arrays, *returns))])


def _without_nan(observations: Any, terminal: np.ndarray) -> Any:
    """Zeroes NaN and infinity in terminal observations. No target needs their values, so they may hold anything."""
    if isinstance(observations, dict):
        return {key: _without_nan(part, terminal) for key, part in observations.items()}
    if observations.dtype.kind != "f" or np.isfinite(last := observations[terminal]).all():
        return observations
    observations = observations.copy()
    observations[terminal] = np.nan_to_num(last, posinf=0, neginf=0)
    return observations


def _offsets(n: int, limit: int) -> np.ndarray:
    return np.random.randint(-limit, limit + 1, (n, 2)) if limit else np.zeros((n, 2), int)


def shift_images(images: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Shifts each image by its own (down, right) offset, repeating the edges. The result is channels-last for speed.

    :param images: (batch, channels, height, width)
    :return: (batch, height, width, channels)
    """
    _, channels, height, width = images.shape
    shifted = np.empty((len(images), height, width, channels), images.dtype)
    reach = np.array([height, width]) - 1
    margins = np.maximum(offsets.clip(-reach, reach)[..., None] * [1, -1], 0).reshape(-1, 4).tolist()
    for image, result, (top, bottom, left, right) in zip(images, shifted, margins, strict=True):
        kept = cv2.merge(tuple(image))[bottom : height - top, right : width - left]
        cv2.copyMakeBorder(kept, top, bottom, left, right, cv2.BORDER_REPLICATE, result)
    return shifted


def _to_device(values: Any, device: th.device) -> Any:
    """Moves an array, or a dict of arrays, to the device without waiting for a GPU."""
    if isinstance(values, dict):
        return {key: _to_device(value, device) for key, value in values.items()}
    if values is None:
        return None
    tensor = th.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
