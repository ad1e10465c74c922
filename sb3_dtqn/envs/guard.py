"""Tolerates common quirks in users' environments, and raises clear errors for those that can't be tolerated."""

import warnings
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import AtariEnv
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from stable_baselines3.common.monitor import Monitor

from sb3_dtqn.envs.unseen import UnseenWrapper
from sb3_dtqn.spaces import categories, leaves

_CHECKED_STEPS = 200


class Guard(UnseenWrapper):
    """Checks an environment's first steps in full, and copies all its observations and infos.

    The copies are needed because SB3 keeps observations and writes into infos.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._unchecked, self._warned = _CHECKED_STEPS, False
        self._declared = {name: getattr(env, name) for name in ("observation_space", "action_space")}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ValueError(f"The environment's reset must return (observation, info), not {result!r}")
        for name, declared in self._declared.items():
            now = getattr(self.env, name)
            if now is not declared and _layout(now) != _layout(declared):
                raise ValueError(
                    f"The environment's {name} was {declared}, and its reset has changed that to {now}. A network "
                    "needs one size: if you have configured the environment, reset it once before you hand it over"
                )
        return self._observe(result[0], "reset"), dict(result[1])

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)):
            raise ValueError(
                f"The environment's step must return (observation, reward, terminated, truncated, info), not {result!r}"
            )
        observation, reward, terminated, truncated, info = result
        if self._unchecked:
            self._unchecked -= 1
            for name, value in dict(reward=reward, terminated=terminated, truncated=truncated).items():
                if np.asarray(value).size != 1 or np.asarray(value).dtype.kind not in "biuf":
                    raise ValueError(f"The {name} that the environment's step returns must be one value, not {value!r}")
        info = dict(info)
        if not isinstance(info.get("episode", {}), dict):  # SB3 reserves this key for episode statistics
            info["env_episode"] = info.pop("episode")
        return self._observe(observation, "step"), np.asarray(reward).item(), bool(terminated), bool(truncated), info

    def _observe(self, observation: Any, method: str) -> Any:
        if self._unchecked:
            self._check(self.observation_space, observation, f"The observation from the environment's {method}")
        return deepcopy(observation)

    def _check(self, space: spaces.Space, value: Any, what: str) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                try:
                    inner = value[key]
                except (LookupError, TypeError):
                    raise ValueError(f"{what} lacks {key!r}, which its observation_space has") from None
                self._check(part, inner, f"{what}, at {key!r},")
        elif isinstance(space, spaces.Sequence):
            for item in _items(space, value, what):
                self._check(space.feature_space, item, f"{what}, in its list,".replace(",,", ","))
        elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            self._check_numbers(space, np.asarray(value), what)

    def _check_numbers(self, space: Any, values: np.ndarray, what: str) -> None:
        if values.dtype.kind not in "biuf" or values.squeeze().shape != tuple(n for n in space.shape if n != 1):
            raise ValueError(f"{what} must be numbers of shape {space.shape}, as its space says, not {values!r}")
        with np.errstate(invalid="ignore"):
            stored = values.astype(space.dtype).reshape(space.shape)
        if space.dtype.kind != "f" and (lost := stored != values.reshape(space.shape)).any():
            raise ValueError(
                f"{what} holds {values.reshape(space.shape)[lost].flat[0]}, which the space's dtype {space.dtype} "
                "would change. Declare a Box with dtype=np.float32, or return whole numbers that fit"
            )
        if space.contains(stored) or np.isnan(stored).any():  # training has its own error for NaN
            return
        if not isinstance(space, spaces.Box):
            raise ValueError(f"{what} is {values!r}, which lies outside {space}: widen the space")
        if not self._warned:
            self._warned = True
            warnings.warn(f"{what} is {values!r}, which lies outside {space}: widen the bounds", stacklevel=2)


def _items(space: spaces.Sequence, value: Any, what: str) -> list[Any]:
    is_stacked = space.stack and not isinstance(space.feature_space, spaces.Box)
    try:
        return list(iterate(space.stacked_feature_space, value) if is_stacked else value)
    except (TypeError, LookupError):
        raise ValueError(f"{what} must be a list of items of {space.feature_space}, not {value!r}") from None


def _layout(space: spaces.Space) -> list[Any]:
    """The shapes and categories that a network depends on. Bounds are left out, since they may change."""
    return [(path, part.shape, categories(part)) for path, part in leaves(space)]


def guarded(env: gym.Env) -> gym.Env:
    """Adds a ``Guard``. It goes inside any ``Monitor``, because that is the first wrapper to write into infos."""
    monitor, inner = None, env
    while isinstance(inner, gym.Wrapper) and not isinstance(inner, Guard):
        monitor, inner = inner if isinstance(inner, Monitor) else monitor, inner.env
    if isinstance(inner, Guard | AtariEnv):  # Atari needs no Guard, and is faster without one
        return env
    if monitor is None:
        return Guard(env)
    monitor.env = Guard(monitor.env)
    return env
