"""Writes what commit 43bce1c stores, for test_43bce1c.py to open. Run it with that commit, never with today's code:

    git archive 43bce1c --prefix=release/ | tar -x -C /tmp
    PYTHONPATH=/tmp/release python tests/released/write_43bce1c.py tests/released/43bce1c.tar.xz

It uses only the public interface, so the tests can put the same questions to today's code.
"""

import json
import os
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn import DTQN, load_agent, make_agent, save_agent
from sb3_dtqn.cli import main

BREAKOUT = "BreakoutNoFrameskip-v4"
ITEMS = spaces.Sequence(spaces.Box(0, 9, (3,)), stack=True)
TINY = dict(width=4, heads=2, dense=(8,))
# What each agent sees, its actions, and its policy's arguments.
KINDS = {
    "lists": (ITEMS, spaces.Discrete(4), dict(picks=False, features_extractor_kwargs=dict(TINY, position=(0, 1)))),
    "picks": (spaces.Dict(items=ITEMS, left=spaces.Box(0, 5)), spaces.Discrete(4), dict(picks="items")),
    "guessed": (spaces.Box(-5, 5, (4, 3)), spaces.Discrete(4), {}),
    "masks": (spaces.Discrete(6), spaces.Discrete(4), dict(features_extractor_kwargs=dict(dense=(8,)))),
    "choices": (spaces.Box(-5, 5), spaces.MultiDiscrete([2, 3]), dict(features_extractor_kwargs=dict(dense=(8,)))),
}
NAMES = [*KINDS, "sprites"]
SMALL = dict(n_envs=2, buffer_size=100, learning_starts=20, batch_size=8, n_bins=21, device="cpu")


class Noise(gym.Env):
    """Shows samples of a space, and pays for high actions. Two of the kinds ban one action at a time."""

    def __init__(self, name):
        self.observation_space, self.action_space = deepcopy(KINDS[name][:2])
        self.masked = name in ("masks", "picks")

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(3)))  # few episodes, so that the files compress
        self.steps = 0
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.steps += 1
        ends = self.np_random.random() < 0.25
        return self.observation_space.sample(), 3.0 * np.sum(action) - 2, ends, self.steps == 5, self.info()

    def info(self):
        return {"action_mask": np.arange(4) != self.steps % 4} if self.masked else {}


CONFIG = """
extends: dtqn
atari: &small
  n_timesteps: 160
  n_envs: 2
  learning_starts: 20
  buffer_size: 200
  batch_size: 8
  n_bins: 21
  policy_kwargs: {features_extractor_kwargs: {width: 8, dense: [8]}}
default:
  <<: *small
  policy_kwargs: {features_extractor_kwargs: {dense: [8]}}
"""
TASK = "--conf-file tiny.yml --env Taxi-v4 --device cpu"
EVAL = "--eval-episodes 2 --held-episodes 1 --max-steps 60 --device cpu --json"
COMPARE = f"compare {TASK} --seeds 1 2 --eval-episodes 2 --held-episodes 1 --n-jobs 1 --out study"
TUNE = f"tune {TASK} --n-evaluations 1 --eval-episodes 2 --max-parameters 50000 --seed 1 --no-progress -f tuning"


def env_of(name):
    return BREAKOUT if name == "sprites" else partial(Noise, name)


def new_agent(name):
    network = dict(features_extractor_kwargs=dict(width=8, dense=(8,))) if name == "sprites" else KINDS[name][2]
    network = {"features_extractor_kwargs": TINY, **network}
    return make_agent(env_of(name), seed=0, policy_kwargs=network, **SMALL)


def answers(model):
    """What it is shown after a few fixed steps in its first environment, and the Q-values that it gives that."""
    env = model.get_env()
    env.seed(0)
    env.reset()
    for _ in range(20):
        observations = env.step(np.ones((env.num_envs, *env.action_space.shape), int))[0]
    model.policy.set_training_mode(False)
    seen = np.hstack([np.ravel(part[0]) for part in parts(observations)])
    return dict(seen=seen, q_values=model.q_net(model.policy.obs_to_tensor(observations)[0]).numpy(force=True)[0])


def parts(values):
    return list(values.values()) if isinstance(values, dict) else [values]


def contents(buffer):
    """All of its steps."""
    arrays = {name: getattr(buffer, name) for name in ("actions", "rewards", "dones", "timeouts")}
    for name in ("observations", "next_observations"):
        arrays[name] = np.hstack([part.ravel() for part in parts(getattr(buffer, name))])
    return arrays


class CtrlC(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 80:
            os.kill(os.getpid(), signal.SIGINT)
        return True


def write():
    from sb3_dtqn.runs import launch  # not public, so the tests mustn't need it

    for name in NAMES:
        model = new_agent(name).learn(400)
        model.save(name)
        model.save_replay_buffer(name)
        save_agent(model, f"{name}.safetensors")
        np.savez(name, **answers(model), **contents(model.replay_buffer))
        Path(f"{name}.json").write_text(json.dumps({"reward_scale": model.reward_scale}))
    DTQN("AutoPolicy", "CartPole-v1", policy_kwargs=KINDS["masks"][2], learning_starts=20).learn(40).save("bare")

    Path("tiny.yml").write_text(CONFIG)
    for env in ("Taxi-v4", BREAKOUT):
        run = dict(conf_file="tiny.yml", env=env, device="cpu", seed=1, save_freq=80, eval_freq=-1)
        launch.train(**run)
        with suppress(KeyboardInterrupt):
            launch.train([CtrlC()], **run)
        for command in (f"eval logs/dtqn/{env}_1 {EVAL} {env}.json", f"export logs/dtqn/{env}_1 -o {env}.safetensors"):
            assert main(command.split()) == 0
        np.savez(env, **answers(load_agent(f"{env}.safetensors", device="cpu")))
    for command in (COMPARE, f"{TUNE} --n-trials 2"):
        assert main(command.split()) == 0


if __name__ == "__main__":
    th.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write()
        archive.add(".")
