"""From observations and masks to actions."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.actions import Choices
from sb3_dtqn.learning.habits import Habits
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.learning.td import q_values


class Actor:
    """Chooses the actions of training: epsilon-greedy, with random actions that may be held for a while.

    :param parts: (actions, parts), for the habits
    """

    def __init__(self, settings: DTQNSettings, policy: DQNPolicy, parts: Any = None) -> None:
        self.settings, self.policy, self.choices = settings, policy, Choices(policy.action_space)
        self.habits: Habits | None = None
        if settings.habit_noise:
            self.habits = Habits(np.array(parts or np.eye(self.choices.n_columns)), settings.habit_noise)
        self.steps_left = np.zeros(0, int)  # of each environment's held action

    def get_state(self) -> dict[str, Any]:
        return {"habits": self.habits}

    def set_state(self, state: dict[str, Any]) -> None:
        self.habits = state["habits"] or self.habits

    def start(self, n_envs: int) -> None:
        """For fresh episodes in all environments."""
        self.held = self.choices.best(np.zeros((n_envs, self.choices.n_columns)))
        self.steps_left = np.zeros(n_envs, int)
        if self.habits:
            self.habits.start(n_envs)

    def act(self, observations: Any, masks: np.ndarray | None, epsilon: float, warming_up: bool) -> np.ndarray:
        """An action for each environment. ``masks`` is (n_envs, columns), or None where every action is legal."""
        n_envs, space = len(self.steps_left), self.choices.space
        if not (self.settings.action_masking or self.habits or self.settings.longest_hold > 1):
            explore = np.ones(n_envs, bool) if warming_up else np.random.rand(n_envs) < epsilon
            actions = np.zeros((n_envs, *space.shape), np.int64)
            if not explore.all():
                actions = self.choices.best(self._values(observations))
            for env in np.flatnonzero(explore):
                actions[env] = space.sample()
            return actions
        values = np.zeros((n_envs, self.choices.n_columns)) if warming_up else self._values(observations)
        epsilon = 1.0 if warming_up else epsilon
        masks = np.ones(values.shape, bool) if masks is None else masks
        if self.settings.longest_hold == 1:
            return self.choose(values, masks, epsilon)
        lengths = np.arange(1, self.settings.longest_hold + 1)
        chances = lengths**-2.0 / (lengths**-2.0).sum()
        chance_to_begin = epsilon / ((1 - epsilon) * (lengths @ chances) + epsilon)
        columns = self.choices.columns(self.held.reshape(len(masks), -1))
        self.steps_left *= np.take_along_axis(masks, columns, axis=1).all(axis=1)
        if (begins := (self.steps_left == 0) & (np.random.rand(len(masks)) < chance_to_begin)).any():
            self.held[begins] = self.choices.draw(masks[begins], self.choices.space.np_random)
            self.steps_left[begins] = np.random.choice(lengths, begins.sum(), p=chances)
        actions, holding = self.choices.best(values, masks), self.steps_left > 0
        actions[holding], self.steps_left = self.held[holding], self.steps_left - holding
        return actions

    def choose(self, values: np.ndarray, masks: np.ndarray, epsilon: float) -> np.ndarray:
        actions = self.choices.best(values, masks)
        if epsilon:
            explore = np.random.rand(len(masks)) < epsilon
            actions[explore] = self.choices.draw(masks, self.choices.space.np_random)[explore]
        return actions

    @th.no_grad()
    def _values(self, observations: Any) -> np.ndarray:
        """(n_envs, columns)"""
        self.policy.set_training_mode(False)
        values = q_values(self.policy.q_net, self.policy.obs_to_tensor(observations)[0]).numpy(force=True)
        return self.habits.perturb(values) if self.habits else values

    def observe(self, rewards: np.ndarray, dones: np.ndarray, progress_remaining: float) -> None:
        """Takes the outcome of its last actions."""
        self.steps_left[dones] = 0
        if self.habits and self.habits.unit:  # which is 0 in the warm-up
            self.habits.observe(rewards, dones, pace=min(2 * progress_remaining, 1))
            self.policy.q_net.get_buffer("habit").copy_(th.from_numpy(self.habits.bias))
