"""From a run's settings to its environments, callbacks and model."""

import importlib
import os
import warnings
from collections.abc import Iterable
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import torch as th
from rl_zoo3.utils import ALGOS, get_class_by_name
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecEnv

import sb3_dtqn
from sb3_dtqn.agents.layout import is_agent_file
from sb3_dtqn.agents.pretrained import start_from_agent
from sb3_dtqn.agents.threaded import threaded_factory
from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback
from sb3_dtqn.callbacks.loss_switch import LossSwitchCallback
from sb3_dtqn.config.entry import SCHEDULES
from sb3_dtqn.config.packaged import register
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.envs.usable import prepared
from sb3_dtqn.learning.settings import warn_of_short_run
from sb3_dtqn.nets.auto import AutoPolicy
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.sb3 import zoo
from sb3_dtqn.typed import copied


class _ShortRunWarning(BaseCallback):
    """For stock DQN and QR-DQN. ``DTQN`` warns by itself."""

    def _on_training_start(self) -> None:
        if self.locals["reset_num_timesteps"]:
            warn_of_short_run(self.model, self.locals["total_timesteps"])

    def _on_step(self) -> bool:
        return True


class Builder:
    """Makes the parts of one run, and writes nothing unless it is given a folder.

    :param options: for the zoo's ``ExperimentManager``
    """

    def __init__(self, spec: RunSpec, **options: Any) -> None:
        register()
        for package in spec.gym_packages:
            importlib.import_module(package)
        if spec.num_threads > 0:
            th.set_num_threads(spec.num_threads)
        elif spec.clock == "cpu":  # PyTorch's threads spin while they wait for each other, and this clock counts that
            th.set_num_threads(1)
        set_random_seed(spec.seed)
        entry = {key: _with_classes(key, value) for key, value in spec.entry.given.items()}
        entry["n_timesteps"] = spec.n_timesteps
        for key in SCHEDULES:
            if isinstance(entry.get(key), str):  # unlike the zoo's, this line stops at zero when a run overshoots
                entry[key] = LinearSchedule(float(entry[key].removeprefix("lin_")), 0.0, 1.0)
        schedules = {key: entry.pop(key) for key in list(entry) if callable(entry[key]) and key in SCHEDULES}
        options.update(seed=spec.seed, verbose=0, device=spec.device, eval_env_kwargs=copied(spec.eval_env_kwargs))
        options.update(vec_env_type=spec.vec_env.replace("ale", "dummy"))
        self.experiment = zoo.Experiment(spec.algo, spec.env, entry, spec.log_folder, spec.trained_agent, **options)
        self.experiment.env_wrapper = partial(_made_usable, self.experiment.env_wrapper)
        self.spec = spec
        self.algorithm: Any = ALGOS[spec.algo]
        self.callbacks, self.arguments = self.experiment.callbacks, self.experiment.arguments
        self.arguments.update(schedules)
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

    def make_env(self, n_envs: int | None = None, folder: Path | None = None, append: bool = False) -> VecEnv:
        """The training environment. With a folder, it starts monitor files there, or appends to them."""
        spec, experiment, base = self.spec, self.experiment, None
        if append:
            experiment.monitor_kwargs = {**experiment.monitor_kwargs, "override_existing": False}
        if spec.vec_env == "ale":
            base = threaded_factory(spec.env, spec.entry.env_wrapper, max(spec.num_threads, 0) or None)
        return experiment.make_env(n_envs or experiment.n_envs, folder, base=base)

    def give_evaluation_env(self, callbacks: Iterable[BaseCallback]) -> EpisodeEvalCallback | None:
        """To the first of them that evaluates, which it returns."""
        for callback in callbacks:
            if isinstance(callback, EpisodeEvalCallback):
                callback.eval_env = callback.eval_env or self.experiment.make_env(self.spec.n_eval_envs, None, True)
                return callback
        return None

    def make_model(self, env: VecEnv, **overrides: Any) -> Any:
        spec = self.spec
        board = os.path.join(spec.tensorboard_log, spec.env_name) if spec.tensorboard_log else None
        arguments = dict(env=env, seed=spec.seed, device=spec.device, verbose=spec.verbose, tensorboard_log=board)
        arguments.update({**self.arguments, **overrides})
        if not spec.trained_agent:
            return self.algorithm(**arguments)
        if is_agent_file(spec.trained_agent):
            return start_from_agent(spec, self.algorithm, arguments, announce=not overrides)  # not while checking
        for name in ("policy", "policy_kwargs"):  # the network is the model's own
            arguments.pop(name, None)
        try:
            return self.algorithm.load(spec.trained_agent, **arguments)
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{spec.trained_agent} doesn't load as --algo {spec.algo} with {spec.conf_file}: "
                f"give the --algo and --conf-file that it was trained with ({error})"
            ) from error


def _made_usable(own_wrapper: Any, env: Any) -> Any:
    """After the entry's own wrappers, which may need or encode what would be left out."""
    return prepared(own_wrapper(env) if own_wrapper else env)


def _with_classes(key: Any, value: Any) -> Any:
    """Reads what a file can only name: ``sb3_dtqn.DTQNExtractor``, ``nn.Tanh`` or ``dict(net_arch=[8])``."""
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
