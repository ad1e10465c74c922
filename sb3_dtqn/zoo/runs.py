"""Reading a run folder of the zoo. Its settings and models are trusted input: loading them can run code."""

import importlib
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3 import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_dtqn.checkpoints.folder import CheckpointFolder
from sb3_dtqn.checkpoints.state import newest_sound


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        found = list(self.path.glob("*/args.yml"))
        if len(found) != 1:
            nearby = sorted(str(args.parents[1]) for args in self.path.glob("**/args.yml"))
            hint = (
                f"Did you mean {' or '.join(nearby[-3:])}?"
                if nearby
                else "Give one like logs/dtqn/BreakoutNoFrameskip-v4_1"
            )
            raise ValueError(f"{self.path} isn't a run folder: it has no <environment>/args.yml. {hint}")
        self.settings_path = found[0].parent
        self.final_model = self.path / f"{self.settings_path.name}.zip"
        self.checkpoints = CheckpointFolder(self.path)

    def _read(self, name: str, *required: str) -> dict[str, Any]:
        path = self.settings_path / name
        try:
            values = yaml.load(path.read_bytes(), yaml.UnsafeLoader)  # the zoo writes Python objects into these
        except (yaml.YAMLError, ValueError, TypeError) as error:  # the last two from building a cut-off object
            raise ValueError(f"{path} is damaged or cut off, so restore it: {error}") from error
        if missing := [key for key in required if not isinstance(values, dict) or key not in values]:
            raise ValueError(f"{path} is damaged or cut off, so restore it: it lacks {', '.join(missing)}")
        return dict(values)

    @cached_property
    def args(self) -> dict[str, Any]:
        # The zoo sorts them, so a file that has `verbose` has all that matter.
        return self._read("args.yml", "algo", "env", "env_kwargs", "gym_packages", "verbose")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._read("config.yml", "policy")

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return {**(self.config.get("env_kwargs") or {}), **(self.args["env_kwargs"] or {})}

    def model_path(self, best: bool = False, step: int | None = None) -> Path:
        """The best model, a checkpoint's or the final one; while a run is unfinished, its newest checkpoint's."""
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

    def load_model(self, path: Path, device: str = "auto") -> BaseAlgorithm:
        return ALGOS[self.args["algo"]].load(path, device=device, buffer_size=1)

    def import_packages(self) -> None:
        for package in self.args["gym_packages"]:
            importlib.import_module(package)

    def make_env(self, **env_kwargs: Any) -> VecEnv:
        """One environment like those that the run trained on."""
        self.import_packages()
        env_kwargs = {**self.env_kwargs, **env_kwargs}
        hyperparams, stats_path = get_saved_hyperparams(str(self.settings_path), test_mode=True)
        # The zoo trains with None as if it were left out, but can't read it back.
        hyperparams = {"normalize": False, **{key: value for key, value in hyperparams.items() if value is not None}}
        hyperparams = with_usable_observations(hyperparams)
        return create_test_env(
            self.args["env"], stats_path=stats_path, should_render=False, hyperparams=hyperparams, env_kwargs=env_kwargs
        )


def with_usable_observations(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with the last wrapper of every training environment, which no config needs to name."""
    own = settings.get("env_wrapper") or []
    return {**settings, "env_wrapper": [*(own if isinstance(own, list) else [own]), "sb3_dtqn.envs.usable.prepared"]}


def q_network(model: BaseAlgorithm) -> Any:
    """The network that acts, without its target."""
    return getattr(model, "q_net", getattr(model, "quantile_net", model.policy))


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def describe(model: BaseAlgorithm) -> str:
    """Which network is in use, how large it is and where it runs."""
    extractor, parameters = q_network(model).features_extractor, count_parameters(q_network(model))
    size = f" ({extractor.size})" if hasattr(extractor, "size") else ""
    return f"{type(model).__name__} with {type(extractor).__name__}{size}, {parameters:,} parameters, on {model.device}"
