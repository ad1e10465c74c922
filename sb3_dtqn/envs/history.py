"""The episode's recent past as an observation, so that policies with memory stay stateless."""

from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_dtqn.checks import check_count, check_memory
from sb3_dtqn.envs.masks import with_mask_of
from sb3_dtqn.spaces import ACTION, IMAGE, MASK, REWARD, VECTOR, check_tokens, is_picture, window_length

Window = dict[str, np.ndarray]


def _leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    """The non-nested spaces inside any nesting of Tuples and Dicts, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*path, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise ValueError(
            f"HistoryWrapper takes Box, Discrete, MultiDiscrete and MultiBinary spaces, alone or in a Tuple or Dict, "
            f"not {space}: drop or encode that part with a wrapper"
        )


class HistoryWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Shows the last steps of the episode: what was seen, and the action and reward that led to it.

    The observation is a Dict of arrays of ``context_length`` rows, with the newest step last:
    ``image_0``, ``image_1``... for images, ``vector`` for all else (flattened, with discrete values one-hot),
    ``previous_action`` (one-hot), ``previous_reward`` and ``history_mask``. Rows before the episode began are zero.

    :param env: a single environment; for several, pass this class as ``make_vec_env``'s ``wrapper_class``
    :param context_length: how many steps the window holds, the current one included
    """

    def __init__(self, env: gym.Env, context_length: int) -> None:
        if not isinstance(env, gym.Env):
            raise ValueError(
                f"HistoryWrapper wraps one Gymnasium environment, not a {type(env).__name__}. Use gym.make(ID), or "
                "make_vec_env(ID, n_envs, wrapper_class=HistoryWrapper, wrapper_kwargs=dict(context_length=16)). "
                "For Atari, wrap AtariPreprocessing(gym.make(ID))"
            )
        if window_length(env.observation_space):
            raise ValueError("This environment is under HistoryWrapper already: wrap it once")
        check_count("context_length", context_length)
        check_tokens("context_length", context_length)
        gym.utils.RecordConstructorArgs.__init__(self, context_length=context_length)
        gym.Wrapper.__init__(self, env)
        leaves = list(_leaves(env.observation_space))
        # A Box keeps four arrays of its own shape, and the window is a fifth.
        step_bytes = 5 * sum(spaces.flatdim(space) for _, space in leaves)
        check_memory(f"context_length={context_length} with these observations", int(context_length) * step_bytes)
        self._images = [(path, space) for path, space in leaves if is_picture(space)]
        self._vectors = [(path, space) for path, space in leaves if not is_picture(space)]

        def rows(*shape: int, low: float = -np.inf, high: float = np.inf, dtype: Any = np.float32) -> spaces.Box:
            return spaces.Box(low, high, (context_length, *shape), dtype)

        window = {ACTION: rows(spaces.flatdim(env.action_space)), REWARD: rows(), MASK: rows(low=0, high=1)}
        if self._vectors:
            window[VECTOR] = rows(sum(spaces.flatdim(space) for _, space in self._vectors))
        for number, (_, image) in enumerate(self._images):
            assert isinstance(image, spaces.Box)
            # With no channel axis, SB3 would take the window itself for one image and transpose it.
            shape = image.shape if len(image.shape) > 2 else (1, *image.shape)
            low, high = min(float(image.low.min()), 0), float(image.high.max())
            window[f"{IMAGE}{number}"] = rows(
                *shape, low=low, high=high, dtype=np.uint8 if image.dtype == bool else image.dtype
            )
        self.observation_space = spaces.Dict(list(window.items()))
        self._window = self._empty = {key: np.zeros(space.shape, space.dtype) for key, space in window.items()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Window, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._window = self._empty
        return self._slide(observation, action=0, reward=0), with_mask_of(observation, info)

    def step(self, action: Any) -> tuple[Window, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        window = self._slide(observation, spaces.flatten(self.action_space, action), reward)
        return window, reward, terminated, truncated, with_mask_of(observation, info)

    def _slide(self, observation: Any, action: Any, reward: SupportsFloat) -> Window:
        def part(path: tuple[Any, ...]) -> Any:
            value = observation
            for key in path:
                value = value[key]
            return value

        step: dict[str, Any] = {ACTION: action, REWARD: reward, MASK: 1}
        if self._vectors:
            step[VECTOR] = np.concatenate([spaces.flatten(space, part(path)) for path, space in self._vectors])
        step.update({f"{IMAGE}{number}": part(path) for number, (path, _) in enumerate(self._images)})
        # New arrays each step, since the caller may keep the old ones.
        self._window = {key: np.concatenate([rows[1:], rows[:1]]) for key, rows in self._window.items()}
        for key, value in step.items():
            self._window[key][-1] = value
        return dict(self._window)
