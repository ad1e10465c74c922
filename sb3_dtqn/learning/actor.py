"""How ``DTQN`` chooses its actions, and what it notes of each step."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.envs.masks import as_masks, draw_legal, prepare_masks, read_masks, successor_masks
from sb3_dtqn.learning.learner import Learner
from sb3_dtqn.replay.buffer import NEXT_MASKS


class Actor(Learner):
    """The acting half of ``DTQN``. The class's attributes are the defaults for a model that was saved without them."""

    action_masking = False
    action_space: Any
    _masks: tuple[Any, np.ndarray] | None = None  # an observation, and what was legal in it

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Epsilon-greedy actions, with a coin for each environment where DQN throws one for all.

        :param action_masks: True for each legal action, with a row for each observation. Only those are chosen.
        """
        if action_masks is not None:
            return self._predict_legal(observation, action_masks, 0 if deterministic else self.exploration_rate), state
        if deterministic or not self.policy.is_vectorized_observation(observation):
            return super().predict(observation, state, episode_start, deterministic)
        n_envs = len(next(iter(observation.values())) if isinstance(observation, dict) else observation)
        explore = np.random.rand(n_envs) < self.exploration_rate
        actions = np.zeros(n_envs, np.int64) if explore.all() else self.policy.predict(observation)[0]
        actions[explore] = [self.action_space.sample() for _ in range(explore.sum())]
        return actions, state

    def _predict_legal(self, observation: Any, masks: np.ndarray, epsilon: float) -> np.ndarray:
        self.policy.set_training_mode(False)
        batch, vectorized = self.policy.obs_to_tensor(observation)
        with th.no_grad():
            values = self.q_net(batch).float().numpy(force=True)  # (n_envs, actions)
        masks = as_masks(masks, *values.shape)
        columns = np.where(masks, values, -np.inf).argmax(axis=1)
        if epsilon:
            explore = np.random.rand(len(columns)) < epsilon
            columns = np.where(explore, draw_legal(masks, self.action_space.np_random), columns)
        return (columns if vectorized else columns.squeeze(0)) + self.action_space.start

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.action_masking and self.env is not None:
            prepare_masks(self.env)
        return super()._setup_learn(*args, **kwargs)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        with self._precision():
            if not self.action_masking:
                return super()._sample_action(learning_starts, *args, **kwargs)
            observation: Any = self._last_obs
            if self.num_timesteps < learning_starts:
                actions = draw_legal(self._legal_in(observation), self.action_space.np_random) + self.action_space.start
            else:
                actions, _ = self.predict(observation, action_masks=self._legal_in(observation))
            return actions, actions

    def _legal_in(self, observation: Any) -> np.ndarray:
        """Asks the environment once for each state, since working out the legal moves can be slow."""
        if self._masks is None or self._masks[0] is not observation:
            self._masks = observation, read_masks(self.env)  # type: ignore[arg-type]
        return self._masks[1]

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self.action_masking:
            masks = successor_masks(self._legal_in(self._last_obs), self._legal_in(new_obs), infos)
            infos = [{**info, NEXT_MASKS: legal} for info, legal in zip(infos, masks, strict=True)]
        if self.objective.scales_rewards:
            sizes = np.abs(reward[np.isfinite(reward) & (reward != 0)], dtype=float)
            self.reward_total += float(sizes.sum())
            self.reward_count += len(sizes)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_masks"]
