"""The tasks of tasks.py, and the settings of each agent on them."""

import importlib
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import torch as th
from rl_zoo3 import ALGOS
from sb3_contrib import MaskablePPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dtqn.config.file import read_config
from sb3_dtqn.config.packaged import find_config
from sb3_dtqn.sb3.zoo import CONFIGS

Settings = dict[str, Any]
Agent = tuple[str, Settings]  # the zoo's name of the algorithm, and a config entry


class BoardCNN(BaseFeaturesExtractor):
    """MinAtar's own network (Young and Tian, arXiv 1903.03176), for boards with their channels last."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 128)
        height, width, channels = space.shape
        cells = 16 * (height - 2) * (width - 2)
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(cells, 128), nn.ReLU()
        )

    def forward(self, boards: th.Tensor) -> th.Tensor:
        return self.layers(boards.permute(0, 3, 1, 2))


def one_hot_view(env: gym.Env) -> gym.Env:
    """MiniGrid's view with a channel for each code, as floats, so that SB3 doesn't take it for a photograph."""
    wrappers = importlib.import_module("minigrid.wrappers")
    env = wrappers.ImgObsWrapper(wrappers.OneHotPartialObsWrapper(env))
    return gym.wrappers.DtypeObservation(env, "float32")


def zoo(algo: str, entry: str, **changes: Any) -> Agent:
    return algo, {**read_config(CONFIGS / f"{algo}.yml")[entry], **changes}


def ours(entry: str = "default", **changes: Any) -> Agent:
    return "dtqn", {**read_config(find_config("dtqn"))[entry], **changes}


def network(**settings: Any) -> Settings:
    return {"policy_kwargs": {"features_extractor_kwargs": settings}}


@dataclass
class Task:
    env: str
    minutes: float
    agents: dict[str, Agent]
    package: str = ""
    episodes: int = 100
    env_kwargs: Settings = field(default_factory=dict)

    def register(self) -> None:
        if self.package and self.env not in gym.registry:
            module = importlib.import_module(self.package)
            if self.package == "minatar.gym":
                module.register_envs()


_OURS = {"DTQN": ours(), "DTQN, no attention": ours(**network(attention=False))}
_BOARD = {"policy": "MlpPolicy", "policy_kwargs": {"features_extractor_class": BoardCNN, "net_arch": []}}
_AS_ATARI = {**_BOARD, "env_wrapper": None, "frame_stack": None}
_FLAT = "gymnasium.wrappers.FlattenObservation"
_RELATION = {"DTQN": ours(**network(ordered=False)), "DTQN, MLP": ours(env_wrapper=_FLAT)}
_MEMORY = "popgym-RepeatFirstEasy-v0"
_WINDOW = ours(_MEMORY)[1]["env_wrapper"][0]["sb3_dtqn.HistoryWrapper"]["context_length"]
_STACK = {"env_wrapper": _FLAT, "frame_stack": _WINDOW}
_PROMPT = {name: ours(_MEMORY)[1][name] for name in ("gamma", "n_steps")}  # each answer is paid at once

# The zoo has no entry for these tasks, nor for MaskablePPO, which gets its short and its long rollouts for PPO.
_MASKED = {
    **_OURS,
    "DQN": zoo("dqn", "LunarLander-v3"),
    "MaskablePPO, short": ("maskable_ppo", zoo("ppo", "CartPole-v1")[1]),
    "MaskablePPO, long": ("maskable_ppo", zoo("ppo", "Acrobot-v1")[1]),
}

_PLACED = dict(position=(0, 1), ordered=False)
_ROUTING = {
    **_MASKED,
    "DTQN, positions": ours(**network(**_PLACED)),
    "DTQN, positions, no attention": ours(**network(**_PLACED, attention=False)),
}

ALGOS["maskable_ppo"] = MaskablePPO
gym.register("Relation-v0", "examples.relation_task:Relation")

TASKS = {
    # A vector has no tokens, so our network there is the one without attention.
    "Acrobot": Task(
        "Acrobot-v1", 2, {"DTQN": ours(), "DQN": zoo("dqn", "Acrobot-v1"), "PPO": zoo("ppo", "Acrobot-v1")}
    ),
    "MinAtar": Task(
        "MinAtar/Breakout-v1",
        2,
        # Atari's warm-up is a hundredth of its run, and DQN makes about 200,000 steps here.
        {
            **_OURS,
            "DQN": zoo("dqn", "atari", **_AS_ATARI, learning_starts=2_000),
            "PPO": zoo("ppo", "atari", **_AS_ATARI),
        },
        "minatar.gym",
    ),
    "DoorKey": Task(
        "MiniGrid-DoorKey-5x5-v0",
        2,
        {
            **_OURS,
            "DTQN, tuned": ours(gamma=0.96, gap_weight=0.7, longest_hold=1, exploration_fraction=0.3),
            "DQN": zoo("dqn", "Acrobot-v1", **_BOARD, env_wrapper="peers.one_hot_view"),
            "PPO": zoo("ppo", "MiniGrid-DoorKey-5x5-v0"),
            "PPO, CNN": zoo(
                "ppo", "MiniGrid-DoorKey-5x5-v0", **_BOARD, env_wrapper="peers.one_hot_view", normalize=False
            ),
        },
        "minigrid",
        episodes=50,
    ),
    "Highway": Task(
        "highway-fast-v0",
        2,
        # The simulator is slow, and CartPole's is the entry whose rollouts are short enough for it.
        {**_OURS, "DQN": zoo("dqn", "LunarLander-v3"), "PPO": zoo("ppo", "CartPole-v1")},
        "highway_env",
        episodes=50,
    ),
    "Salesman": Task("Salesman-v0", 2, _ROUTING, "puzzles", episodes=500),
    "Deliveries": Task("Deliveries-v0", 2, _ROUTING, "puzzles", episodes=500),
    "Minesweeper": Task("Minesweeper-v0", 1, _MASKED, "puzzles", episodes=1_000),
    "Relation, 0.001": Task("Relation-v0", 1, _RELATION, episodes=1_000, env_kwargs={"reward": 0.001}),
    "Relation, 1000": Task("Relation-v0", 1, _RELATION, episodes=1_000, env_kwargs={"reward": 1000}),
    "RepeatFirst": Task(
        _MEMORY,
        1,
        {
            "DTQN": ours(_MEMORY),
            "DTQN, frame stack": ours(_MEMORY, policy="AutoPolicy", **_STACK),
            "DTQN, frame stack, default entry": ours(**_PROMPT, **_STACK),
            # The window also holds past actions and rewards, so this tells what attention itself adds.
            "DTQN, MLP on the window": ours(**_PROMPT, env_wrapper=[*ours(_MEMORY)[1]["env_wrapper"], _FLAT]),
            "RecurrentPPO": zoo("ppo_lstm", "CartPoleNoVel-v1", gamma=_PROMPT["gamma"], env_wrapper=_FLAT),
        },
        "popgym",
    ),
}
