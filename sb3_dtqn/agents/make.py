"""``make_agent``: builds the agent that a config describes, from Python."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import gymnasium as gym
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.checking import checked_model, read_run
from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback
from sb3_dtqn.config.entry import check_booleans
from sb3_dtqn.config.lookup import NO_ID, split_module
from sb3_dtqn.config.spec import naming_places
from sb3_dtqn.envs.usable import check_one_player, prepared
from sb3_dtqn.sb3.callbacks import attach_callbacks

_ADVICE = "Give an id, a gymnasium.Env, a function that makes a new one at each call, or a vector environment"
_OPTIONS = ("algo", "device", "verbose", "vec_env", "tensorboard_log")
# Maps each vector environment to the id, config entry and packages that it was made from.
ORIGINS: WeakKeyDictionary[Any, tuple[str, dict[str, Any], list[str]]] = WeakKeyDictionary()


Ready = gym.Env | gym.vector.VectorEnv | VecEnv


def make_agent(
    env_id: str | Ready | Callable[..., gym.Env], config: str = "dtqn", seed: int | None = None, **overrides: Any
) -> Any:
    """Makes the environment and model that ``sb3-dtqn train`` would, ready to ``learn``. It writes no files.

    With the same seed and number of steps, it learns the same weights. The config's callbacks run in each ``learn``.

    :param env_id: a registered Gymnasium id, or a function or class that makes a new environment at each call, or one
        environment to train in, or a vector environment of SB3's or Gymnasium's. Without an id, the config's
        ``default`` entry is used.
    :param config: a packaged config, such as ``"dqn/vit"``, or the path of a file
    :param overrides: settings that replace the config's, such as ``gamma=0.9`` or ``n_envs=4``; also ``algo``,
        ``device``, ``verbose``, ``vec_env`` and ``tensorboard_log``, which mean what the command's flags mean
    """
    options: dict[str, Any] = {"verbose": 0, "vec_env": "dummy" if isinstance(env_id, Ready) else "auto"}
    options.update({name: overrides.pop(name) for name in _OPTIONS if name in overrides})
    source = EnvSource.of(env_id)
    is_ready = isinstance(env_id, Ready)
    n_ready = source.maker.num_envs if isinstance(source.maker, VecEnv) else 1
    if is_ready and overrides.setdefault("n_envs", n_ready) != n_ready:
        raise ValueError("n_envs can't change an environment that is already made: give a function that makes each")
    options.update(gym_packages=source.packages, seed=-1 if seed is None else seed)
    spec = read_run(source.name, config, hyperparams=overrides, **options)
    with naming_places(spec.entry.given, spec.places, spec.conf_file):
        builder = Builder(spec, source.maker)
        evaluates = any(isinstance(each, EpisodeEvalCallback) and not each.eval_env for each in builder.callbacks)
        if is_ready and evaluates:
            raise ValueError("Evaluating in the one environment would spoil its episodes: give make_agent a function")
        builder.give_evaluation_env(builder.callbacks)
        model = checked_model(builder, builder.make_env())
    attach_callbacks(model, builder.callbacks)
    ORIGINS[model.get_env()] = source.name, spec.entry.given, source.packages
    return model


class EnvSource(NamedTuple):
    """The environment that a user gave, as a name and a way to make it."""

    name: str  # the environment's id, or a placeholder if it has none
    packages: list[str]  # the modules that register that id
    maker: Callable[..., gym.Env] | VecEnv | None = None  # set only if the environment has no id

    @classmethod
    def of(cls, env: str | Ready | Callable[..., gym.Env]) -> "EnvSource":
        check_one_player(env)
        if isinstance(env, gym.vector.VectorEnv | VecEnv):
            return cls(NO_ID + "env", [], prepared(env))
        if isinstance(env, str):
            return cls(*split_module(env))
        if not (callable(env) or isinstance(env, gym.Env)):
            raise ValueError(f"{env!r} is no id, environment or function. {_ADVICE}")
        return cls(NO_ID + re.sub(r"\W", "", getattr(env, "__name__", "env")), [], _Maker(env))


class _Maker:
    """Calls the user's function as ``gym.make`` would, or hands out the user's one environment."""

    def __init__(self, given: gym.Env | Callable[..., gym.Env]) -> None:
        self.__wrapped__ = given
        self.made: WeakValueDictionary[int, gym.Env] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without ``made``, for ``vec_env="subproc"``, where each process makes its own environment."""
        return _Maker, (self.__wrapped__,)

    def __call__(self, max_episode_steps: int | None = None, **kwargs: Any) -> gym.Env:
        if isinstance(self.__wrapped__, gym.Env):
            if kwargs:
                raise ValueError("env_kwargs can't change an environment that is already made: give its class")
            env = self.__wrapped__
        else:
            check_booleans(kwargs, self.__wrapped__)
            env = self._new(self.__wrapped__(**kwargs))
        return env if max_episode_steps is None else TimeLimit(env, max_episode_steps)

    def _new(self, env: Any) -> gym.Env:
        check_one_player(env)
        if not isinstance(env, gym.Env):
            raise ValueError(f"The function returned an object of type {type(env).__name__}. {_ADVICE}")
        if id(env.unwrapped) in self.made:
            raise ValueError(f"The function returned the same environment twice. {_ADVICE}")
        self.made[id(env.unwrapped)] = env.unwrapped
        return env
