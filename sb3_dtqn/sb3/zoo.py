"""Hooks into the RL Zoo, which has no plugin API, builds parsers inside its commands and keeps useful parts private."""

import argparse
import glob
import importlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from huggingface_sb3 import EnvironmentName
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, TPESampler
from rl_zoo3 import exp_manager, get_latest_run_id
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3.common.vec_env import VecEnv

CONFIGS = Path(exp_manager.__file__).with_name("hyperparams")


def rebound(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of the function in which ``names`` override its module's globals. The module itself isn't changed."""
    assert names.keys() <= function.__globals__.keys(), f"{function} has changed: this zoo isn't supported"
    scope = {**function.__globals__, **names}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def call_command(command: str, parse: Callable[[argparse.ArgumentParser], argparse.Namespace], **names: Any) -> None:
    """Runs the zoo's ``train`` or ``enjoy`` on the flags that ``parse`` gives."""

    class Parser(argparse.ArgumentParser):
        def parse_args(self) -> argparse.Namespace:  # type: ignore[override]
            return parse(self)

    function = getattr(importlib.import_module(f"rl_zoo3.{command}"), command)
    rebound(function, argparse=SimpleNamespace(ArgumentParser=Parser), **names)()


def add_flags(parser: argparse.ArgumentParser, command: str, without: Collection[str] = ()) -> None:
    """Gives the parser the flags of the installed zoo's ``train`` or ``enjoy``."""

    def copy(theirs: argparse.ArgumentParser) -> argparse.Namespace:
        for action in theirs._actions:
            if action.dest not in without:
                parser._add_action(action)
        raise StopIteration

    with suppress(StopIteration):
        call_command(command, copy)


def evaluate(code: str, **names: Any) -> Any:
    """Evaluates a setting that is written as Python, with the zoo's names in scope, such as ``nn`` and ``th``."""
    return eval(code, {**vars(exp_manager), **names})


def latest_run_number(folder: Path, env_id: str) -> int:
    return get_latest_run_id(glob.escape(str(folder)), EnvironmentName(env_id))  # the zoo globs the folder's name


def make_pruner(name: str, **flags: Any) -> BasePruner:
    return ExperimentManager._create_pruner(SimpleNamespace(**flags), name)  # type: ignore[arg-type]


def make_sampler(name: str, **flags: Any) -> BaseSampler:
    # The zoo omits group=True, so its sampler stops modelling the settings jointly once a trial has sampled none.
    if name == "tpe":
        return TPESampler(n_startup_trials=flags["n_startup_trials"], seed=flags["seed"], multivariate=True, group=True)
    return ExperimentManager._create_sampler(SimpleNamespace(**flags), name)  # type: ignore[arg-type]


class Tuner(ExperimentManager):
    """The zoo's own ``-optimize``, in environments that we make.

    :param make_env: takes the number of environments, and the keyword ``evaluation``
    :param options: passed to ``ExperimentManager``
    """

    def __init__(
        self, algo: str, env_id: str, log_folder: str, make_env: Callable[..., VecEnv], **options: Any
    ) -> None:
        super().__init__(argparse.Namespace(), algo, env_id, log_folder, optimize_hyperparameters=True, **options)
        self.make_env = make_env

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        return self.make_env(n_envs, evaluation=eval_env)

    def optimize(self, arguments: dict[str, Any], n_envs: int, callbacks: Any, sample: Callable[..., Any]) -> None:
        """Runs the search. Each trial uses ``arguments``, overridden by the settings that ``sample`` draws for it."""
        self._hyperparams, self.n_envs, self.specified_callbacks = arguments, n_envs, callbacks
        if self.n_evaluations is None:
            self.n_evaluations = max(1, self.n_timesteps // 100_000)  # as the zoo does
        registered, HYPERPARAMS_SAMPLER[self.algo] = HYPERPARAMS_SAMPLER[self.algo], sample
        try:
            self.hyperparameters_optimization()
        finally:
            HYPERPARAMS_SAMPLER[self.algo] = registered
