"""From frames (batch, planes, height, width) to tokens (batch, tokens, width)."""

import warnings
from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.checks import check_memory
from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.patches import NestedPatches
from sb3_dtqn.nets.scaling import Standardised

Shape = tuple[int, int, int]  # channels, height, width
ConvSpec = Sequence[int]  # channels, kernel, stride


class MotionConv2d(nn.Conv2d):
    """A convolution that sees each plane's difference from the stack's mean ``gain`` times larger.

    What moves in a game is a few dim pixels on a still background, and is otherwise slow to be noticed.
    The map is linear and invertible, so it loses nothing, and applying it to the weights makes it free.
    """

    gain = 1.0

    def forward(self, frames: th.Tensor) -> th.Tensor:
        if th.is_autocast_enabled(frames.device.type):
            # The magnified weights cancel on a still background, which bfloat16 does coarsely.
            with th.autocast(frames.device.type, enabled=False):
                return F.conv2d(frames.float(), self.magnified(), self.bias, self.stride, self.padding)
        return F.conv2d(frames, self.magnified(), self.bias, self.stride, self.padding)

    def magnified(self) -> th.Tensor:
        return self.weight.mean(dim=1, keepdim=True).lerp(self.weight, self.gain)


def make_conv(shape: Shape, spec: ConvSpec, motion_gain: float = 1.0, pad: bool = True) -> tuple[nn.Conv2d, Shape]:
    """A convolution with just enough padding to see every pixel, and the shape of its output."""
    channels, kernel, stride = spec
    padding, cells = [], []
    for side in shape[1:]:
        missing = kernel - side if side < kernel else (kernel - side) % stride
        if missing and side > kernel and not pad:
            warnings.warn(
                f"As in the paper, {kernel}-pixel patches leave the last {stride - missing} of {side} pixels unseen. "
                "Pass pad=True to the extractor to see them all.",
                stacklevel=2,
            )
            missing = 0
        padding.append((missing + 1) // 2)
        cells.append((side + 2 * padding[-1] - kernel) // stride + 1)
    conv = (nn.Conv2d if motion_gain == 1 else MotionConv2d)(
        shape[0], channels, kernel, stride, (padding[0], padding[1])
    )
    if isinstance(conv, MotionConv2d):
        conv.gain = motion_gain
    return conv, (channels, cells[0], cells[1])


def _conv_weights(channels: int, specs: Sequence[ConvSpec]) -> int:
    inputs = [channels, *(spec[0] for spec in specs)]
    return sum(int(before) * int(spec[0]) * int(spec[1]) ** 2 for before, spec in zip(inputs, specs, strict=False))


def make_stem(
    shape: Shape, specs: Sequence[ConvSpec], motion_gain: float, norm: Callable[[int], nn.Module] | None = None
) -> tuple[nn.Sequential, Shape]:
    """Convolutions with ReLUs, and the shape of their output."""
    check_weights(f"stem={list(specs)}", _conv_weights(shape[0], specs))
    layers = nn.Sequential()
    for spec in specs:
        conv, shape = make_conv(shape, spec, 1.0 if layers else motion_gain)
        check_memory(f"One image's feature map under stem={list(specs)}", 4 * prod(map(int, shape)))
        layers.extend([conv, *([norm(shape[0])] if norm else []), nn.ReLU(inplace=True)])
    return layers, shape


class PatchTokenizer(nn.Module):
    """One token for each patch of the frames or, behind a stem, of their feature map.

    :param patch: the token width, the patch size and the distance between patches
    :param per_frame: cut each plane into its own patches, not the whole stack at once
    """

    def __init__(
        self, shape: Shape, patch: ConvSpec, stem: Sequence[ConvSpec], per_frame: bool, motion_gain: float, pad: bool
    ) -> None:
        super().__init__()
        self.groups, (_, height, width) = shape[0] if per_frame else 1, shape
        self.stem, shape = make_stem((shape[0] // self.groups, *shape[1:]), stem, motion_gain)
        settings = f"width={patch[0]} and patch_size={patch[1]} on {shape[0]:,} channels"
        check_weights(settings, _conv_weights(shape[0], [patch]))
        self.embed, (_, rows, columns) = make_conv(shape, patch, 1.0 if stem else motion_gain, pad)
        self.layout, self.n_tokens = (rows, columns), self.groups * rows * columns
        suits = self.groups == 1 and NestedPatches.suit(self.convs, width)
        self.nested = NestedPatches(self.convs, height, width) if suits else None

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [layer for layer in (*self.stem, self.embed) if isinstance(layer, nn.Conv2d)]

    def forward_bytes(self, pixels: th.Tensor) -> th.Tensor:
        """As ``forward(pixels / 255)``, in bfloat16."""
        assert self.nested is not None
        layers = [
            (conv.magnified() if isinstance(conv, MotionConv2d) else conv.weight, conv.bias) for conv in self.convs
        ]
        return self.nested(pixels, layers)

    def forward(self, frames: th.Tensor) -> th.Tensor:
        if self.groups > 1:
            frames = frames.reshape(-1, 1, *frames.shape[2:])
        cells = self.embed(self.stem(frames))  # (batch * groups, width, rows, columns)
        return cells.permute(0, 2, 3, 1).reshape(-1, self.n_tokens, cells.shape[1])


class ProjectionTokenizer(nn.Module):
    """One token for each plane: a linear map of all its pixels.

    :param standardise: scale each pixel by its own mean and spread. Otherwise the still background makes up nearly
        all of a token, since every step of the optimizer moves the weights of its thousands of pixels together.
    """

    def __init__(self, shape: Shape, width: int, standardise: bool = False) -> None:
        super().__init__()
        self.n_tokens, n_pixels = shape[0], shape[1] * shape[2]
        check_weights(f"width={width} on frames of {shape[1]}x{shape[2]}", dense_weights([n_pixels, width]))
        embed = nn.Linear(n_pixels, width)
        self.embed = Standardised(embed, np.ones(n_pixels, bool)) if standardise else embed

    def forward(self, frames: th.Tensor) -> th.Tensor:
        return self.embed(frames.flatten(2).contiguous())  # on strided rows, the product is several times slower
