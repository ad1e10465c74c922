"""A faster way from bytes to tokens, for a CPU that trains in bfloat16.

A convolution whose patches don't overlap is a matrix product. The pixels are reordered once, while they are still
bytes, so that each patch of every layer is contiguous in memory. No layer then has to copy or convert anything.
"""

from collections.abc import Sequence
from math import gcd

import cv2
import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.spaces import MAX_CHANNELS


class NestedPatches:
    """Applies non-overlapping convolutions, with ReLUs between them, to frames of the given height and width."""

    def __init__(self, convs: Sequence[nn.Conv2d], height: int, width: int) -> None:
        sizes = [np.array([height, width])]
        for conv in convs:
            sizes.append((sizes[-1] + 2 * np.array(conv.padding)) // conv.stride)
        # Work back from the tokens to the pixels, replacing each cell with the cells of its patch.
        cells, self.padding = np.argwhere(np.ones(sizes.pop())), list[np.ndarray]()
        for conv, size in zip(convs[::-1], sizes[::-1], strict=True):
            corners = cells * conv.stride - np.array(conv.padding)
            cells = (corners[:, None] + np.argwhere(np.ones(conv.kernel_size))).reshape(-1, 2)
            self.padding.insert(0, np.flatnonzero(((cells < 0) | (cells >= size)).any(axis=1)))
            cells = cells.clip(0, size - 1)
        # Each row of a first-layer patch is contiguous, so it is copied in the widest integer type that divides it.
        run, planes = convs[0].kernel_size[1], convs[0].in_channels
        self.word = np.dtype(f"u{gcd(run * planes, 8)}")
        starts: np.ndarray = cells[::run] @ [width, 1] * planes
        self.order = (starts[:, None] + np.arange(0, run * planes, self.word.itemsize)).ravel() // self.word.itemsize

    @staticmethod
    def suit(convs: Sequence[nn.Conv2d], width: int) -> bool:
        tiles = convs[0].padding == (0, 0) and width % convs[0].kernel_size[1] == 0
        return tiles and convs[0].in_channels <= MAX_CHANNELS and all(conv.kernel_size == conv.stride for conv in convs)

    def __call__(self, pixels: th.Tensor, layers: Sequence[tuple[th.Tensor, th.Tensor | None]]) -> th.Tensor:
        """uint8 (batch, planes, height, width) -> (batch, tokens, width), given each convolution's weight and bias."""
        batch, frames = len(pixels), pixels.numpy().transpose(0, 2, 3, 1)
        if not frames.flags.c_contiguous:  # OpenCV interleaves planes many times faster than NumPy
            frames = cv2.merge([plane.reshape(batch, -1) for plane in pixels.numpy().swapaxes(0, 1)])
        ordered = frames.reshape(batch, -1).view(self.word).take(self.order, axis=1).view(np.uint8)
        cells = th.from_numpy(ordered).bfloat16()  # bfloat16 holds 0 to 255 exactly
        for depth, ((weight, bias), padding) in enumerate(zip(layers, self.padding, strict=True)):
            if depth:
                # The padding is zeroed without autograd, which is safe since the ReLU passes no gradient at zero.
                cells.detach().view(th.int16).numpy().reshape(batch, -1, cells.shape[1])[:, padding] = 0
                cells = cells.relu_()
            matrix = weight.permute(0, 2, 3, 1).flatten(1)
            cells = F.linear(cells.view(-1, matrix.shape[1]), matrix if depth else matrix / 255, bias)
        return cells.view(batch, -1, cells.shape[1])
