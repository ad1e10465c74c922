"""A vector environment as the training loop sees it: actions go in, and a ``Step`` comes out."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dtqn.envs.masks import MaskReader
from sb3_dtqn.envs.vector import WorkerVecEnv, allowed_cores
from sb3_dtqn.sb3.rollouts import is_reshaped


class Step(NamedTuple):
    """One step of all environments, as replay stores it. Each field has a row for each environment."""

    observations: Any
    actions: np.ndarray  # (n_envs, choices)
    rewards: np.ndarray
    next_observations: Any  # where an episode has ended, this is its last observation
    dones: np.ndarray
    infos: list[dict[str, Any]]
    masks: np.ndarray | None  # what was legal in ``observations``, or None for an agent that doesn't mask
    next_masks: np.ndarray | None  # what is legal in ``next_observations``

    @property
    def terminated(self) -> np.ndarray:
        """Where an episode has ended, and wasn't merely cut by a time limit."""
        return self.dones & [not info.get("TimeLimit.truncated") for info in self.infos]


class Environments:
    """Steps a vector environment, and keeps track of the current observations and action masks.

    :param observations: the environments' current observations
    :param original: the same before ``VecNormalize``, if there is one
    :param masking: whether to read masks. With None, they are read if the first reset has any.
    """

    def __init__(self, env: VecEnv, observations: Any, original: Any, masking: bool | None) -> None:
        self.env, self.masking, self.reader = env, masking, MaskReader(env)
        if isinstance(env.unwrapped, WorkerVecEnv):
            env.unwrapped.cores = allowed_cores()
        self.normalize = unwrap_vec_normalize(env)
        # Replay stores raw observations and normalises them when sampling, unless a wrapper stacks the normalised ones.
        self.stores_original = self.normalize is not None and not is_reshaped(self.normalize, env.observation_space)
        self.observations = observations
        self.original = original if self.stores_original else observations
        self.rewards = np.zeros(env.num_envs)  # the last step's rewards, after any normalisation
        self.actions: np.ndarray | None = None  # the actions of the step that is under way
        self.masks: np.ndarray | None = None
        if masking is not False:
            self.reader.keep_final_masks()
            self.masks = self.reader.read(observations) if masking else self.reader.find(observations)
        if self.masks is not None:
            self.masking = True

    def step_async(self, actions: np.ndarray) -> None:
        """:param actions: (n_envs, choices), rows as ``Choices`` defines them"""
        self.env.step_async(self.reader.choices.as_actions(actions))
        self.actions = actions

    def step_wait(self) -> Step:
        actions, self.actions = self.actions, None
        assert actions is not None
        self.observations, self.rewards, dones, infos = self.env.step_wait()
        before, self.original, rewards = self.original, self.observations, self.rewards
        if self.normalize is not None:
            rewards = self.normalize.get_original_reward()
            if self.stores_original:
                self.original = self.normalize.get_original_obs()
        masks, next_masks = self._read_masks(dones, infos)
        self.reader.note_resets()
        return Step(before, actions, rewards, self._successors(dones, infos), dones, infos, masks, next_masks)

    def abandon_step(self) -> None:
        """Finishes a pending step after an error, or a worker's unread reply would be taken for its next reply."""
        if self.actions is not None:
            self.actions = None
            with suppress(Exception):  # the first error is the one to report
                self.env.step_wait()

    def _read_masks(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> tuple[Any, Any]:
        if self.masking is None:
            self.reader.check_none_in(infos)
            self.masking = False
        if self.masks is None:
            return None, None
        before, self.masks = self.masks, self.reader.read(self.observations, infos, dones)
        return before, self.reader.successors(before, self.masks, infos)

    def _successors(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """The true next observations. An environment that is done has been reset, so its last one is in its info."""
        successors = deepcopy(self.original) if dones.any() else self.original
        for i in np.flatnonzero(dones):
            last = infos[i].get("terminal_observation")
            if last is None:
                continue
            if self.normalize is not None and self.stores_original:
                last = self.normalize.unnormalize_obs(last)
            if isinstance(successors, dict):
                for key, values in successors.items():
                    values[i] = last[key]
            else:
                successors[i] = last
        return successors
