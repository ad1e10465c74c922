"""Writes what commit 94120ff stores, for test_94120ff.py to open. Run it with that commit, never with today's code:

    git archive 94120ff --prefix=release/ | tar -x -C /tmp
    PYTHONPATH=/tmp/release python tests/released/write_94120ff.py tests/released/94120ff.tar.xz

It uses only the public interface, so the tests can put the same questions to today's code.
"""

import json
import os
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from sb3_dtqn import DTQN, DTQNCallback, EpisodeEvalCallback, HistoryWrapper, SequentialReplayBuffer
from sb3_dtqn.cli import main
from sb3_dtqn.nets import policies


class Ball(gym.Env):
    """A dot falls down a textured screen. Some episodes end, and others are cut short."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, keys):
        screen, place = gym.spaces.Box(0, 255, (4, 18, 20), np.uint8), gym.spaces.Box(0, 20, (2,))
        spaces = gym.spaces.Dict(screen=screen, place=place, height=gym.spaces.Discrete(12))
        self.keys = keys
        self.observation_space = (
            spaces[keys] if isinstance(keys, str) else gym.spaces.Dict({k: spaces[k] for k in keys})
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.frames = 0, int(self.np_random.integers(3, 17)), np.zeros((4, 18, 20), np.uint8)
        return self._observe(), {}

    def step(self, action):
        self.row, self.column = self.row + 1, int(np.clip(self.column + action - 1, 0, 19))
        return self._observe(), (self.column - 9) / 4, self.np_random.random() < 0.15, self.row == 9, {}

    def _observe(self):
        frame = (np.arange(18)[:, None] * np.arange(20) % 50).astype(np.uint8)
        frame[self.row, self.column] = 255
        self.frames = np.concatenate([self.frames[1:], frame[None]])
        parts = dict(screen=self.frames, place=np.float32([self.row, self.column]), height=self.row)
        return parts[self.keys] if isinstance(self.keys, str) else {key: parts[key] for key in self.keys}


def network(**settings):
    return dict(policy_kwargs=dict(features_extractor_kwargs=dict(dense=(8,), **settings)))


TINY, STEM = dict(width=4, heads=2, depth=1), ((4, 3, 3),)
CONV, HISTORY, FLAT = network(**TINY, stem=STEM), network(**TINY), dict(policy_kwargs=dict(net_arch=[8]))
HL_GAUSS = dict(loss="hl_gauss", value_range=(-6, 6), n_bins=11)
RECIPE = dict(**HL_GAUSS, n_steps=10, gamma=0.98, prioritized_replay=True, terminal_value=-3)
OUR_BUFFER = dict(replay_buffer_class=SequentialReplayBuffer, n_steps=3)
# The algorithm, the policy, what it observes, and its settings.
MODELS = {
    "huber": (DTQN, "MlpPolicy", "place", dict(**FLAT, n_steps=1, dueling=False)),
    "mse": (DTQN, "MlpPolicy", "place", dict(**FLAT, loss="mse", double_q=True, terminal_value=2)),
    "auto": (DTQN, "MultiInputPolicy", ("place", "height"), dict(**FLAT, loss="auto", prioritized_replay=True)),
    "recipe": (DTQN, "CnnPolicy", "screen", dict(**CONV, **RECIPE, random_shift=2)),
    "history": (DTQN, "HistoryPolicy", "place", dict(**HISTORY, n_steps=3, double_q=True)),
    "history_recipe": (DTQN, "HistoryPolicy", ("screen", "place"), dict(**HISTORY, **RECIPE)),
    "vit": (DTQN, policies.ViTPolicy, "screen", dict(**network(**TINY, patch_size=7, gate="gru"), **HL_GAUSS)),
    "projection": (DTQN, policies.ProjectionPolicy, "screen", network(width=4, heads=2, depth=1)),
    "dcqn": (DTQN, policies.DCQNPolicy, "screen", network(stem=((4, 4, 2), (4, 3, 3)))),
    "stock": (DQN, "MlpPolicy", "place", FLAT),
    "stock_conv": (DQN, policies.ConvPolicy, "screen", dict(**CONV, **OUR_BUFFER)),
    "paper_vit": (
        DQN,
        policies.PaperViTPolicy,
        "screen",
        dict(**network(**TINY, patch_size=10, pad=True), **OUR_BUFFER),
    ),
    "paper_projection": (DQN, policies.PaperProjectionPolicy, "screen", network(width=4, heads=2, depth=1)),
    "paper_conv": (DQN, policies.PaperConvPolicy, "screen", CONV),
    "paper_dcqn": (DQN, policies.PaperDCQNPolicy, "screen", network(stem=((4, 6, 6),))),
}

CONFIG = """
CartPole-v1:
  policy: MlpPolicy
  policy_kwargs: {net_arch: [8]}
  n_timesteps: 120
  learning_starts: 20
  buffer_size: 200
  batch_size: 8
  prioritized_replay: true
"""
TASK = "--algo dtqn --conf-file tiny.yml --env CartPole-v1 --device cpu"
EVAL = "eval logs/dtqn/CartPole-v1_1 --eval-episodes 3 --held-episodes 2 --device cpu --json"
COMPARE = f"compare {TASK} --seeds 1 2 --eval-episodes 3 --held-episodes 1 --n-jobs 1 --out study"
TUNE = f"tune {TASK} --n-evaluations 1 --eval-episodes 2 --max-parameters 500 --seed 1 --no-progress -f tuning"


def make_env(name, n_envs=2):
    _, policy, keys, _ = MODELS[name]
    window = dict(wrapper_class=HistoryWrapper, wrapper_kwargs=dict(context_length=4))
    return make_vec_env(lambda: Ball(keys), n_envs, seed=0, **(window if policy == "HistoryPolicy" else {}))


def make_callbacks(name):
    if MODELS[name][0] is DTQN:
        return []
    rules = DTQNCallback(decay_episodes=20, window=10, cooldown=0, flat_tolerance=100)
    return [rules, EpisodeEvalCallback(make_env(name, 1), eval_freq=5, n_eval_episodes=2)]


def q_values(model, name):
    env = make_env(name)
    env.reset()
    observations = [env.step(np.array([0, 2]))[0] for _ in range(3)][-1]
    model.policy.set_training_mode(False)
    return model.q_net(model.policy.obs_to_tensor(observations)[0]).numpy(force=True)


def one_update(name, prepare=lambda model: None):
    """The loss, gradients and priorities that the saved model gets from a fixed batch of its saved buffer."""
    model = MODELS[name][0].load(name, make_env(name), device="cpu", max_grad_norm=1e9)
    model.load_replay_buffer(name)
    prepare(model)
    model.set_logger(Logger(None, []))
    if model.__class__ is DQN:
        make_callbacks(name)[0].init_callback(model)
    np.random.seed(1), th.manual_seed(1)
    model.train(1, 16)
    table = getattr(model.replay_buffer, "priorities", None)
    return {
        "loss": np.array(model.logger.name_to_value["train/loss"]),
        "gradients": th.cat([parameter.grad.flatten() for parameter in model.q_net.parameters()]).numpy(),
        "priorities": np.zeros(0) if table is None else table.values.flatten(),
    }


class CtrlC(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 60:
            os.kill(os.getpid(), signal.SIGINT)
        return True


def write():
    from sb3_dtqn.zoo import launch  # not public, so the tests mustn't need it

    for name, (algorithm, policy, _, settings) in MODELS.items():
        common = dict(buffer_size=60, learning_starts=20, batch_size=8, train_freq=1, target_update_interval=36)
        model = algorithm(policy, make_env(name), 0.01, **common, **settings, seed=0, device="cpu")
        model.learn(100, make_callbacks(name))
        model.save(name)
        model.save_replay_buffer(name)
        np.savez(name, q_values=q_values(model, name), **one_update(name))
        attributes = dict(exploration_rate=model.exploration_rate, loss_switches=getattr(model, "loss_switches", ()))
        Path(f"{name}.json").write_text(json.dumps({**attributes, "evaluations": getattr(model, "evaluations", [])}))

    Path("tiny.yml").write_text(CONFIG)
    run = dict(algo="dtqn", conf_file="tiny.yml", env="CartPole-v1", device="cpu", seed=1, save_freq=25, eval_freq=50)
    launch.train(**run)
    with suppress(KeyboardInterrupt):
        launch.train([CtrlC()], **run)
    for command in (f"{EVAL} scores.json", COMPARE, f"{TUNE} --n-trials 2"):
        assert main(command.split()) == 0


if __name__ == "__main__":
    th.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write()
        archive.add(".")
