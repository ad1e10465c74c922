"""A config's agent, for Python programs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.checking import make_spec
from sb3_dtqn.config.lookup import split_module
from sb3_dtqn.sb3.callbacks import attach_callbacks

_OPTIONS = ("algo", "device", "verbose", "vec_env", "tensorboard_log")
# The id, entry and packages that each living vector environment was made from.
ORIGINS: WeakKeyDictionary[Any, tuple[str, dict[str, Any], list[str]]] = WeakKeyDictionary()


def make_agent(
    env_id: str | gym.Env | Callable[..., gym.Env], config: str = "dtqn", seed: int | None = None, **overrides: Any
) -> Any:
    """The environment and model that ``sb3-dtqn train`` would make, ready to ``learn``. It writes no files.

    With the same seed and number of steps, it learns the same weights. The config's callbacks run in each ``learn``.

    :param env_id: a registered Gymnasium id, or a function or class that makes a new environment at each call, or one
        environment to train in. Without an id, the config's ``default`` entry is used.
    :param config: a packaged config, such as ``"dqn/vit"``, or the path of a file
    :param overrides: settings that replace the config's, such as ``gamma=0.9`` or ``n_envs=4``; also ``algo``,
        ``device``, ``verbose``, ``vec_env`` and ``tensorboard_log``, which mean what the command's flags mean
    """
    options: dict[str, Any] = {"verbose": 0, **{name: overrides.pop(name) for name in _OPTIONS if name in overrides}}
    if isinstance(env_id, str):
        env_id, options["gym_packages"] = split_module(env_id)
    elif isinstance(env_id, gym.Env) and overrides.setdefault("n_envs", 1) != 1:
        raise ValueError("One environment can't be n_envs of them: give make_agent a function that makes each")
    with with_an_id(env_id) as name:
        builder = Builder(make_spec(name, config, hyperparams=overrides, seed=-1 if seed is None else seed, **options))
        evaluation: Any = builder.give_evaluation_env(builder.callbacks)
        if isinstance(env_id, gym.Env) and evaluation and _is_borrowed(evaluation.eval_env):
            raise ValueError("Evaluating in the one environment would spoil its episodes: give make_agent a function")
        model = builder.make_model(builder.make_env())
    attach_callbacks(model, builder.callbacks)
    ORIGINS[model.get_env()] = name, builder.spec.entry.given, list(builder.spec.gym_packages)
    return model


def _is_borrowed(env: Any) -> bool:
    return isinstance(env, VecEnv) and any(env.env_is_wrapped(_Borrowed))


class _Borrowed(gym.Wrapper):
    """The user's own environment, which checking the settings mustn't close."""

    def close(self) -> None:
        pass


@contextmanager
def with_an_id(env: str | gym.Env | Callable[..., gym.Env]) -> Iterator[str]:
    if isinstance(env, str):
        yield env
    elif isinstance(env, gym.Env):
        own = env.unwrapped.spec
        try:
            with _registered(partial(_Borrowed, env)) as name:
                yield name
        finally:
            env.unwrapped.spec = own
    else:
        with _registered(env) as name:
            yield name


@contextmanager
def _registered(function: Callable[..., gym.Env]) -> Iterator[str]:
    """Lends the function an id, since the zoo knows environments by nothing else."""
    advice = "Give an id, a gymnasium.Env, or a function that makes a new one at each call"
    if not callable(function):
        raise ValueError(f"{function!r} is no id, environment or function. {advice}")
    name = "function/" + re.sub(r"\W", "", getattr(function, "__name__", "env"))

    def make(**kwargs: Any) -> gym.Env:
        env = function(**kwargs)
        if not isinstance(env, gym.Env):
            raise ValueError(f"The function returned an object of type {type(env).__name__}. {advice}")
        if (
            not isinstance(env, _Borrowed) and getattr(env.unwrapped.spec, "entry_point", None) is make
        ):  # Gymnasium has marked it as made here
            raise ValueError(f"The function returned the same environment twice. {advice}")
        return env

    gym.register(name, make, order_enforce=False, disable_env_checker=True)
    try:
        yield name
    finally:
        del gym.registry[name]
