"""The batches that replay's samplers return, and the n-step returns that are computed from them."""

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
    lost_life: np.ndarray | None = None  # (batch,), whether the last step lost a life, if lives are kept
    masks: np.ndarray | None = None  # (batch, steps, actions), what was legal before each step
    gaps: np.ndarray | None = None  # shaped like rewards, if a tolerance was given; inf where a return must stop
    is_new: np.ndarray | None = None  # (batch,), whether no update has learned from the drawn step yet


class Returns(NamedTuple):
    """A step's target is ``rewards + discounts * value of its successor``. Each field is (batch, steps)."""

    rewards: np.ndarray
    discounts: np.ndarray
    dones: np.ndarray  # 1 where the successor is terminal
    next_positions: np.ndarray  # the successor's index in the observations followed by the next observations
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
    """Computes n-step returns. ``gamma`` is one discount, or (batch, 1). Rewards are divided by ``reward_scale``.

    A plain sum of rewards would blame an action for the mistakes that were made after it. So, if the trajectories have
    gaps, a return stops before any later action that is clearly worse than the best, as in Watkins' Q(lambda). For the
    other later actions, the small cost of each is added back, which is the correction of arXiv 1602.04951.

    :param gap_share: the share of a gap between Q-values that is a true cost
    """
    steps, total = trajectories.actions.shape[1], trajectories.rewards.shape[1]
    n_steps, ahead, gamma = total - steps + 1, trajectories.lengths[:, None], np.asarray(gamma, np.float32)
    positions, end = np.arange(steps), steps - 1 + ahead
    onward = positions[:, None] + np.arange(n_steps)  # (steps, n_steps)
    counted = onward < end[..., None]  # (batch, steps, n_steps), as is `rewards`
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
        # A successor that lies in the first window is valued there, since that window shows more of its past.
        next_positions=np.where(successors < steps, successors, steps + successors - ahead),
        next_masks=None if masks is None else np.take_along_axis(masks, successors[..., None] - 1, axis=1),
    )
