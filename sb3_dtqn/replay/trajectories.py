"""What the samplers give, and the returns that follow from it."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TensorDict


class Trajectories(NamedTuple):
    """Runs of consecutive steps, each within one episode, as NumPy arrays.

    Each has ``steps`` steps to learn from: the one that was drawn and, in a history window, those before it.
    The rewards go on for ``n_steps - 1`` more.
    """

    observations: Any  # (batch, ...), or a dict of those: before the step that was drawn
    next_observations: Any  # after the last step
    actions: np.ndarray  # (batch, steps, 1)
    rewards: np.ndarray  # (batch, steps + n_steps - 1); those past the last step mean nothing
    lengths: np.ndarray  # (batch,), from the drawn step to the last: n_steps, or fewer where the episode stops
    terminal: np.ndarray  # (batch,), whether the last step ends in a terminal state
    indices: np.ndarray | None = None  # (batch,), of the drawn steps, for ``set_priorities`` and ``set_gaps``
    weights: np.ndarray | None = None  # (batch,), which undo the bias of a draw by priority
    next_masks: np.ndarray | None = None  # (batch, steps + n_steps - 1, actions), after each step, if masks are kept
    lost_life: np.ndarray | None = None  # (batch,), whether the last step lost one, if lives are kept
    masks: np.ndarray | None = None  # (batch, steps, actions), what was legal before each step
    gaps: np.ndarray | None = None  # like the rewards, if a tolerance was given: inf where a return must stop
    is_new: np.ndarray | None = None  # (batch,), whether no update has learned from the drawn step yet


class Returns(NamedTuple):
    """A step's target is ``rewards + discounts * value of its successor``. Each field is (batch, steps)."""

    rewards: np.ndarray
    discounts: np.ndarray
    dones: np.ndarray  # 1 where the successor is terminal
    next_positions: np.ndarray  # of the successor, in the observations and next observations laid end to end
    next_masks: np.ndarray | None = None  # the successor's action masks, with one more axis


class SequenceSamples(NamedTuple):
    """Runs of consecutive steps, each field of shape (batch, length, ...), and zero where ``mask`` is false."""

    observations: th.Tensor | TensorDict
    actions: th.Tensor
    rewards: th.Tensor
    next_observations: th.Tensor | TensorDict
    dones: th.Tensor
    mask: th.Tensor


def n_step_returns(
    trajectories: Trajectories, gamma: float | np.ndarray, reward_scale: float = 1.0, gap_share: float = 1.0
) -> Returns:
    """``gamma`` is one discount, or (batch, 1). Rewards are divided by ``reward_scale``.

    A plain sum of rewards would charge an action with the mistakes that were made after it. So, where the trajectories
    have gaps, a return stops before a later action that is clearly worse than the best, and gets back the little that
    any other has cost. The first is Watkins' Q(lambda), and the second the correction of arXiv 1602.04951.

    :param gap_share: the share of a gap between Q-values that is a true cost
    """
    steps, total = trajectories.actions.shape[1], trajectories.rewards.shape[1]
    n_steps, ahead, gamma = total - steps + 1, trajectories.lengths[:, None], np.asarray(gamma, np.float32)
    positions, end = np.arange(steps), steps - 1 + ahead
    onward = positions[:, None] + np.arange(n_steps)  # (steps, n_steps)
    counted = onward < end[..., None]  # (batch, steps, n_steps), like the next
    rewards = trajectories.rewards[:, onward] / np.float32(reward_scale)
    if trajectories.gaps is not None:
        later_gaps = trajectories.gaps[:, onward[:, 1:]]
        counted[..., 1:] &= np.logical_and.accumulate(later_gaps < np.inf, axis=-1)
        rewards[..., 1:] += np.float32(gap_share) * np.where(counted[..., 1:], later_gaps, 0)
    successors = positions + counted.sum(axis=-1)
    masks = trajectories.next_masks
    return Returns(
        rewards=(np.where(counted, rewards, 0) * gamma[..., None] ** np.arange(n_steps, dtype=np.float32)).sum(axis=-1),
        discounts=gamma ** (successors - positions).astype(np.float32),
        dones=(trajectories.terminal[:, None] & (successors == end)).astype(np.float32),
        # A successor is valued in the first window if it is there, since that one shows more of its past.
        next_positions=np.where(successors < steps, successors, steps + successors - ahead),
        next_masks=None if masks is None else np.take_along_axis(masks, successors[..., None] - 1, axis=1),
    )
