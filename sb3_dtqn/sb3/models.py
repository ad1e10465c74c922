"""Helpers that rely on the private API of SB3's models, policies and buffers."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import polyak_update, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork


def wrap_as_in_training(model: BaseAlgorithm, env: GymEnv) -> VecEnv:
    """Wraps an environment as SB3 does for training: monitored, vectorised and with images channels-first."""
    return model._wrap_env(env)


def with_channels_first(env: VecEnv) -> VecEnv:
    """Transposes images to channels-first, as a model does with its own environment."""
    return BaseAlgorithm._wrap_env(env)


def network_arguments(policy: DQNPolicy) -> dict[str, Any]:
    """The arguments for building a ``QNetwork`` for this policy, with a new features extractor."""
    return policy._update_features_extractor(policy.net_args, features_extractor=None)


def arguments_of(network: QNetwork) -> dict[str, Any]:
    """The arguments that would rebuild this network, sharing its features extractor."""
    return network._get_constructor_parameters()


def count_updates(model: BaseAlgorithm) -> int:
    return model._n_updates


def plan_total(model: BaseAlgorithm, steps: int) -> None:
    """Sets the total that schedules measure progress against, as if ``learn`` had been asked to reach this step."""
    model._total_timesteps = steps


def begin_updates(model: DQN, learning_rate: float | None) -> None:
    """Puts the policy in training mode, and sets and logs the learning rate.

    :param learning_rate: if None, it comes from the model's schedule
    """
    if learning_rate is None:
        learning_rate = model.lr_schedule(model._current_progress_remaining)
    model.policy.set_training_mode(True)
    model.logger.record("train/learning_rate", learning_rate)
    update_learning_rate(model.policy.optimizer, learning_rate)


def count_as_made(model: DQN, updates: int) -> None:
    model._n_updates += updates
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")


def check_first_action(model: BaseAlgorithm) -> None:
    """Rejects actions that don't start at 0 with SB3's own Q-network, which plays its argmax and ignores ``start``."""
    if type(getattr(model, "q_net", None)) is QNetwork and np.any(getattr(model.action_space, "start", False)):
        raise ValueError(
            f"SB3's {type(model.policy).__name__} plays actions from 0, but these are {model.action_space}: "
            "use DTQN with one of its own policies, or renumber them with gymnasium.wrappers.TransformAction"
        )


def sample_on_host(buffer: ReplayBuffer, batch_size: int, env: VecNormalize | None) -> Any:
    """A sample that hasn't been sent to the buffer's device."""
    device, buffer.device = buffer.device, th.device("cpu")
    try:
        return buffer.sample(batch_size, env=env)
    finally:
        buffer.device = device


def saved_attributes(path: Path) -> dict[str, Any]:
    """The plain attributes of a saved model, without loading the model."""
    with zipfile.ZipFile(path) as saved:
        return json.loads(saved.read("data"))


def saved_attribute(path: Path, name: str) -> Any:
    return saved_attributes(path)[name]


def refresh_target(model: DQN, share: float = 1.0) -> None:
    """Moves the target network towards the online network by the fraction ``share * tau``."""
    for online, target in zip(model.q_net.parameters(), model.q_net_target.parameters(), strict=True):
        # Unlike SB3's weighted sum, lerp adds no rounding error where the weights are already equal.
        target.data.lerp_(online.data, share * model.tau)
    polyak_update(model.batch_norm_stats, model.batch_norm_stats_target, 1.0)


def offline_updates(model: DQN, updates: int) -> Iterator[float]:
    """Yields the fraction of updates remaining before each one, for training outside ``learn``.

    As ``learn`` would, it gives the model a logger and refreshes the target network when that is due.
    """
    if not hasattr(model, "_logger"):
        model._logger = Logger(None, [])
    frequency = getattr(model.train_freq, "frequency", 1)
    interval = max(model.target_update_interval * max(model.gradient_steps, 1) // (model.n_envs * frequency), 1)
    for done in range(updates):
        yield 1 - done / updates
        if model._n_updates % interval == 0:
            refresh_target(model)
