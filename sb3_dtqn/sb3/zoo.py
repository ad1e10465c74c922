"""The RL Zoo has no plugin hook, builds its parsers inside its commands, and keeps its useful parts private."""

import argparse
import glob
import importlib
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from huggingface_sb3 import EnvironmentName
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, TPESampler
from rl_zoo3 import exp_manager, get_latest_run_id
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.sb3.subproc import DetachedVecEnv

CONFIGS = Path(exp_manager.__file__).with_name("hyperparams")


def rebound(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of the function that sees these in place of its module's globals. The module stays as it is."""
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
    """A setting that is written as Python, with the names that the zoo offers it, such as ``nn`` and ``th``."""
    return eval(code, {**vars(exp_manager), **names})


def latest_run_number(folder: Path, env_id: str) -> int:
    return get_latest_run_id(glob.escape(str(folder)), EnvironmentName(env_id))  # it takes the folder for a pattern


def make_pruner(name: str, **flags: Any) -> BasePruner:
    return ExperimentManager._create_pruner(SimpleNamespace(**flags), name)  # type: ignore[arg-type]


def make_sampler(name: str, **flags: Any) -> BaseSampler:
    if name == "tpe":  # the zoo's would stop modelling the settings together once one trial had drawn none
        return TPESampler(n_startup_trials=flags["n_startup_trials"], seed=flags["seed"], multivariate=True, group=True)
    return ExperimentManager._create_sampler(SimpleNamespace(**flags), name)  # type: ignore[arg-type]


class Experiment(ExperimentManager):
    """The zoo's reading of one entry: the algorithm's ``arguments``, its ``callbacks``, and environments.

    :param entry: it is used up
    :param trained_agent: a model whose run's ``VecNormalize`` statistics carry on
    :param options: those of ``ExperimentManager``
    """

    def __init__(
        self, algo: str, env_id: str, entry: dict[str, Any], log_folder: str, trained_agent: str = "", **options: Any
    ) -> None:
        super().__init__(argparse.Namespace(), algo, env_id, log_folder, **options)
        # With no model, the zoo would look for statistics in the working directory.
        # They are a pickle, so it mustn't look beside a .safetensors file either.
        self.trained_agent = trained_agent if trained_agent.lower().endswith(".zip") else os.path.join(os.devnull, "no")
        if options.get("vec_env_type") == "subproc":
            self.vec_env_class = DetachedVecEnv
        self.arguments, self.env_wrapper, self.callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(entry)
        self.eval_env_kwargs = {**self.env_kwargs, **(options.get("eval_env_kwargs") or {})}

    def make_env(
        self, n_envs: int, monitor_dir: Path | None = None, evaluation: bool = False, base: Callable | None = None
    ) -> VecEnv:
        """:param base: stands in for SB3's ``make_vec_env``, beneath the entry's vector wrappers"""
        self.save_path = str(monitor_dir)
        create = rebound(ExperimentManager.create_envs, **({"make_vec_env": base} if base else {}))
        return create(self, n_envs, eval_env=evaluation, no_log=monitor_dir is None)

    def optimize(self, samplers: Mapping[str, Callable[..., dict[str, Any]]]) -> None:
        """The zoo's own ``-optimize``, drawing each trial's settings from these."""
        self._hyperparams = self.arguments
        objective = rebound(ExperimentManager.objective, HYPERPARAMS_SAMPLER=samplers)
        vars(self)["objective"] = lambda trial: objective(self, trial)
        self.hyperparameters_optimization()
