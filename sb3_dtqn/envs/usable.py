"""Converts observations to a form that SB3 can vectorise and store."""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_dtqn.checks import check_count, check_limit
from sb3_dtqn.envs.guard import guarded
from sb3_dtqn.envs.gymnasium_vector import GymnasiumVecEnv
from sb3_dtqn.envs.masks import FinalMasks, with_mask_of
from sb3_dtqn.envs.unseen import UnseenWrapper
from sb3_dtqn.graph_space import GraphSpace
from sb3_dtqn.spaces import (
    MAX_TOKENS,
    ListSpace,
    OneOfSpace,
    as_stored,
    check_tokens,
    is_numeric,
    is_sprites,
    key_of,
    leaves,
    parts_of,
)

MAX_LENGTH = 256
_EDGES_PER_NODE, _MOST_EDGES = 16, 1_000_000


class PadLists(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """The wrapper that ``usable_observations`` applies. Apply it yourself to allow longer lists or larger graphs.

    :param max_length: the most items that a list, or nodes that a graph, may have. By default it is 256, or the
        number of actions of a ``Discrete`` space if that is larger.
    :param max_edges: the most edges that a graph may have. By default it is 16 times ``max_length``.
    """

    def __init__(self, env: gym.Env, max_length: int | None = None, max_edges: int | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_length=max_length, max_edges=max_edges)
        gym.Wrapper.__init__(self, env)
        if max_length is None:
            max_length = min(max(MAX_LENGTH, int(np.max(getattr(env.action_space, "n", 0)))), MAX_TOKENS)
        check_count("max_length", max_length)
        check_tokens("max_length", max_length)
        self.max_length, self.max_edges, space = max_length, max_edges, env.observation_space
        if max_edges is None:
            max_edges = _EDGES_PER_NODE * max_length
        check_count("max_edges", max_edges)
        check_limit("max_edges", max_edges, _MOST_EDGES, 200 * max_edges)
        parts = {key_of(path): _storable(part, max_length, max_edges) for path, part in leaves(space)}
        if len(parts) < len(list(leaves(space))):
            raise ValueError(f"Two parts of {space} would both be called by the same text: rename one")
        usable = {key: part for key, part in parts.items() if is_numeric(part)}
        if not usable:
            raise ValueError(f"A network reads numbers, and {space} holds none: encode them with a wrapper")
        for key in (key for key in parts if key not in usable):
            warnings.warn(
                f"The observation's {key!r} is left out, as a network can't read a {type(parts[key]).__name__}. "
                "If the agent needs it, encode it as numbers with a wrapper.",
                stacklevel=3,
            )
        nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self.observation_space = spaces.Dict(list(usable.items())) if nested else usable[""]

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return as_stored(self.observation_space, observation), with_mask_of(observation, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, ends, is_cut, info = self.env.step(action)
        return as_stored(self.observation_space, observation), reward, ends, is_cut, with_mask_of(observation, info)


def usable_observations(env: Any) -> Any:
    """The environment with the observations that a network can read, or the same object if nothing needs to change.

    A Sequence or a Graph becomes a padded table, and a OneOf a vector. Parts that hold no numbers, such as text, are
    left out with a warning. Tuples and nested Dicts become one Dict, with keys such as ``"0"`` or ``"arm/angle"``.
    A MultiDiscrete of several axes becomes a Box. No value changes.

    :param env: a Gymnasium environment; for several, pass this function as ``make_vec_env``'s ``wrapper_class``
    """
    return PadLists(env) if isinstance(env, gym.Env) and not _is_usable(env.observation_space) else env


def _is_usable(space: spaces.Space) -> bool:
    parts = parts_of(space)
    return bool(parts) and all(isinstance(key, str) and is_numeric(part) for key, part in parts.items())


def prepared(env: Any) -> Any:
    """Adds the outermost wrappers that all training and scoring needs. A ``DummyVecEnv`` may be changed in place."""
    check_one_player(env)
    if isinstance(env, gym.vector.VectorEnv):
        return GymnasiumVecEnv(env, prepared)
    if type(env) is DummyVecEnv and not _is_usable(env.observation_space):
        return DummyVecEnv([partial(prepared, each) for each in env.envs])
    if isinstance(env, VecEnv) and isinstance(inner := env.unwrapped, DummyVecEnv):
        inner.envs = [_seen_through(guarded(each)) for each in inner.envs]
    if not isinstance(env, gym.Env):
        return env
    env = usable_observations(guarded(env))
    if env.has_wrapper_attr("action_masks") and not isinstance(env, FinalMasks):
        return FinalMasks(env)
    return _seen_through(env)


def _seen_through(env: gym.Env) -> gym.Env:
    """Makes sure that the outermost wrapper forwards attributes, since SB3's ``set_attr`` sets them only there."""
    return env if isinstance(env, UnseenWrapper) else UnseenWrapper(env)


def check_one_player(env: Any) -> None:
    if hasattr(env, "possible_agents") and not isinstance(env, gym.Env | VecEnv):
        raise ValueError(
            "This is a PettingZoo environment, and an agent here is one player. Wrap it in a gymnasium.Env whose step "
            "makes that player's move and then the others', and returns what that player sees and earns"
        )


def _storable(space: spaces.Space, max_length: int, max_edges: int) -> spaces.Space:
    if isinstance(space, spaces.Graph):
        return GraphSpace(space, max_length, max_edges)
    if isinstance(space, spaces.Sequence) and space.feature_space.is_np_flattenable:
        return ListSpace(space, max_length)
    if isinstance(space, spaces.OneOf) and space.is_np_flattenable:
        return OneOfSpace(space)
    if isinstance(space, spaces.MultiDiscrete) and not is_numeric(space):
        return spaces.Box(space.start, space.start + space.nvec - 1, dtype=space.dtype.type)
    return space


def check_not_normalised(env: VecEnv | None) -> None:
    """Rejects normalised sprites or lists. ``VecNormalize`` keeps the space, so the network couldn't detect them."""
    normalize = None if env is None else unwrap_vec_normalize(env)
    if normalize is None or not normalize.norm_obs:
        return
    space: Any = normalize.observation_space
    for part in [space[key] for key in normalize.norm_obs_keys] if normalize.norm_obs_keys else [space]:
        if is_sprites(part) or isinstance(part, ListSpace):
            raise ValueError(
                "Sprites and lists must reach the network as they are: leave normalize out, or give it norm_obs=False"
            )
