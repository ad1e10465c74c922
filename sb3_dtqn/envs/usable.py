"""Makes any observation one that SB3 can vectorise and store."""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_dtqn.envs.guard import guarded
from sb3_dtqn.envs.masks import FinalMasks
from sb3_dtqn.spaces import is_numeric, key_of, leaves, pick_keys


def usable_observations(env: Any) -> Any:
    """The environment with the observations that a network can read, or the same object if nothing needs to change.

    Parts that hold no numbers, such as text, are left out with a warning. Tuples and nested Dicts become one Dict,
    with keys such as ``"0"`` or ``"arm/angle"``. A MultiDiscrete of several axes becomes a Box. No value changes.

    :param env: a Gymnasium environment; for several, pass this function as ``make_vec_env``'s ``wrapper_class``
    """
    if not isinstance(env, gym.Env):
        return env
    space = env.observation_space
    parts = {key_of(path): part for path, part in leaves(space)}
    usable = {key: _storable(part) for key, part in parts.items() if is_numeric(_storable(part))}
    if not usable:
        raise ValueError(f"A network reads numbers, and {space} holds none: encode them with a wrapper")
    for key in parts:
        if key not in usable:
            warnings.warn(
                f"The observation's {key!r} is left out, as a network can't read a {type(parts[key]).__name__}. "
                "If the agent needs it, encode it as numbers with a wrapper.",
                stacklevel=2,
            )
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return env if usable[""] is space else TransformObservation(env, lambda values: values, usable[""])
    if isinstance(space, spaces.Dict) and all(usable.get(key) is part for key, part in space.items()):
        return env
    return TransformObservation(env, partial(pick_keys, list(usable)), spaces.Dict(list(usable.items())))


def prepared(env: Any) -> Any:
    """The last wrappers of every environment that we train or score in. A ``DummyVecEnv`` is changed in place."""
    if isinstance(env, VecEnv) and isinstance(inner := env.unwrapped, DummyVecEnv):
        inner.envs = [guarded(each) for each in inner.envs]
    if not isinstance(env, gym.Env):
        return env
    env = usable_observations(guarded(env))
    return FinalMasks(env) if env.has_wrapper_attr("action_masks") else env


def _storable(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.MultiDiscrete) and not is_numeric(space):
        return spaces.Box(space.start, space.start + space.nvec - 1, dtype=space.dtype.type)
    return space
