"""What an action is. A network has a column of Q-values for each option of each choice that makes one up."""

from typing import Any

import numpy as np
from gymnasium import spaces


class Choices:
    """A discrete action space as columns, in the order that MaskablePPO's masks have too."""

    def __init__(self, space: spaces.Space) -> None:
        self.space: Any = space
        if isinstance(space, spaces.Discrete):
            sizes, starts = np.array([space.n]), np.array([space.start])
        elif isinstance(space, spaces.MultiDiscrete):
            sizes, starts = space.nvec.ravel(), space.start.ravel()
        elif isinstance(space, spaces.MultiBinary):
            sizes, starts = np.full(spaces.flatdim(space), 2), np.zeros(1)
        else:
            raise ValueError(f"The actions must be Discrete, MultiDiscrete or MultiBinary, not {space}")
        self.sizes = sizes.astype(np.int64)
        first = self.sizes.cumsum() - self.sizes
        self.n_columns, self.shifts = int(self.sizes.sum()), first - starts.astype(np.int64)
        # (choices, most options): the columns of each choice. One with fewer options repeats its last.
        self.options = first[:, None] + np.minimum(np.arange(self.sizes.max()), self.sizes[:, None] - 1)

    def __len__(self) -> int:
        return len(self.sizes)

    def columns(self, actions: np.ndarray) -> np.ndarray:
        """(..., choices) -> the same shape"""
        return actions.astype(np.int64) + self.shifts

    def taken(self, values: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(n, columns) -> (n, choices): the entries of the options that make up each of the n actions."""
        return values[np.arange(len(values))[:, None], self.columns(actions.reshape(len(values), -1))]

    def best(self, values: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """(n, columns) -> n actions, each of the legal options with the highest values."""
        by_choice = (values if masks is None else np.where(masks, values, -np.inf))[:, self.options]
        actions = self.options[:, 0] + by_choice.argmax(axis=-1) - self.shifts
        return actions.reshape(-1, *self.space.shape)

    def draw(self, masks: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """An action for each row of masks, with every legal one as likely as the others."""
        return self.best(random.random(masks.shape), masks)
