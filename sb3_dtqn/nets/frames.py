"""Brings every accepted image layout to one form."""

import warnings
from math import prod

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dtqn.spaces import frame_layout, has_frames, is_sprites

_WANTED = (
    "images: a Box of shape (height, width), (channels, height, width), (height, width, channels), "
    "or a stack of either of the last two"
)


class Frames(nn.Module):
    """Turns what SB3 hands an extractor into (batch, planes, height, width), scaled exactly once.

    A plane is one grey frame, or one colour channel of a frame.

    :param space: the observation space
    :param centre: map pixels from 0..1 to -1..1, as the paper's normalisation with mean and deviation 0.5 does
    """

    def __init__(self, space: spaces.Space, centre: bool = False) -> None:
        super().__init__()
        if isinstance(space, spaces.Dict):
            raise ValueError(
                f"This extractor takes {_WANTED}. It got a Dict with keys {list(space)}: "
                'use "AutoPolicy", or "MultiInputPolicy" with DictDTQNExtractor or its default extractor.'
            )
        if is_sprites(space):
            raise ValueError(
                "This extractor takes images, but the environment gives lists of sprites. For pixels, use or extend "
                "the config dtqn/conv, or use make_atari(ID). For sprites, use SpriteDTQNExtractor."
            )
        if not (isinstance(space, spaces.Box) and has_frames(space)):
            raise ValueError(f'This extractor takes {_WANTED}. It got {space}: use "MlpPolicy" for flat observations.')

        self.shape, self.channels_last, self.scale = frame_layout(space)
        if np.isinf(space.high).any():
            warnings.warn(
                "These images have no upper bound, so they aren't scaled: give 0-255 pixels high=255", stacklevel=2
            )
        self.centre, self.space_shape = centre, space.shape

    def planes(self, observations: th.Tensor) -> th.Tensor:
        """Rearranges observations to (batch, planes, height, width). Its checks read only shapes, and compile away."""
        frames = observations.movedim(-1, -3) if self.channels_last and observations.ndim > 2 else observations
        if frames.shape[1:] == self.shape:
            return frames
        # Reshaping is safe only if a row, a plane and a stack each span a whole number of a sample's trailing axes.
        spans = [prod(frames.shape[axis:]) for axis in range(1, frames.ndim + 1)]
        # This avoids `in`, which torch.compile gets wrong on symbolic sizes.
        fits = all(any(prod(self.shape[axis:]) == span for span in spans) for axis in range(3))
        if not fits and observations.shape != self.space_shape:
            raise ValueError(
                f"This extractor was built for observations of shape {self.space_shape}, but got a batch of shape "
                f"{tuple(observations.shape)}: put the batch first, and the other axes in that order"
            )
        return frames.reshape(-1, *self.shape)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        frames = self.planes(observations)
        if self.scale:
            frames = frames / 255
        if self.centre:
            frames = 2 * frames - 1
        # Convolutions run much faster in this layout, on CPUs and GPUs alike.
        return frames.contiguous(memory_format=th.channels_last)
