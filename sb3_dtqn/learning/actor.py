"""From observations and masks to actions."""

from functools import cache
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.actions import Choices
from sb3_dtqn.learning.habits import Habits
from sb3_dtqn.learning.host import pieces, rows_of, without_padding
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.learning.td import q_values


def epsilon_greedy(
    choices: Choices, values: np.ndarray, masks: np.ndarray | None, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a legal action for each row of Q-values, and which were random. Each row explores independently."""
    is_random = np.zeros(len(values), bool)
    if epsilon:  # greedy play must not advance the random generator
        is_random = np.random.rand(len(values)) < epsilon
        values = values.copy()
        values[is_random] = np.random.rand(is_random.sum(), choices.n_columns)
    return choices.best(values, masks), is_random


@cache
def _hold_lengths(longest: int) -> tuple[np.ndarray, float]:
    """The cumulative probabilities that a random action is held for 1, 2, ... steps, and the mean length of a hold."""
    lengths = np.arange(1, longest + 1)
    chances = lengths**-2.0 / (lengths**-2.0).sum()
    return chances.cumsum(), float(lengths @ chances)


class Actor:
    """Chooses the actions of training: epsilon-greedy, with random actions that may be held for a while.

    :param parts: (actions, parts), which parts each action has. ``Habits`` learns a bonus for each part.
    """

    def __init__(self, settings: DTQNSettings, policy: DQNPolicy, parts: Any = None) -> None:
        self.settings, self.policy, self.choices = settings, policy, Choices(policy.action_space)
        self.habits: Habits | None = None
        if settings.habit_noise:
            self.habits = Habits(np.array(parts or np.eye(self.choices.n_columns)), settings.habit_noise)
        self.steps_left = np.zeros(0, int)  # how much longer each environment holds its random action
        self.values = np.zeros((0, 0))  # the Q-values from which the last actions were chosen
        self.gaps = np.zeros(0)  # how far each of its last actions trailed the best one

    def get_state(self) -> dict[str, Any]:
        return {"habits": self.habits}

    def set_state(self, state: dict[str, Any]) -> None:
        self.habits = state["habits"] or self.habits

    def start(self, n_envs: int) -> None:
        """Resets the held actions and the habits' noise, for when all environments start new episodes."""
        self.held = self.choices.best(np.zeros((n_envs, self.choices.n_columns)))
        self.steps_left = np.zeros(n_envs, int)
        if self.habits:
            self.habits.start(n_envs)

    def act(self, observations: Any, masks: np.ndarray | None, epsilon: float, warming_up: bool) -> np.ndarray:
        """Returns actions (n_envs, choices). ``masks`` is (n_envs, columns), or None if every action is legal."""
        if warming_up:
            values, epsilon = np.zeros((len(self.held), self.choices.n_columns)), 1.0
        else:
            values = self._values(observations, masks)
        if masks is not None:  # a held action is dropped when it turns illegal
            self.steps_left *= self.choices.taken(masks, self.held).all(axis=1)

        # Holding a random action explores further than dithering (arXiv 2006.01782). Holds begin less often than
        # epsilon, so that epsilon is still the share of steps with a random action.
        chances, mean_length = _hold_lengths(self.settings.longest_hold)
        chance_to_begin = epsilon / ((1 - epsilon) * mean_length + epsilon)
        liked = self.habits.perturb(values) if self.habits and not warming_up else values
        actions, is_random = epsilon_greedy(self.choices, liked, masks, chance_to_begin)
        begins = is_random & (self.steps_left == 0)
        self.held[begins] = actions[begins]
        self.steps_left[begins] = 1 + chances.searchsorted(np.random.rand(begins.sum()))
        holding = self.steps_left > 0
        actions[holding] = self.held[holding]
        self.steps_left -= holding

        self.values, best = values, self.choices.best(values, masks)
        self.gaps = (self.choices.taken(values, best) - self.choices.taken(values, actions)).sum(axis=1)
        if warming_up:
            self.gaps[:] = np.inf  # unknown, since no Q-values were computed
        return actions

    @th.no_grad()
    def _values(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        """(n_envs, columns)"""
        policy, values = self.policy, []
        policy.set_training_mode(False)
        network = policy.q_net_target if self.settings.averaged_target else policy.q_net
        observations = without_padding(policy, observations)
        for rows in pieces(policy, len(self.held), observations):
            piece = obs_as_tensor(rows_of(observations, rows), policy.device)
            values.append(q_values(network, piece, rows_of(masks, rows)).numpy(force=True))
        return np.concatenate(values)

    def observe(self, rewards: np.ndarray, dones: np.ndarray, progress_remaining: float) -> None:
        """Ends the holds of finished episodes, and updates the habits, given the outcome of the last actions."""
        self.steps_left[dones] = 0
        if self.habits and self.habits.unit:  # the unit is 0 during the warm-up
            self.habits.observe(rewards, dones, pace=min(2 * progress_remaining, 1))
            self.policy.q_net.get_buffer("habit").copy_(th.from_numpy(self.habits.bias))
