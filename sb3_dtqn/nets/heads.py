"""Heads, which turn a network's outputs for an action into its Q-value."""

from dataclasses import dataclass
from math import inf

import torch as th

from sb3_dtqn.checks import check_count, check_number
from sb3_dtqn.sb3.torch import constant


class Head:
    """One output, which is the Q-value itself."""

    initial_scale = 1.0  # the factor on the last layer's initial weights

    @property
    def n_outputs(self) -> int:
        return 1

    def values(self, outputs: th.Tensor) -> th.Tensor:
        """(..., n_outputs) -> (...)"""
        return outputs.squeeze(-1)


@dataclass(frozen=True)
class Histogram(Head):
    """The outputs are logits of evenly spaced bins, and the Q-value is the mean of that distribution."""

    low: float
    high: float
    n_bins: int

    def __post_init__(self) -> None:
        check_count("n_bins", self.n_bins, minimum=2)
        for end in (self.low, self.high):
            check_number("each end of a histogram's value_range", end)
        if not -inf < self.low < self.high < inf:
            raise ValueError(f"A histogram's value_range must be finite, lowest first, not {self.low, self.high}")

    @property
    def n_outputs(self) -> int:
        return self.n_bins

    @constant
    def edges(self, device: th.device) -> th.Tensor:
        return th.linspace(self.low, self.high, self.n_bins + 1, device=device)

    @constant
    def centres(self, device: th.device) -> th.Tensor:
        half = (self.high - self.low) / self.n_bins / 2
        return th.linspace(self.low + half, self.high - half, self.n_bins, device=device)

    def values(self, outputs: th.Tensor) -> th.Tensor:
        return (outputs.softmax(dim=-1) * self.centres(outputs.device)).sum(dim=-1)
