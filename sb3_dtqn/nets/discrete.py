"""Shifts discrete observations so that they start at 0, as SB3's one-hot encoding assumes.

This is done inside the network, so that ``predict`` and an exported file take the environment's own values.
"""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces


def discrete_starts(space: spaces.Space) -> Any:
    """The space's ``start``, or None if that is 0. For a Dict, the non-zero starts by key, or None if it has none."""
    if isinstance(space, spaces.Dict):
        return {key: start for key, part in space.items() if (start := discrete_starts(part)) is not None} or None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        return np.asarray(space.start).tolist()
    return None


def from_zero(observations: Any, starts: Any) -> Any:
    if isinstance(starts, dict):
        return {**observations, **{key: from_zero(observations[key], start) for key, start in starts.items()}}
    return observations.long() - th.tensor(starts).to(observations.device, non_blocking=True)  # no wait for a GPU
