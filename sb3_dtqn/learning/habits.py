"""A liking for some actions that is the same in every state, learned from whole episodes.

An action can cost little each time and much over an episode, as thrust does in Asteroids. That cost drowns in the
noise of the Q-values. So each environment plays each episode with a random liking added to them, and the mean liking
moves towards those whose episodes paid more. This is a natural evolution strategy (Wierstra et al., arXiv 1106.4487).
"""

from collections import deque

import numpy as np

_LIMIT = 1.5  # so that Q-values which differ by more than usual still decide
_MEAN_RATE, _NOISE_RATE, _UNIT_RATE = 0.05, 0.01, 0.01
_COMPARED, _FEWEST = 100, 20  # episodes that a return is judged against


class Habits:
    """Likings are counted in ``unit``, the usual spread of the Q-values within a state.

    :param parts: (actions, parts), which parts each action has. There is a liking for each part.
    :param noise: the first standard deviation of an episode's likings around the mean. It adapts too.
    """

    inherited: np.ndarray | float = 0.0  # what a trained agent that this run began from adds to each action's Q-value

    def __init__(self, parts: np.ndarray, noise: float) -> None:
        self.parts, self.noise, self.unit = parts.astype(float), noise, 0.0
        self.mean = np.zeros(parts.shape[1])
        self.recent: deque[float] = deque(maxlen=_COMPARED)
        self.start(0)

    def start(self, n_envs: int) -> None:
        """For fresh episodes in all environments."""
        self.draws, self.returns = np.random.randn(n_envs, len(self.mean)), np.zeros(n_envs)

    @property
    def bias(self) -> np.ndarray:
        """What the mean likings add to each action's Q-value, (actions,)."""
        return self.inherited + self.unit * self.parts @ self.mean

    def perturb(self, values: np.ndarray) -> np.ndarray:
        """Adds each episode's own likings to Q-values (n_envs, actions), and measures their spread."""
        if np.isfinite(spread := float(values.std(axis=1).mean())):
            self.unit += _UNIT_RATE * (spread - self.unit)
        return values + self.inherited + self.unit * (self.mean + self.noise * self.draws) @ self.parts.T

    def observe(self, rewards: np.ndarray, dones: np.ndarray, pace: float) -> None:
        """Learns from the episodes that this step ends. ``pace``, from 0 to 1, scales how far."""
        self.returns += np.where(np.isfinite(rewards), rewards, 0)
        for env in np.flatnonzero(dones):
            self.recent.append(self.returns[env])
            if len(self.recent) > _FEWEST and (spread := np.std(self.recent)):
                gain = pace * np.clip((self.returns[env] - np.mean(self.recent)) / spread, -3, 3)
                self.mean = (self.mean + _MEAN_RATE * gain * self.noise * self.draws[env]).clip(-_LIMIT, _LIMIT)
                self.noise *= float(np.exp(_NOISE_RATE * gain * (self.draws[env] ** 2 - 1).mean()))
            self.draws[env], self.returns[env] = np.random.randn(len(self.mean)), 0
