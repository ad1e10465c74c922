"""Loads an agent's ``.safetensors`` file, which the commands accept in place of a run's folder."""

import importlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dtqn.agents import layout
from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.layout import NETWORK, restore_statistics, under
from sb3_dtqn.agents.make import ORIGINS, EnvSource
from sb3_dtqn.agents.pretrained import take_experience
from sb3_dtqn.config.entry import Entry, ZooSettings, as_meant, setting_names
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.evaluation.play import EPSILON
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.migrations.envs import without_unseen_lists
from sb3_dtqn.spaces import parts_of

_USUAL_ENVS, _USUAL_RATE = 8, "lin_2.5e-4"  # for further training, if the file doesn't state its own


class AgentFile:
    """An agent's file, with the part of ``RunFolder``'s interface that scoring, watching and exporting use.

    :param gym_packages: modules to import, and whose classes the file may name
    :param env_id: an environment to play in place of the one that the file names
    :param maker: makes that environment, if ``env_id`` isn't a registered id
    """

    def __init__(
        self,
        path: str | Path,
        gym_packages: Collection[str] = (),
        env_id: str | None = None,
        maker: Callable[..., gym.Env] | VecEnv | None = None,
    ) -> None:
        if isinstance(maker, VecEnv) and getattr(unwrap_vec_normalize(maker), "norm_obs", False):
            raise ValueError(
                "An agent's file brings the statistics that it was trained with, so this environment's own would "
                "change what it sees: give it without VecNormalize"
            )
        self.path, self.maker = Path(path), maker
        record, self.tensors = layout.read(path)
        self.moved = bool(env_id) and env_id != record.env
        # The file's env_kwargs apply only to its own environment, so they are dropped for another. If the file names no
        # environment and the user gives a class, that class is assumed to be the original, and they are kept.
        if env_id and self.moved:
            is_its_own = record.env == layout.NO_ENV and isinstance(getattr(maker, "__wrapped__", None), type)
            arguments = record.settings.get("env_kwargs", {}) if is_its_own else {}
            record = replace(record, env=env_id, settings={**record.settings, "env_kwargs": arguments})
        self.record = record
        for package in gym_packages:
            importlib.import_module(package)
        if record.env == layout.NO_ENV:
            raise ValueError(
                f"{path} names no environment, since its own had no id: use load_agent(path, env=...), "
                "or give the command its class or an id, as in --env my_module:MyEnv"
            )
        if maker is None and record.env not in gym.registry:
            packages = " ".join(map(str, record.gym_packages))
            advice = f"If you trust that code, pass --gym-packages {packages}" if packages else "Try --gym-packages"
            raise ValueError(f"{path} plays {record.env}, which isn't a registered environment. {advice}")
        if unknown := sorted(record.settings.keys() - setting_names(record.algo)):
            raise ValueError(f"{path} has settings that this release lacks ({', '.join(unknown)}): upgrade sb3_dtqn")
        self.args = {"env": record.env, "algo": record.algo}
        self.config = record.trusted_settings(path, gym_packages)
        with self._blaming_the_file():
            self.env_kwargs = dict(ZooSettings(**ZooSettings.among(as_meant(self.config))).env_kwargs)

    def model_path(self, best: bool = False, step: int | None = None) -> Path:
        if best or step is not None:
            raise ValueError(f"{self.path} holds one model: leave out --load-best and the checkpoint flags")
        return self.path

    def load_model(self, path: Path, device: str = "auto", env: VecEnv | None = None) -> Any:
        return self.make_model(device, env=env, buffer_size=1)

    def make_model(self, device: str, seed: int = 0, env: VecEnv | None = None, **overrides: Any) -> Any:
        """Builds the model and loads the file's weights. Without ``env``, it makes a single environment for it."""
        env = env or self.make_env()
        with self._blaming_the_file():
            self._check_fit(env)
            model = self._builder(self.env_kwargs).make_model(env, device=device, seed=seed, **overrides)
            layout.check_types(under(NETWORK, self.tensors), model.q_net.state_dict())
            model.q_net.load_state_dict(under(NETWORK, self.tensors))
        model.q_net_target.load_state_dict(model.q_net.state_dict())
        model.num_timesteps, model.exploration_rate = self.record.steps, EPSILON
        if isinstance(model, DTQN):
            with self._blaming_the_file():
                take_experience(model, self.tensors)
            model.progress.end_annealing()
            model.paced_envs = self.config.get("n_envs", _USUAL_ENVS)
            model.keep_pace()
        ORIGINS[model.get_env()] = self.record.env, self.record.settings, self.record.gym_packages
        return model

    def _check_fit(self, env: VecEnv) -> None:
        """Raises if the environment's spaces differ from the agent's in a way that loading the weights won't reveal."""
        self.record.check_sees(env.observation_space)
        for key, part in parts_of(env.observation_space).items():
            own = self.record.observations.get(key, list(part.shape or ()))
            if own != list(part.shape or ()) and prod(own) == prod(part.shape or ()):
                raise ValueError(f"the agent sees observations of shape {tuple(own)}, not {part.shape}")
        if not self.record.plays(env.action_space):
            starts, sizes = zip(*self.record.choices, strict=True)
            raise ValueError(f"the agent makes choices of sizes {sizes} that start at {starts}, not {env.action_space}")

    def make_env(self, **env_kwargs: Any) -> VecEnv:
        return self.make_envs(1, None, env_kwargs)

    def make_envs(self, n_envs: int, monitor_dir: Path | None, env_kwargs: dict[str, Any]) -> VecEnv:
        with self._blaming_the_file():
            env = self._builder({**self.env_kwargs, **env_kwargs}).make_env(n_envs, monitor_dir)
            restore_statistics(normalize := unwrap_vec_normalize(env), self.tensors)
        if normalize is not None:
            normalize.training = False
        return without_unseen_lists(env, self.record.observations)

    def _builder(self, env_kwargs: dict[str, Any]) -> Builder:
        entry = Entry.stored({"learning_rate": _USUAL_RATE, **self.config, "env_kwargs": env_kwargs, "n_timesteps": 1})
        spec = RunSpec(env=self.record.env, algo=self.record.algo, entry=entry, seed=0, verbose=0)
        return Builder(spec, self.maker)

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError, MemoryError) as error:
            cause = "don't suit the environment that was given" if self.moved else "don't rebuild its agent"
            raise ValueError(f"The settings in {self.path} {cause}: {error}") from error


def load_agent(
    path: str | Path, device: str = "auto", seed: int = 0, gym_packages: Collection[str] = (), env: Any = None
) -> Any:
    """Loads the model in a ``.safetensors`` file. Its ``get_env()`` is the environment that it plays.

    Nothing in the file is unpickled, evaluated or imported.

    :param path: a file that ``save_agent`` or ``sb3-dtqn export`` wrote, or a name such as ``"trained/Breakout"``
    :param seed: seeds the game and the global random generators, as a model's ``seed`` does in SB3
    :param gym_packages: modules that you trust, for an agent whose environment, wrappers or network they define
    :param env: an environment to play in place of the agent's own, in any form that ``make_agent`` takes. The file's
        wrappers are added to it.
    """
    path, packages = layout.find_agent(path), [gym_packages] if isinstance(gym_packages, str) else gym_packages
    if env is None:
        return AgentFile(path, packages).make_model(device, seed)
    source = EnvSource.of(env)
    return AgentFile(path, [*packages, *source.packages], source.name, source.maker).make_model(device, seed)
