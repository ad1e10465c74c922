"""A run's folder: the names of its files, and how to read and write them."""

import importlib
import pickle
import shlex
import sys
from collections import OrderedDict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3 import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.agents import layout
from sb3_dtqn.agents.file import AgentFile
from sb3_dtqn.checkpoints.folder import CheckpointFolder
from sb3_dtqn.checkpoints.state import newest_sound
from sb3_dtqn.config.entry import Entry, apply_flags, listed
from sb3_dtqn.config.file import to_yaml
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.files import atomic_write
from sb3_dtqn.migrations.sprites import upgrade_sprites


class _InertLoader(yaml.SafeLoader):
    """Reads the zoo's Python-tagged YAML as plain data."""

    def construct_python(self, suffix: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return f"{suffix} {node.value}"
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        values = self.construct_sequence(node, deep=True)
        if suffix == "tuple":
            return tuple(values)
        return dict(values[0]) if suffix.endswith("OrderedDict") else values


_InertLoader.add_multi_constructor("tag:yaml.org,2002:python/", _InertLoader.construct_python)


class RunFolder:
    """The names of a run's files, as the zoo lays them out, and their contents.

    :param trusted: whether its settings may build Python objects. Loading a model always runs pickled code.
    """

    def __init__(self, path: str | Path, trusted: bool = True, env_name: str | None = None) -> None:
        """:param env_name: needed for a new run, whose files don't exist yet"""
        self.path, self.loader = Path(path), yaml.UnsafeLoader if trusted else _InertLoader
        found = [env_name] if env_name else [args.parent.name for args in self.path.glob("*/args.yml")]
        if len(found) != 1:
            nearby = [str(run) for run in self.under(self.path)]
            hint = f"Did you mean {' or '.join(nearby[-3:])}?" if nearby else "Give one like logs/dtqn/CartPole-v1_1"
            raise ValueError(f"{self.path} isn't a run folder: it has no <environment>/args.yml. {hint}")
        self.settings_path, self.final_model = self.path / found[0], self.path / f"{found[0]}.zip"
        self.args_file, self.config_file = self.settings_path / "args.yml", self.settings_path / "config.yml"
        self.commands_file, self.statistics_file = (
            self.settings_path / "command.txt",
            self.settings_path / "vecnormalize.pkl",
        )
        self.time_file, self.scores_file = self.path / "time.json", self.path / "scores.json"
        self.evaluations_file, self.buffer_file = self.path / "evaluations.npz", self.path / "replay_buffer.pkl"
        self.checkpoints = CheckpointFolder(self.path)

    @staticmethod
    def under(root: Path) -> list[Path]:
        """The folders of all runs at any depth."""
        return sorted({args.parents[1] for args in root.glob("**/*/args.yml")})

    def _read(self, path: Path, *required: str) -> dict[str, Any]:
        try:
            values = yaml.load(path.read_bytes(), self.loader)
        except (yaml.YAMLError, ValueError, TypeError, IndexError) as error:  # a truncated file can raise any of these
            raise ValueError(f"{path} is damaged or cut off, so restore it: {error}") from error
        missing = [key for key in required if key not in values] if isinstance(values, dict) else ["its settings"]
        if missing:
            raise ValueError(f"{path} is damaged or cut off, so restore it: it lacks {', '.join(missing)}")
        if not isinstance(values.get("env_kwargs") or {}, dict):
            raise ValueError(f"{path} is damaged: env_kwargs must be arguments by name, not {values['env_kwargs']!r}")
        return dict(values)

    @cached_property
    def args(self) -> dict[str, Any]:
        # The zoo sorts the flags, so a file that reaches `verbose` has every flag that playing needs, even if it is
        # truncated. A report, which reads untrusted folders, needs fewer.
        needed = ["seed"] if self.loader is _InertLoader else ["env_kwargs", "gym_packages", "verbose"]
        return self._read(self.args_file, "algo", "env", *needed)

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self._read(self.config_file, *([] if self.loader is _InertLoader else ["policy"]))
        return upgrade_sprites(config, self.args["env"]) if self.args.get("sb3_dtqn_format") == 1 else config

    @property
    def spec(self) -> RunSpec:
        return RunSpec(entry=Entry.stored(apply_flags(self.config, self.args)), **RunSpec.among(self.args))

    def write(self, spec: RunSpec) -> None:
        """Saves the run's settings, and appends the current command line to its ``command.txt``."""
        settings, flags = (OrderedDict(sorted(each.items())) for each in (spec.entry.given, spec.as_flags()))
        earlier = f"{self.commands_file.read_text('utf-8')}\n" if self.commands_file.exists() else ""
        texts = earlier + shlex.join(sys.orig_argv), to_yaml(settings), to_yaml(flags)
        # args.yml is written last, since its presence marks the folder as a run.
        for path, text in zip((self.commands_file, self.config_file, self.args_file), texts, strict=True):
            with atomic_write(path) as file:
                file.write(text.encode(errors="backslashreplace"))
        print(f"Log path: {self.path}")

    def save_statistics(self, model: BaseAlgorithm) -> None:
        if (normalize := model.get_vec_normalize_env()) is not None:
            with atomic_write(self.statistics_file) as file:
                pickle.dump(normalize, file)

    @property
    def model_steps(self) -> list[int]:
        """The steps of the models that were saved during training."""
        names = (path.stem.split("_")[2] for path in self.path.glob("rl_model_*_steps.zip"))
        return [int(step) for step in names if step.isdigit()]

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return {**(self.config.get("env_kwargs") or {}), **(self.args["env_kwargs"] or {})}

    def model_path(self, best: bool = False, step: int | None = None) -> Path:
        """The path of the best model, a given step's model, or the final one. An unfinished run gives its newest."""
        if best or step is not None:
            path = self.path / "best_model.zip" if step is None else self.checkpoints.model_path(step)
        elif not self.final_model.exists() and self.checkpoints.steps():
            path = self.checkpoints.model_path(newest_sound(self.checkpoints, model_only=True)["step"])
        else:
            path = self.final_model
        if not path.is_file():
            models = ", ".join(sorted(model.name for model in self.path.glob("*.zip"))) or "none"
            raise ValueError(f"{self.path} has no {path.name}. Its models: {models}")
        return path

    def load_model(self, path: Path, device: str = "auto", env: VecEnv | None = None) -> BaseAlgorithm:
        """:param env: a changed environment. An agent that picks from a list adapts to its number of actions."""
        return ALGOS[self.args["algo"]].load(path, env, device=device, buffer_size=1)

    def import_packages(self) -> None:
        for package in self.args["gym_packages"]:
            importlib.import_module(package)

    def make_env(self, **env_kwargs: Any) -> VecEnv:
        """One environment like those that the run trained on."""
        self.import_packages()
        env_kwargs = {**self.env_kwargs, **env_kwargs}
        hyperparams, stats_path = get_saved_hyperparams(str(self.settings_path), test_mode=True)
        # In training the zoo treats None as unset, but it fails on None when it loads a run's settings.
        hyperparams = {"normalize": False, **{key: value for key, value in hyperparams.items() if value is not None}}
        hyperparams["env_wrapper"] = wrappers_of(self)
        return create_test_env(
            self.args["env"], stats_path=stats_path, should_render=False, hyperparams=hyperparams, env_kwargs=env_kwargs
        )


def wrappers_of(run: RunFolder | AgentFile) -> list[Any]:
    """The run's own wrappers followed by ``prepared``, which every training environment gets whatever its config."""
    return [*listed(run.config.get("env_wrapper") or None), "sb3_dtqn.envs.usable.prepared"]


def open_trained(
    path: str | Path, gym_packages: Collection[str] = (), env_id: str | None = None
) -> RunFolder | AgentFile:
    """Opens a run's folder or an agent's file. Only for a file may ``env_id`` differ from the one it trained on."""
    if layout.is_agent_file(path):
        return _open_agent(path, gym_packages, env_id)
    if Path(path).is_file():
        raise ValueError(f"{path} is neither a run's folder nor an agent's file, whose name ends in .safetensors")
    for package in gym_packages:
        importlib.import_module(package)
    run = RunFolder(path)
    if env_id and env_id != run.args["env"]:
        raise ValueError(f"{path} was trained with --env {run.args['env']}: leave out --env")
    return run


def _open_agent(path: str | Path, gym_packages: Collection[str], env_id: str | None) -> AgentFile:
    """Opens an agent's file. ``--env my_module:MyClass`` may name the class of an environment that has no id."""
    modules = [importlib.import_module(package) for package in gym_packages]
    homes = [module.__name__ for module in modules if env_id and callable(getattr(module, env_id, None))]
    if not (env_id and homes):
        return AgentFile(path, gym_packages, env_id)
    if versions := [spec.id for spec in gym.registry.values() if spec.id.startswith(f"{env_id}-v")]:
        raise ValueError(f"{env_id} has an id, so name that: --env {homes[-1]}:{versions[-1]}")
    if env_id not in gym.registry:  # the zoo's `enjoy` takes only an id
        gym.register(env_id, f"{homes[-1]}:{env_id}", disable_env_checker=True)
    agent, (record, _) = AgentFile(path, gym_packages, env_id), layout.read(path)
    if record.env == layout.NO_ENV:  # it trained without an id, so its stored env_kwargs belong to this class
        agent.env_kwargs = dict(record.settings.get("env_kwargs") or {})
    return agent
