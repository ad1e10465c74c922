"""Tokenizers for images."""

from collections.abc import Sequence
from math import ceil
from typing import Annotated, Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field, model_validator
from torch import nn

from sb3_dtqn.nets.convolutions import MotionConv2d, conv_weights, make_conv, make_stem
from sb3_dtqn.nets.frames import Frames
from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.patches import NestedPatches
from sb3_dtqn.nets.scaling import Standardised
from sb3_dtqn.nets.tokens import PartOptions, Tokenizer, Tokens
from sb3_dtqn.spaces import as_box, frame_layout, has_frames, is_picture, is_sb3_image
from sb3_dtqn.typed import Count, Flag, Positive, Settings

_IMAGE_CELLS = 15  # along the longer side, after the stem. Patches of three cells then give up to 25 tokens.
Stem = Annotated[
    Sequence[Annotated[Sequence[Count], Field(min_length=3, max_length=3)]], "a list of (channels, kernel, stride)"
]


class StemOptions(Settings):
    centre_pixels: Flag = False
    """Whether pixels are mapped to -1..1."""
    stem: Stem = ()
    """The first convolutions, each as `(channels, kernel, stride)`."""
    motion_gain: Positive = 1.0
    """The factor that magnifies motion, which is each frame's difference from the mean of the stack."""

    @model_validator(mode="after")
    def _skips_no_pixel(self) -> Self:
        if any(stride > kernel for _, kernel, stride in self.stem):
            raise ValueError(f"Each layer of stem must have stride <= kernel, not {self.stem}")
        return self


class PatchTokenizer(Tokenizer):
    """One token for each patch of the frames, or of their feature map if there is a stem."""

    class Options(StemOptions):
        patch_size: Count = 3
        """The side of a patch, in pixels or in cells of the stem's output."""
        per_frame: Flag = False
        """Whether each frame is cut into its own patches, and not the stack as one."""
        pad: Flag = True
        """Whether to pad a side that patches don't divide. False drops the rest, and warns."""

    def __init__(self, space: spaces.Space, width: int, options: Options) -> None:
        super().__init__()
        self.frames, self.options = Frames(space, options.centre_pixels), options
        planes, *sides = self.frames.shape
        self.groups, patch = planes if options.per_frame else 1, (width, options.patch_size, options.patch_size)
        self.cut = f"patch_size={options.patch_size} on {self.frames.shape} images"
        self.stem, shape = make_stem((planes // self.groups, sides[0], sides[1]), options.stem, options.motion_gain)
        check_weights(
            f"width={width} and patch_size={patch[1]} on {shape[0]:,} channels", conv_weights(shape[0], [patch])
        )
        self.embed, (_, *cells) = make_conv(shape, patch, 1.0 if options.stem else options.motion_gain, options.pad)
        self.layout = (self.groups, *cells) if self.groups > 1 else tuple(cells)
        plain = self.groups == 1 and not (self.frames.centre or self.frames.channels_last)
        self.nested = NestedPatches(self.convs, *sides) if plain and NestedPatches.suit(self.convs, sides[1]) else None

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [layer for layer in (*self.stem, self.embed) if isinstance(layer, nn.Conv2d)]

    def forward(self, images: th.Tensor) -> Tokens:
        """If ``nested`` is set, this also takes unscaled bytes under bfloat16 autocast on a CPU, which is faster."""
        if self.nested is not None and images.dtype == th.uint8 and th.is_autocast_enabled("cpu"):
            layers = [
                (conv.magnified() if isinstance(conv, MotionConv2d) else conv.weight, conv.bias) for conv in self.convs
            ]
            return Tokens(self.nested(self.frames.planes(images), layers))
        frames = self.frames(images)
        if self.groups > 1:
            frames = frames.reshape(-1, 1, *frames.shape[2:])
        cells = self.embed(self.stem(frames))  # (batch * groups, width, rows, columns)
        return Tokens(cells.permute(0, 2, 3, 1).reshape(-1, self.n_tokens, cells.shape[1]))


class ProjectionTokenizer(Tokenizer):
    """One token for each plane: a linear map of all its pixels."""

    class Options(Settings):
        centre_pixels: Flag = False
        """Whether pixels are mapped to -1..1."""
        standardise: Flag = False
        """For the projection: whether each pixel is scaled by its own mean and spread. Without that, a still background
    drowns out motion."""

    def __init__(self, space: spaces.Space, width: int, options: Options) -> None:
        super().__init__()
        self.frames = Frames(space, options.centre_pixels)
        planes, height, across = self.frames.shape
        self.layout, self.cut = (planes,), f"one token a plane on {self.frames.shape} images"
        check_weights(f"width={width} on frames of {height}x{across}", dense_weights([height * across, width]))
        embed = nn.Linear(height * across, width)
        self.embed = Standardised(embed, np.ones(height * across, bool)) if options.standardise else embed

    def forward(self, images: th.Tensor) -> Tokens:
        # The matrix product is several times slower on rows that aren't contiguous.
        return Tokens(self.embed(self.frames(images).flatten(2).contiguous()))


class ImageTokenizer(Tokenizer):
    """Cuts an image of any size, such as a Dict's key, into up to 25 tokens, as the small conv transformer does."""

    Options = PartOptions

    def __init__(self, space: spaces.Space, width: int, options: PartOptions) -> None:
        super().__init__()
        self.patches = PatchTokenizer(space, width, PatchTokenizer.Options(stem=image_stem(space)))
        self.patches.frames.scale |= is_sb3_image(space) and not options.normalize_images
        self.layout, self.cut = self.patches.layout, self.describe(space, options)

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        if not isinstance(space, spaces.Box) or not is_picture(space):
            return False
        return space.low.min() == 0 and not (space.dtype.kind != "f" and space.high.max() == 1)

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        if not has_frames(space):
            raise ValueError(f"An image is a Box of two to four axes, not {space}")
        return options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        planes, height, width = frame_layout(as_box(space)).shape
        return f"a {height}x{width} image with {planes} channel{'s' * (planes > 1)}"

    def forward(self, images: th.Tensor) -> Tokens:
        return self.patches(images)


def image_stem(space: spaces.Space) -> list[list[int]]:
    """The small conv transformer's stem, with its stride fitted to images of any size."""
    stride = ceil(max(frame_layout(as_box(space)).shape[1:]) / _IMAGE_CELLS)
    return [[32, stride, stride]]
