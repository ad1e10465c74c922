"""Small problems whose best policy is known exactly, each drawn from a seed."""

import gymnasium as gym
import numpy as np

from sb3_dtqn import make_agent


class Solvable(gym.Env):
    """One decision in one of a few situations. It may pay late, or be a gamble whose usual outcome misleads."""

    def __init__(self, seed):
        draw = np.random.default_rng(seed)
        self.kind = str(draw.choice(["plain", "late", "rare"]))
        shape = (2, 2) if self.kind == "rare" else (draw.integers(2, 5), draw.integers(2, 5))
        self.best, self.unit = draw.integers(shape[1], size=shape[0]), 10 ** draw.uniform(-4, 4)
        is_best = self.best[:, None] == np.arange(shape[1])
        # The best action pays 3 and the others 1 or less; or it costs 1 and the others 3 or more; or the signs differ.
        self.means = np.where(is_best, 3, draw.uniform(0, 1, shape)) - draw.choice([0, 2, 4])
        chosen = draw.random(shape) < 0.5
        self.delays = chosen * (draw.choice([3, 10, 30]) if self.kind == "late" else 0)
        self.misleads = chosen * np.where(is_best, -3.5, 3.5) * (self.kind == "rare")
        self.rarity = draw.choice([0.2, 0.05])
        self.steps = {"plain": 3_000, "late": 4_000 + 400 * int(self.delays.max()), "rare": 12_000}[self.kind]

        self.dtype = np.dtype(draw.choice(["float32", "float64", "int64", "uint8"]))
        whole = self.dtype.kind != "f"
        self.scale = {"uint8": 1, "int64": 10 ** draw.integers(4)}.get(self.dtype.name, 10 ** draw.uniform(-4, 4))
        self.offset = self.scale * draw.choice([0, 100])
        high = 255 if self.dtype == np.uint8 else (self.offset + 40 * self.scale) * draw.choice([1, 1000])
        self.observation_space = gym.spaces.Box(0, int(high) if whole else high, (3,), self.dtype.type)
        self.action_space = gym.spaces.Discrete(shape[1])

    def __repr__(self):
        return f"{self.kind}, delay {self.delays.max()}, rewards of {self.unit:.0e}, {self.dtype} of {self.scale:.0e}"

    def show(self, situation, taken=-1, wait=0):
        return (np.array([situation, taken + 1, wait]) * self.scale + self.offset).astype(self.dtype)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.situation, self.taken = self.np_random.integers(len(self.best)), None
        return self.show(self.situation), {}

    def step(self, action):
        if self.taken is None:
            self.taken, self.wait = action, self.delays[self.situation, action] + 1
        self.wait -= 1
        luck = 1 - (self.np_random.random() < self.rarity) / self.rarity  # its mean is 0
        payment = self.means[self.situation, self.taken] + luck * self.misleads[self.situation, self.taken]
        return (
            self.show(self.situation, self.taken, self.wait),
            self.unit * payment * (not self.wait),
            not self.wait,
            False,
            {},
        )


def is_solved(seed):
    """Whether the default agent finds the best action in every situation."""
    problem = Solvable(seed)
    model = make_agent(lambda: Solvable(seed), seed=seed, device="cpu").learn(problem.steps)
    firsts = np.array([problem.show(situation) for situation in range(len(problem.best))])
    return np.array_equal(model.predict(firsts, deterministic=True)[0], problem.best)
