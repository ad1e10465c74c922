"""Scales inputs of any units to a range that networks learn well from."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dtqn.nets.tokens import PartOptions
from sb3_dtqn.typed import Flag

_LINEAR_RANGE = 4  # standard deviations; beyond it a number grows like a logarithm
_SHORTEST_PERIOD = 3  # at a period of 2, every whole number's sine is 0


class NumberOptions(PartOptions):
    standardise: Flag = False
    """Whether to standardise every number. By default, numbers whose bounds are about -1 to 1, or 0 to 1, are left as
    they are."""


def needs_standardising(space: spaces.Box, always: bool) -> np.ndarray:
    """Which numbers to standardise: all if ``always``, and otherwise those whose bounds aren't about -1..1 or 0..1.

    Wider bounds say little about a number's real spread.
    """
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    return (low < -1) | (high > 1) | (high < low + 1) | always


class Waves(nn.Module):
    """Appends sines and cosines of each input that is a whole number, and zeros for each input that isn't.

    A whole number may name a stage or a cell that has little in common with the next one. A network is slow to learn
    such sharp differences from the number alone (arXiv 2006.10739). For measurements, the waves would only be noise.

    :param octaves: the number of periods, each twice the last
    """

    frequencies: th.Tensor

    def __init__(self, octaves: int) -> None:
        super().__init__()
        self.register_buffer(
            "frequencies", 2 * th.pi / (_SHORTEST_PERIOD * 2.0 ** th.arange(octaves)), persistent=False
        )

    def forward(self, numbers: th.Tensor) -> th.Tensor:
        """(batch, numbers) -> (batch, numbers * (1 + 2 * octaves))"""
        angles = numbers[..., None] * self.frequencies
        waves = th.cat([angles.sin(), angles.cos()], dim=-1) * (numbers == numbers.round())[..., None]
        return th.cat([numbers, waves.flatten(1)], dim=1)


class Standardised(nn.Module):
    """Wraps a layer, and standardises its inputs (..., features) by the mean and variance of all its training data.

    The statistics are updated in the backward pass, so that they change only when the weights do. A forward pass alone
    changes nothing, which keeps PPO's first probability ratio at 1.

    :param chosen: (features,), true for the features to standardise
    """

    running_mean: th.Tensor  # SB3 copies buffers whose names hold "running_" to a target network
    running_var: th.Tensor
    running_count: th.Tensor
    chosen: th.Tensor

    def __init__(self, layer: nn.Module, chosen: np.ndarray) -> None:
        super().__init__()
        self.layer, self.active = layer, bool(chosen.any())
        if self.active:
            self.register_buffer("chosen", th.tensor(chosen), persistent=False)
            self.register_buffer("running_mean", th.zeros(len(chosen)))
            self.register_buffer("running_var", th.zeros(len(chosen)))
            self.register_buffer("running_count", th.zeros(()))

    def forward(self, numbers: th.Tensor, valid: th.Tensor | None = None) -> th.Tensor:
        """:param valid: (...), false for the inputs that the statistics should leave out"""
        if not self.active:
            return self.layer(numbers)
        outputs = self.layer(self.standardise(numbers))
        if not (self.training and outputs.requires_grad):
            return outputs
        if th.compiler.is_compiling():  # torch 2.11 can't compile the hook
            self._learn(numbers.detach(), valid)
        else:
            outputs.register_hook(lambda _: self._learn(numbers.detach(), valid))
        return outputs

    def standardise(self, numbers: th.Tensor) -> th.Tensor:
        if not self.active:
            return numbers
        # A feature that has never varied, apart from rounding, is centred but not divided by its spread.
        varies = self.running_var > 1e-12 * self.running_mean.square()
        scaled = (numbers - self.running_mean) * (th.where(varies, self.running_var, 1).rsqrt() / _LINEAR_RANGE)
        return th.where(self.chosen, _LINEAR_RANGE * scaled.asinh(), numbers)

    def _learn(self, numbers: th.Tensor, valid: th.Tensor | None) -> None:
        """Merges the batch's moments into the running ones, without waiting for a GPU."""
        counted = numbers.sum(dim=-1).isfinite()  # or one NaN would spoil the network for good
        counted = (counted if valid is None else counted & valid).reshape(-1, 1)
        numbers, count = numbers.reshape(len(counted), -1), counted.sum()
        divisor = count.clamp(min=1)
        mean = th.where(counted, numbers, 0).sum(dim=0) / divisor
        variance = th.where(counted, numbers - mean, 0).square().sum(dim=0) / divisor
        share = count / self.running_count.add_(count).clamp(min=1)
        self.running_var.lerp_(variance + (1 - share) * (mean - self.running_mean).square(), share)
        self.running_mean.lerp_(mean, share)
