"""Writes what commit 91b4e64 stores, for test_91b4e64.py to open. Run it with that commit, never with today's code:

    git archive 91b4e64 --prefix=release/ | tar -x -C /tmp
    PYTHONPATH=/tmp/release python tests/released/write_91b4e64.py tests/released/91b4e64.tar.xz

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
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from sb3_dtqn import DTQN, HistoryWrapper, load_agent, usable_observations
from sb3_dtqn.cli import main

SPACES = {
    "vector": spaces.Box(-5, 5, (3,)),
    "discrete": spaces.Discrete(5, start=2),
    "choices": spaces.MultiDiscrete([3, 4]),
    "rows": spaces.Box(-np.inf, np.inf, (4, 3)),
    "counts": spaces.Box(0, 200, (5, 2), np.int64),
    "board": spaces.Box(0, 3, (3, 3), np.int64),
    "planes": spaces.MultiBinary((4, 4, 2)),
    "image": spaces.Box(0, 255, (2, 18, 20), np.uint8),
}
SPACES["dict"] = spaces.Dict({name: SPACES[name] for name in ("vector", "rows", "board", "image")})
SPACES["tuple"] = spaces.Tuple([SPACES["discrete"], SPACES["rows"]])
SPACES["history"] = SPACES["vector"]

TINY = dict(width=4, heads=2, depth=1, dense=(8,))
RECIPE = dict(loss="hl_gauss", value_range="auto", n_bins=21, n_steps=3, prioritized_replay=True, gap_weight=0.5)
RECIPE |= dict(action_masking=True, habit_noise=0.7, lost_life_value=-3, warm_up_rewards=3)
RECIPE |= dict(action_parts=[[0, 0], [1, 0], [0, 1], [1, 1]])


class Noise(gym.Env):
    """Shows samples of a space, bans one action at a time, and pays rewards of very different sizes."""

    action_space = spaces.Discrete(4)

    def __init__(self, name):
        self.observation_space = deepcopy(SPACES[name])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(3)))  # few episodes, so that the files compress
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        ends = self.np_random.random() < 0.25
        reward = float(action) * (40 if self.np_random.random() < 0.1 else 1)
        return self.observation_space.sample(), reward, ends, self.steps == 5, {"lost_life": ends and action < 2}

    def action_masks(self):
        return np.arange(4) != self.steps % 4


CONFIG = """
extends: dtqn
atari:
  policy_kwargs: {features_extractor_kwargs: {width: 4, stem: [[2, 6, 6]], patch_size: 7, dense: [8]}}
  n_timesteps: 120
  n_envs: 2
  learning_starts: 20
  buffer_size: 200
  batch_size: 8
  n_bins: 21
default:
  policy_kwargs: {features_extractor_kwargs: {dense: [8]}}
  n_timesteps: 120
  learning_starts: 20
  buffer_size: 200
  batch_size: 8
  n_bins: 21
"""
BREAKOUT = "BreakoutNoFrameskip-v4"
TASK = "--conf-file tiny.yml --env CartPole-v1 --device cpu"
EVAL = "--eval-episodes 3 --held-episodes 1 --max-steps 60 --device cpu --json"
COMPARE = f"compare {TASK} --seeds 1 2 --eval-episodes 3 --held-episodes 1 --n-jobs 1 --out study"
ATARI_COMPARE = (
    f"compare --conf-file tiny.yml --env {BREAKOUT} --device cpu --seeds 1 --eval-episodes 2 --held-episodes 1 "
    "--max-steps 60 --n-jobs 1 --out atari_study"
)
TUNE = f"tune {TASK} --n-evaluations 1 --eval-episodes 2 --max-parameters 5000 --seed 1 --no-progress -f tuning"


def make_env(name):
    def make():
        return HistoryWrapper(Noise(name), 4) if name == "history" else usable_observations(Noise(name))

    return make_vec_env(make, 2, seed=0)


def q_values(model, env):
    env.seed(0)
    env.reset()
    observations = [env.step(np.ones(env.num_envs, int))[0] for _ in range(3)][-1]
    model.policy.set_training_mode(False)
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).numpy(force=True)


def one_update(name, prepare=lambda model: None):
    """The loss, gradients and priorities that the saved model gets from a fixed batch of its saved buffer."""
    model = DTQN.load(name, make_env(name), device="cpu", max_grad_norm=1e9)
    model.load_replay_buffer(name)
    prepare(model)
    model.set_logger(Logger(None, []))
    np.random.seed(1), th.manual_seed(1)
    model.train(1, 16)
    return {
        "loss": np.array(model.logger.name_to_value["train/loss"]),
        "gradients": th.cat([parameter.grad.flatten() for parameter in model.q_net.parameters()]).numpy(),
        "priorities": model.replay_buffer.priorities.values.flatten(),
    }


class CtrlC(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 60:
            os.kill(os.getpid(), signal.SIGINT)
        return True


def write():
    from sb3_dtqn.zoo import launch  # not public, so the tests mustn't need it

    for name in SPACES:
        network = dict(dense=(8,)) if name in ("vector", "discrete", "choices") else TINY
        network = dict(network, stem=((4, 3, 3),)) if name == "image" else network
        policy = "HistoryPolicy" if name == "history" else "AutoPolicy"
        common = dict(buffer_size=40, learning_starts=20, batch_size=8, train_freq=1, target_update_interval=36)
        common.update(policy_kwargs=dict(features_extractor_kwargs=network), seed=0, device="cpu")
        model = DTQN(policy, make_env(name), 0.01, **common, **RECIPE).learn(200)
        model.save(name)
        model.save_replay_buffer(name)
        np.savez(name, q_values=q_values(model, make_env(name)), **one_update(name))
        Path(f"{name}.json").write_text(json.dumps({"reward_scale": model.reward_scale}))

    Path("tiny.yml").write_text(CONFIG)
    for env in ("CartPole-v1", BREAKOUT):
        run = dict(conf_file="tiny.yml", env=env, device="cpu", seed=1, save_freq=60, eval_freq=-1)
        launch.train(**run)
        with suppress(KeyboardInterrupt):
            launch.train([CtrlC()], **run)
        for command in (f"eval logs/dtqn/{env}_1 {EVAL} {env}.json", f"export logs/dtqn/{env}_1 -o {env}.safetensors"):
            assert main(command.split()) == 0
        agent = load_agent(f"{env}.safetensors", device="cpu")
        np.save(env, q_values(agent, agent.get_env()))
    for command in (COMPARE, ATARI_COMPARE, f"{TUNE} --n-trials 2"):
        assert main(command.split()) == 0


if __name__ == "__main__":
    th.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write()
        archive.add(".")
