import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

from sb3_dtqn.cli import main

ROOT = Path(__file__).parents[1]
BREAKOUT = "BreakoutNoFrameskip-v4"


def images(*shape, dtype=np.uint8, high=255):
    return gym.spaces.Box(0, high, shape, dtype)


SPACES = {
    "box": gym.spaces.Box(-1, 1, (2, 3)),
    "scalar": gym.spaces.Box(-1, 1, ()),
    "discrete": gym.spaces.Discrete(4),
    "multi_discrete": gym.spaces.MultiDiscrete([2, 3]),
    "tuple": gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Tuple([gym.spaces.MultiBinary(3)])]),
    "grey": images(20, 17),
    "colour": images(16, 24, 3),
    "dict": gym.spaces.Dict(camera=images(3, 16, 16), speed=gym.spaces.Box(-1, 1, (2,))),
}


class Counter(gym.Env):
    """Observes 1, 2, 3... across episodes, and pays ten times what it shows."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length, truncate=False):
        self.length, self.truncate, self.count = length, truncate, 0

    def reset(self, seed=None, options=None):
        self.count += 1
        self.last = self.count + self.length
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.last
        return np.float32([self.count]), 10.0 * self.count, over and not self.truncate, over and self.truncate, {}


class Toy(gym.Env):
    """Random observations, a constant reward, and episodes of a fixed length."""

    def __init__(self, space=None, length=5, reward=1.0):
        self.observation_space = space or gym.spaces.Box(-1, 1, (3,))
        self.action_space = gym.spaces.Discrete(2)
        self.length, self.reward = length, reward

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.reward, self.steps == self.length, False, {}


def small(algorithm=DQN, env="CartPole-v1", policy="MlpPolicy", **kwargs):
    settings = dict(buffer_size=500, learning_starts=20, batch_size=8, target_update_interval=20, seed=0, device="cpu")
    return algorithm(policy, env, **{**settings, **kwargs})


def weights(model):
    return th.cat([parameter.detach().flatten() for parameter in model.q_net.parameters()])


def update(model, batch_size=None):
    """What one more update logs."""
    model.set_logger(Logger(None, []))
    model.train(1, batch_size or model.batch_size)
    return {name.removeprefix("train/"): value for name, value in model.logger.name_to_value.items()}


def python(*arguments, cwd=None, **kwargs):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def with_another_packaged_config(monkeypatch, text):
    """As if a later release had this in dtqn.yml."""
    Path("later").mkdir()
    Path("later/dtqn.yml").write_text(text)
    monkeypatch.setattr("sb3_dtqn.config.packaged.PACKAGED", Path("later").resolve())


def cli(*arguments):
    assert main(list(map(str, arguments))) == 0


def refused(capsys, *arguments):
    """The error that the command ends with."""
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err


def switch_of(model):
    return model.learner.switch if hasattr(model, "learner") else model.loss_switch
