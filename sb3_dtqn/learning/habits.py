"""Habits: a bonus for each action that is the same in every state, and is learned from whole episodes.

An action can cost little each time but much over an episode, as thrust does in Asteroids. That cost is lost in the
noise of the Q-values. So each episode is played with random bonuses added to the Q-values, and the mean bonuses move
towards those of the episodes with higher returns. This is a natural evolution strategy (Wierstra et al., arXiv
1106.4487).
"""

from collections import deque

import numpy as np

_LIMIT = 1.5  # bounds the mean bonuses, so that Q-values which differ by more than usual still decide the action
_MEAN_RATE, _NOISE_RATE, _UNIT_RATE = 0.05, 0.01, 0.01
_COMPARED, _FEWEST = 100, 20  # the most and the fewest recent episodes that a return is compared with


class Habits:
    """Learns the bonuses. They are measured in ``unit``, the mean standard deviation of a state's Q-values.

    :param parts: (actions, parts), which parts each action has. There is a bonus for each part.
    :param noise: the initial standard deviation of an episode's bonuses around the mean. It is adapted too.
    """

    inherited: np.ndarray | float = 0.0  # each action's bonus in the trained agent that this run started from, if any

    def __init__(self, parts: np.ndarray, noise: float) -> None:
        self.parts, self.noise, self.unit = parts.astype(float), noise, 0.0
        self.mean = np.zeros(parts.shape[1])
        self.recent: deque[float] = deque(maxlen=_COMPARED)
        self.start(0)

    def start(self, n_envs: int) -> None:
        """Draws new noise and clears the returns, for when all environments start new episodes."""
        self.draws, self.returns = np.random.randn(n_envs, len(self.mean)), np.zeros(n_envs)

    @property
    def bias(self) -> np.ndarray:
        """What the mean bonuses add to each action's Q-value, (actions,)."""
        return self.inherited + self.unit * self.parts @ self.mean

    def perturb(self, values: np.ndarray) -> np.ndarray:
        """Adds each episode's noisy bonuses to Q-values (n_envs, actions), and updates ``unit`` from their spread."""
        if np.isfinite(spread := float(values.std(axis=1).mean())):
            self.unit += _UNIT_RATE * (spread - self.unit)
        return values + self.inherited + self.unit * (self.mean + self.noise * self.draws) @ self.parts.T

    def observe(self, rewards: np.ndarray, dones: np.ndarray, pace: float) -> None:
        """Learns from the episodes that this step ends. ``pace``, from 0 to 1, scales the learning rates."""
        self.returns += np.where(np.isfinite(rewards), rewards, 0)
        for env in np.flatnonzero(dones):
            self.recent.append(self.returns[env])
            if len(self.recent) > _FEWEST and (spread := np.std(self.recent)):
                gain = pace * np.clip((self.returns[env] - np.mean(self.recent)) / spread, -3, 3)
                self.mean = (self.mean + _MEAN_RATE * gain * self.noise * self.draws[env]).clip(-_LIMIT, _LIMIT)
                self.noise *= float(np.exp(_NOISE_RATE * gain * (self.draws[env] ** 2 - 1).mean()))
            self.draws[env], self.returns[env] = np.random.randn(len(self.mean)), 0
