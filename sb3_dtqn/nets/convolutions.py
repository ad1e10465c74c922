"""Convolutions that are padded to cover every pixel, and the stems that are built from them."""

import warnings
from collections.abc import Callable, Sequence
from math import prod

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.checks import check_memory
from sb3_dtqn.nets.limits import check_weights

Shape = tuple[int, int, int]  # channels, height, width
ConvSpec = Sequence[int]  # channels, kernel, stride


class MotionConv2d(nn.Conv2d):
    """A convolution that magnifies each plane's difference from the stack's mean by ``gain``.

    Moving things in a game are a few dim pixels on a still background, which a network is otherwise slow to notice. The
    map is linear and invertible, so it loses no information. Applying it to the weights makes it nearly free.
    """

    gain = 1.0

    def forward(self, frames: th.Tensor) -> th.Tensor:
        if th.is_autocast_enabled(frames.device.type):
            # On a still background the magnified weights must cancel, and bfloat16 is too coarse for that.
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


def conv_weights(channels: int, specs: Sequence[ConvSpec]) -> int:
    inputs = [channels, *(spec[0] for spec in specs)]
    return sum(int(before) * int(spec[0]) * int(spec[1]) ** 2 for before, spec in zip(inputs, specs, strict=False))


def make_stem(
    shape: Shape, specs: Sequence[ConvSpec], motion_gain: float, norm: Callable[[int], nn.Module] | None = None
) -> tuple[nn.Sequential, Shape]:
    """Convolutions with ReLUs, and the shape of their output."""
    check_weights(f"stem={list(specs)}", conv_weights(shape[0], specs))
    layers = nn.Sequential()
    for spec in specs:
        conv, shape = make_conv(shape, spec, 1.0 if layers else motion_gain)
        check_memory(f"One image's feature map under stem={list(specs)}", 4 * prod(map(int, shape)))
        layers.extend([conv, *([norm(shape[0])] if norm else []), nn.ReLU(inplace=True)])
    return layers, shape
