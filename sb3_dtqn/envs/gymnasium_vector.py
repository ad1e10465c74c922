"""Adapts a Gymnasium vector environment to SB3's ``VecEnv`` interface."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

_SEPARATE = (SyncVectorEnv, AsyncVectorEnv)  # these support partial resets and calls to each environment's methods


class _Member(gym.Env):
    """A stand-in for one sub-environment, which returns its part of the vector environment's last reset or step."""

    def __init__(self, vector: VectorEnv) -> None:
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        self.last_reset: Any = None
        self.last_step: Any = None

    def reset(self, **kwargs: Any) -> Any:
        return self.last_reset

    def step(self, action: Any) -> Any:
        return self.last_step


class GymnasiumVecEnv(DummyVecEnv):
    """Steps the vector environment, and passes each sub-environment's result through a single environment's wrappers.

    :param wrap: adds those wrappers, which must leave the actions as they are
    """

    def __init__(self, vector: VectorEnv, wrap: Callable[[gym.Env], gym.Env]) -> None:
        self.resets_itself = vector.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
        self.vector = vector = vector if self.resets_itself else _with_partial_resets(vector)
        self.inner: Any = vector.unwrapped
        self.has_masks = isinstance(self.inner, _SEPARATE) and all(self.inner.call("has_wrapper_attr", "action_masks"))
        if self.has_masks and self.resets_itself:
            raise ValueError("AutoresetMode.SAME_STEP loses the last action_masks() of an episode: use another mode")
        self.members = [_Member(vector) for _ in range(vector.num_envs)]
        super().__init__([partial(wrap, Monitor(member)) for member in self.members])

    def reset(self) -> VecEnvObs:
        self._note_reset(*self.vector.reset(seed=self._seeds[0], options=self._options[0] or None))
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        space = self.vector.single_action_space
        empty: Any = create_empty_array(space, self.num_envs)
        actions = concatenate(space, list(self.actions), empty)
        observations, rewards, terminated, truncated, infos = self.vector.step(actions)
        dones = terminated | truncated
        for i, (observation, info) in enumerate(self._shares(observations, infos)):
            if self.resets_itself and dones[i]:
                final = info.pop("final_obs"), info.pop("final_info", {})
                self.members[i].last_reset = observation, info
                observation, info = final
            self.members[i].last_step = observation, rewards[i], terminated[i], truncated[i], info
        if dones.any() and not self.resets_itself:
            self._note_reset(*self.vector.reset(options={"reset_mask": dones}))
        return super().step_wait()

    def _note_reset(self, observations: Any, infos: dict[str, Any]) -> None:
        for member, share in zip(self.members, self._shares(observations, infos), strict=True):
            member.last_reset = share

    def _shares(self, observations: Any, infos: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
        """Each environment's observation and info."""
        each = [_info_of(infos, i) for i in range(self.num_envs)]
        if self.has_masks:
            each = [{**info, "action_mask": m} for info, m in zip(each, self.inner.call("action_masks"), strict=True)]
        return list(zip(iterate(self.vector.observation_space, observations), each, strict=True))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise ValueError(f"These environments belong to a Gymnasium vector environment: set {attr_name} through that")

    def close(self) -> None:
        self.vector.close()


def _with_partial_resets(vector: VectorEnv) -> VectorEnv:
    """Returns a vector environment for the same task that can reset its sub-environments individually.

    By default Gymnasium spends a step on each reset, and that step would be stored as a real transition.
    """
    if isinstance(vector.unwrapped, _SEPARATE) or vector.metadata.get("autoreset_mode") == AutoresetMode.DISABLED:
        return vector
    if vector is vector.unwrapped and vector.spec is not None and vector.spec.entry_point is not None:
        arguments = {**vector.spec.kwargs, "vectorization_mode": "sync"}  # the same task, as separate environments
        return gym.make_vec(replace(vector.spec, kwargs=arguments))
    raise ValueError(
        f"{vector} takes a whole step to reset an environment, which SB3 can't store: make it with "
        "vectorization_mode='sync', or with autoreset_mode=AutoresetMode.SAME_STEP"
    )


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """One sub-environment's info. Gymnasium has an array for each key, and ``_key`` marks which entries are set."""
    own = {}
    for key, values in infos.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        given = infos.get(f"_{key}")
        if not is_flag and (given is None or given[index]):
            own[key] = _info_of(values, index) if isinstance(values, dict) else values[index]
    return own
