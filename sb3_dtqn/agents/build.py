"""Builds a run's environments, callbacks and model from its settings."""

import importlib
import os
import warnings
from collections.abc import Callable, Iterable
from math import inf
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from rl_zoo3.utils import ALGOS, get_callback_list, get_class_by_name
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

import sb3_dtqn
from sb3_dtqn.agents.environments import make_environments
from sb3_dtqn.agents.layout import is_agent_file
from sb3_dtqn.agents.pretrained import start_from_agent
from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback
from sb3_dtqn.callbacks.loss_switch import LossSwitchCallback
from sb3_dtqn.config.entry import SCHEDULES, ZooSettings
from sb3_dtqn.config.packaged import register
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.learning.defaults import falling_schedule, without_auto_defaults
from sb3_dtqn.learning.settings import warn_of_short_run
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.sb3 import zoo


class _ShortRunWarning(BaseCallback):
    """Warns if the warm-up takes all of a DQN or QR-DQN run, or all of its exploration. ``DTQN`` warns by itself."""

    def _on_training_start(self) -> None:
        if self.locals["reset_num_timesteps"]:
            warn_of_short_run(self.model, self.locals["total_timesteps"])

    def _on_step(self) -> bool:
        return True


class Builder:
    """Makes the parts of one run, and writes nothing unless it is given a folder.

    :param maker: a function that makes each environment, or a ready vector environment, if the run has no registered id
    """

    def __init__(self, spec: RunSpec, maker: Callable[..., gym.Env] | VecEnv | None = None) -> None:
        register()
        for package in spec.gym_packages:
            importlib.import_module(package)
        if spec.num_threads > 0:
            th.set_num_threads(spec.num_threads)
        elif spec.clock == "cpu":  # PyTorch's threads busy-wait for each other, which the CPU clock would count
            th.set_num_threads(1)
        set_random_seed(spec.seed)
        self.spec, self.maker = spec, maker
        self.algorithm: Any = ALGOS[spec.algo]
        self.callbacks = get_callback_list({"callback": spec.entry.callback})
        given = spec.entry.given
        self.arguments = {key: _as_argument(key, given[key]) for key in given if key not in ZooSettings.model_fields}
        if spec.algo in ("dqn", "ppo") and self.arguments.get("max_grad_norm", 0) is None:
            self.arguments["max_grad_norm"] = inf
        if spec.algo in ("dqn", "qrdqn"):
            self.callbacks.append(_ShortRunWarning())
        if spec.algo == "qrdqn":
            self._lend_network_to_qrdqn()

    def _lend_network_to_qrdqn(self) -> None:
        """QR-DQN has its own head and loss, so it takes only the extractor from one of our DQN policies."""
        policy = self.arguments.get("policy")
        if not (isinstance(policy, type) and issubclass(policy, QPolicy)):
            return
        if issubclass(policy, AutoPolicy):
            raise ValueError("AutoPolicy is for DTQN and DQN: give QR-DQN a features_extractor_class in policy_kwargs")
        own = self.arguments.get("policy_kwargs") or {}
        extractor = {**policy.extractor_kwargs, **own.get("features_extractor_kwargs", {})}
        network = {"features_extractor_class": policy.extractor, "net_arch": [], **own}
        self.arguments.update(policy="CnnPolicy", policy_kwargs={**network, "features_extractor_kwargs": extractor})
        if switches := [callback for callback in self.callbacks if isinstance(callback, LossSwitchCallback)]:
            warnings.warn("QR-DQN has a loss of its own, so LossSwitchCallback is left out", stacklevel=2)
            self.callbacks = [callback for callback in self.callbacks if callback not in switches]

    def make_env(
        self, n_envs: int | None = None, folder: Path | None = None, append: bool = False, evaluation: bool = False
    ) -> VecEnv:
        """Makes the vector environment. Given a folder, it writes monitor files there, or appends to them."""
        maker = self.maker or gym.spec(self.spec.env).make
        return make_environments(self.spec, maker, n_envs or self.spec.entry.n_envs, folder, append, evaluation)

    def give_evaluation_env(self, callbacks: Iterable[BaseCallback]) -> EpisodeEvalCallback | None:
        """Returns the first ``EpisodeEvalCallback``, after giving it an evaluation environment if it has none."""
        for callback in callbacks:
            if isinstance(callback, EpisodeEvalCallback):
                callback.eval_env = callback.eval_env or self.make_env(self.spec.n_eval_envs, evaluation=True)
                return callback
        return None

    def make_model(self, env: VecEnv, **overrides: Any) -> Any:
        spec = self.spec
        board = os.path.join(spec.tensorboard_log, spec.env_name) if spec.tensorboard_log else None
        arguments = dict(env=env, seed=spec.seed, device=spec.device, verbose=spec.verbose, tensorboard_log=board)
        arguments.update({**self.arguments, **overrides})
        whole = without_auto_defaults(arguments) if spec.algo == "dtqn" else arguments
        if not spec.trained_agent:
            return self.algorithm(**whole)
        if is_agent_file(spec.trained_agent):
            return start_from_agent(spec, self.algorithm, whole, announce="verbose" not in overrides)
        for name in ("policy", "policy_kwargs"):  # the network is the model's own
            arguments.pop(name, None)
        try:
            model = self.algorithm.load(spec.trained_agent, **arguments)
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{spec.trained_agent} doesn't load as --algo {spec.algo} with {spec.conf_file}: "
                f"give the --algo and --conf-file that it was trained with ({error})"
            ) from error
        if spec.algo == "dtqn" and "exploration_initial_eps" in arguments:  # the user asks to explore afresh
            model.restart_schedules()
        return model


def _as_argument(key: str, value: Any) -> Any:
    """Converts a setting from its form in a config to the argument that the algorithm takes."""
    if key in (*SCHEDULES, "clip_range_vf") and isinstance(value, str):
        return falling_schedule(value)
    if key == "train_freq" and isinstance(value, list):
        return tuple(value)
    if key == "policy" and isinstance(value, str) and "." in value:
        return get_class_by_name(value)
    if key == "replay_buffer_kwargs" and isinstance(value, str):
        return zoo.evaluate(value)
    return _with_classes(key, value)


def _with_classes(key: Any, value: Any) -> Any:
    """Turns a config's strings into objects: ``sb3_dtqn.DTQNExtractor``, ``nn.Tanh`` or ``dict(net_arch=[8])``."""
    if isinstance(value, str) and (str(key).endswith("_class") or key in ("activation_fn", "policy_kwargs")):
        try:
            value = zoo.evaluate(value, sb3_dtqn=sb3_dtqn)
        except NameError:
            if not ("." in value and value.replace(".", "").isidentifier()):
                raise
            value = get_class_by_name(value)
    if key == "policy_kwargs" and isinstance(value, dict):
        return {inner: _with_classes(inner, item) for inner, item in value.items()}
    return value
