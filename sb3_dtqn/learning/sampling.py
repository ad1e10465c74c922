"""Draws the trajectories of one update, and their returns, from a replay buffer of any class."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.learning.annealing import Horizon
from sb3_dtqn.learning.reward_scale import RewardScale
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.replay.trajectories import Returns, Trajectories, n_step_returns
from sb3_dtqn.sb3.models import sample_on_host


class Sampler(NamedTuple):
    """Draws ``DTQN``'s batches."""

    settings: DTQNSettings
    scale: RewardScale
    windows: bool  # whether to learn from every step of a history window
    normalize: VecNormalize | None
    cuts_lists: bool = False  # whether the network takes lists without their padding

    def sample(self, buffer: Any, batch_size: int, remaining: float, horizon: Horizon) -> tuple[Trajectories, Returns]:
        """Draws a batch and computes its returns. ``remaining`` is the share of training that is left."""
        settings = self.settings
        gamma: Any = horizon.gamma
        marked = settings.action_masking or settings.lost_life_value is not None
        needs_trajectories = marked or settings.prioritized_replay or self.windows
        if type(buffer).sample is SequentialReplayBuffer.sample or needs_trajectories:
            beta = 1 - (1 - settings.priority_beta) * remaining if settings.prioritized_replay else None
            drawn = buffer.sample_trajectories(
                batch_size, horizon.n_steps, beta, self.normalize, self.windows, horizon.tolerance, self.cuts_lists
            )
        else:  # the buffer has its own `sample`
            drawn, gamma = _transitions(buffer, batch_size, self.normalize, gamma)
        if not settings.action_masking:
            drawn = drawn._replace(masks=None, next_masks=None)
        elif drawn.masks is None:
            raise ValueError("This replay buffer was filled without action_masking, so it holds no masks: leave it out")
        if offset := self.scale.offset:
            drawn = drawn._replace(rewards=drawn.rewards - np.float32(offset))
        return drawn, n_step_returns(drawn, gamma, self.scale.unit, horizon.gap_share)


def sample_transitions(
    buffer: ReplayBuffer, batch_size: int, normalize: VecNormalize | None, gamma: float
) -> tuple[Trajectories, Returns]:
    """Draws a batch as stock DQN does."""
    drawn, discounts = _transitions(buffer, batch_size, normalize, gamma)
    return drawn, n_step_returns(drawn, discounts)


def _transitions(
    buffer: ReplayBuffer, batch_size: int, normalize: VecNormalize | None, gamma: float
) -> tuple[Trajectories, float | np.ndarray]:
    """Samples any SB3 buffer as one-step trajectories. The discount is ``gamma``, or an n-step buffer's own."""
    samples = sample_on_host(buffer, batch_size, normalize)
    states = _arrays(samples.observations), _arrays(samples.next_observations)
    actions, rewards, dones = _arrays(samples.actions), _arrays(samples.rewards), _arrays(samples.dones)
    drawn = Trajectories(*states, actions[:, None], rewards, np.ones(len(dones), int), dones[:, 0] > 0)
    return drawn, gamma if samples.discounts is None else _arrays(samples.discounts)


def _arrays(values: Any) -> Any:
    if isinstance(values, dict):
        return {key: _arrays(part) for key, part in values.items()}
    return values.numpy(force=True)
