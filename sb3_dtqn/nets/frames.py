"""Brings every accepted image layout to one form."""

import warnings

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dtqn.spaces import frame_layout, has_frames

_WANTED = (
    "images: a Box of shape (height, width), (channels, height, width), (height, width, channels), "
    "or a stack of either of the last two"
)


class Frames(nn.Module):
    """Turns what SB3 hands an extractor into (batch, planes, height, width), scaled exactly once.

    A plane is one grey frame, or one colour channel of a frame.

    :param space: the observation space
    :param centre: map pixels from 0..1 to -1..1, which is the paper's mean and deviation of 0.5
    """

    def __init__(self, space: spaces.Space, centre: bool = False) -> None:
        super().__init__()
        if isinstance(space, spaces.Dict):
            raise ValueError(
                f"This extractor takes {_WANTED}. It got a Dict with keys {list(space)}: "
                'pick the image out with a wrapper, or use "MultiInputPolicy" and its default extractor.'
            )
        if not (isinstance(space, spaces.Box) and has_frames(space)):
            raise ValueError(f'This extractor takes {_WANTED}. It got {space}: use "MlpPolicy" for flat observations.')

        self.shape, self.channels_last, self.scale = frame_layout(space)
        if np.isinf(space.high).any():
            warnings.warn(
                "These images have no upper bound, so they aren't scaled: give 0-255 pixels high=255", stacklevel=2
            )
        self.centre = centre

    def forward(self, observations: th.Tensor) -> th.Tensor:
        frames = observations.movedim(-1, -3) if self.channels_last else observations
        if frames.shape[1:] != self.shape:
            frames = frames.reshape(-1, *self.shape)
        if self.scale:
            frames = frames / 255
        if self.centre:
            frames = 2 * frames - 1
        # Convolutions run much faster in this layout, on CPUs and GPUs alike.
        return frames.contiguous(memory_format=th.channels_last)
