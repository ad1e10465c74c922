"""From a replay buffer of any class to the trajectories of one update, and their returns."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.replay.trajectories import Returns, Trajectories, n_step_returns
from sb3_dtqn.sb3.models import sample_on_host


def sample_replay(
    buffer: Any,
    batch_size: int,
    settings: DTQNSettings,
    normalize: VecNormalize | None,
    reward_scale: float = 1.0,
    beta: float = 1.0,
    windows: bool = False,
    tolerance: float = 0.0,
) -> tuple[Trajectories, Returns]:
    """Draws a batch.

    :param beta: how fully the weights correct for priorities, from 0 to 1
    :param tolerance: the largest gap of a later action that a return is summed across
    """
    marked = settings.action_masking or settings.lost_life_value is not None
    needs_trajectories = marked or settings.prioritized_replay or windows
    if type(buffer).sample is not SequentialReplayBuffer.sample and not needs_trajectories:  # it samples in its own way
        return sample_transitions(buffer, batch_size, normalize, settings.gamma, reward_scale)
    trajectories = buffer.sample_trajectories(
        batch_size, settings.n_steps, beta if settings.prioritized_replay else None, normalize, windows, tolerance
    )
    if not settings.action_masking:
        trajectories = trajectories._replace(masks=None, next_masks=None)
    elif trajectories.masks is None:
        raise ValueError("This replay buffer was filled without action_masking, so it holds no masks: leave it out")
    # Advantage learning has widened the gaps, so only this share of one is a true cost.
    return trajectories, n_step_returns(trajectories, settings.gamma, reward_scale, 1 - settings.gap_weight)


def sample_transitions(
    buffer: ReplayBuffer, batch_size: int, normalize: VecNormalize | None, gamma: float, reward_scale: float = 1.0
) -> tuple[Trajectories, Returns]:
    """Any SB3 buffer's samples as trajectories of one step. A buffer that sums steps has its own discounts."""
    samples = sample_on_host(buffer, batch_size, normalize)
    states = _arrays(samples.observations), _arrays(samples.next_observations)
    actions, rewards, dones = _arrays(samples.actions), _arrays(samples.rewards), _arrays(samples.dones)
    trajectories = Trajectories(*states, actions[:, None], rewards, np.ones(len(dones), int), dones[:, 0] > 0)
    discounts = gamma if samples.discounts is None else _arrays(samples.discounts)
    return trajectories, n_step_returns(trajectories, discounts, reward_scale)


def _arrays(values: Any) -> Any:
    if isinstance(values, dict):
        return {key: _arrays(part) for key, part in values.items()}
    return values.numpy(force=True)
