"""How ``DTQN`` chooses its actions, and what it notes of each step."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.envs.masks import as_masks, draw_legal, has_masks, prepare_masks, read_masks, successor_masks
from sb3_dtqn.learning.habits import Habits
from sb3_dtqn.learning.learner import Learner
from sb3_dtqn.learning.td import q_values
from sb3_dtqn.replay.buffer import MASKS, NEXT_MASKS


class Actor(Learner):
    """The acting half of ``DTQN``. The class's attributes are the defaults for a model that was saved without them."""

    action_masking = False
    warm_up_rewards, rewards_seen = 0, 0
    waited = 0.0  # the share of the run that had passed when the wait for rewards ended
    knows_the_game = False  # so it plays its own warm-up
    habits: Habits | None = None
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
            values, vectorized = self._values(self.q_net, observation)
            masks = as_masks(action_masks, *values.shape)
            actions = self._choose(values, masks, 0 if deterministic else self.exploration_rate)
            return actions if vectorized else actions.squeeze(0), state
        if deterministic or not self.policy.is_vectorized_observation(observation):
            return super().predict(observation, state, episode_start, deterministic)
        n_envs = len(next(iter(observation.values())) if isinstance(observation, dict) else observation)
        explore = np.random.rand(n_envs) < self.exploration_rate
        actions = np.zeros(n_envs, np.int64) if explore.all() else self.policy.predict(observation)[0]
        actions[explore] = [self.action_space.sample() for _ in range(explore.sum())]
        return actions, state

    @th.no_grad()
    def _values(self, network: Callable[[Any], th.Tensor], observation: Any) -> tuple[np.ndarray, bool]:
        """(n_envs, actions), and whether the observation was a batch."""
        self.policy.set_training_mode(False)
        batch, vectorized = self.policy.obs_to_tensor(observation)
        return network(batch).float().numpy(force=True), vectorized

    def _choose(self, values: np.ndarray, masks: np.ndarray, epsilon: float) -> np.ndarray:
        columns = np.where(masks, values, -np.inf).argmax(axis=1)
        if epsilon:
            explore = np.random.rand(len(columns)) < epsilon
            columns = np.where(explore, draw_legal(masks, self.action_space.np_random), columns)
        return columns + self.action_space.start

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self.action_masking and self.env is not None:
            prepare_masks(self.env)
        elif self.env is not None and has_masks(self.env):
            warnings.warn(
                "The environment has action_masks(), but this agent has action_masking=False, and will try illegal "
                "actions too",
                stacklevel=2,
            )
        if reset_num_timesteps:
            self.waited = 0.0
        if self.habits and (reset_num_timesteps or self._last_obs is None):  # SB3 is about to reset the environment
            self.habits.start(self.n_envs)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.knows_the_game:
            learning_starts = 0
        elif self._awaits_rewards:
            learning_starts = self.num_timesteps + 1
        with self._precision():
            if not (self.action_masking or self.habits):
                return super()._sample_action(learning_starts, *args, **kwargs)
            values, epsilon = np.zeros((self.n_envs, self.action_space.n)), 1.0
            if self.num_timesteps >= learning_starts:
                values, epsilon = self._values(partial(q_values, self.q_net), self._last_obs)[0], self.exploration_rate
                values = self.habits.perturb(values) if self.habits else values
        masks = self._legal_in(self._last_obs) if self.action_masking else np.ones(values.shape, bool)
        actions = self._choose(values, masks, epsilon)
        return actions, actions

    def _on_step(self) -> None:
        """Exploration starts to fall only once the wait for rewards is over."""
        left = self._current_progress_remaining
        if self._awaits_rewards and self.num_timesteps > self.learning_starts:
            self.waited = 1 - left
        self._current_progress_remaining = min(left / (1 - self.waited), 1)
        super()._on_step()
        self._current_progress_remaining = left

    @property
    def _awaits_rewards(self) -> bool:
        """Until there are rewards to learn from, random play finds them sooner than an agent, and costs less."""
        return self.rewards_seen < self.warm_up_rewards and self._current_progress_remaining > 0.5

    def _warn_of_few_rewards(self) -> None:
        """For when the wait ends without them, at half of the run or because the run was stopped."""
        if self.rewards_seen < self.warm_up_rewards and not self._n_updates:
            warnings.warn(
                f"Random play found {self.rewards_seen} rewards in {self.num_timesteps:,} steps, and the warm-up was "
                f"waiting for {self.warm_up_rewards}. The agent has little to learn from. Train for longer, explore "
                "for longer with exploration_fraction=0.9, or reward steps on the way to the goal",
                stacklevel=2,
            )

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
            before = self._legal_in(self._last_obs)
            after = successor_masks(before, self._legal_in(new_obs), infos)
            infos = [{**info, MASKS: before[i], NEXT_MASKS: after[i]} for i, info in enumerate(infos)]
        self.rewards_seen += int(np.count_nonzero(reward))
        if self.scale is not None:
            self.scale.observe(reward)
        if self.habits and self.habits.unit:  # which is 0 in the warm-up
            self.habits.observe(reward, dones, pace=min(2 * self._current_progress_remaining, 1))
            self.q_net.get_buffer("habit").copy_(th.from_numpy(self.habits.bias))
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_masks"]
