"""Which actions are legal, from an environment's ``action_masks()``, its info or its observation."""

import operator
import warnings
from typing import Any, SupportsFloat

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from sb3_dtqn.actions import Choices
from sb3_dtqn.envs.unseen import UnseenWrapper
from sb3_dtqn.envs.vector import WorkerVecEnv
from sb3_dtqn.sb3.playing import calling_loop

_METHOD, _FINAL = "action_masks", "final_action_masks"
NO_MASKS = (
    "This agent masks its actions, but the environment has no method action_masks(), and no action_mask in its info "
    "or observation. Give it one, with True for each action that is legal now, or pass action_masking=False"
)
MASK_KEYS = ("action_mask", "action_masks")


class FinalMasks(UnseenWrapper):
    """Keeps the legal actions of the state where a time limit cuts an episode, before a ``VecEnv`` resets it."""

    def action_masks(self) -> Any:
        masks = self.env.get_wrapper_attr(_METHOD)
        return masks() if callable(masks) else masks

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, _FINAL: _flat(self.action_masks())}
        return observation, reward, terminated, truncated, info


def _flat(mask: Any) -> np.ndarray:
    """One environment's mask, which may have a part for each choice."""
    return np.hstack([np.ravel(part) for part in mask]) if isinstance(mask, tuple | list) else np.array(mask).ravel()


def with_mask_of(observation: Any, info: dict[str, Any]) -> dict[str, Any]:
    """For a wrapper that is about to reshape an observation beyond recognition."""
    own = [key for key in MASK_KEYS if isinstance(observation, dict) and key in observation]
    return {**{key: _flat(observation[key]) for key in own}, **info}


def _has_method(env: VecEnv) -> bool:
    if isinstance(env.unwrapped, SubprocVecEnv | WorkerVecEnv):  # whose get_attr would pickle the whole environment
        return env.has_attr(_METHOD)
    try:
        return all(map(callable, env.get_attr(_METHOD)))
    except Exception:  # a batched VecEnv of the user's may answer None to any name, or refuse in any way
        return False


def as_masks(masks: Any, n_envs: int, choices: Choices) -> np.ndarray:
    """Checked booleans, (n_envs, columns)."""
    is_ragged = isinstance(masks, list) and len(set(map(np.shape, masks))) > 1
    rows, n_columns = np.asarray([] if is_ragged else masks), choices.n_columns
    shapes = [(n_envs, n_columns), *([(n_columns,)] if n_envs == 1 else [])]
    if rows.shape not in shapes or (rows.dtype != bool and not np.isin(rows, (0, 1)).all()):
        raise ValueError(
            f"Action masks must hold True or False for each of the {n_columns} actions of each of the {n_envs} "
            f"environments, not {masks!r}. If those are no masks, pass action_masking=False"
        )
    rows = rows.astype(bool).reshape(n_envs, n_columns)
    if not (playable := rows[:, choices.options].any(axis=-1).all(axis=-1)).all():
        raise ValueError(
            f"No action is legal in environment {playable.argmin()}, though its episode hasn't ended. "
            "Return terminated=True in such a state, or allow an action that passes"
        )
    return rows


def masks_in(holder: Any, choices: Choices, row: int | None = None) -> np.ndarray | None:
    """The mask in an info or an observation, or in that row of a batch of observations, if it has one that fits."""
    for key in MASK_KEYS if isinstance(holder, dict) else ():
        if (mask := holder.get(key)) is not None:
            mask = _flat(mask if row is None else mask[row])
            if mask.size == choices.n_columns:
                return mask
            warnings.warn(
                f"{key} is ignored, as it has {mask.size} values for {choices.n_columns} actions", stacklevel=2
            )
    return None


class MaskReader:
    """Finds the masks of a vector environment wherever it keeps them."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.choices, self.asks = env, Choices(env.action_space), _has_method(env)
        self.normalize, self.resets = unwrap_vec_normalize(env), list(env.unwrapped.reset_infos)

    @property
    def missed_a_reset(self) -> bool:
        """Whether someone else, such as an evaluation, has played in the environment since its last step was noted."""
        return not all(map(operator.is_, self.resets, self.env.unwrapped.reset_infos))

    def note_resets(self) -> None:
        self.resets = list(self.env.unwrapped.reset_infos)

    def offers_any(self, observations: Any) -> bool:
        holders = observations, *self.env.unwrapped.reset_infos
        return self.asks or any(key in holder for holder in holders if isinstance(holder, dict) for key in MASK_KEYS)

    def keep_final_masks(self) -> None:
        """Adds ``FinalMasks`` to the environments that run in this process."""
        if self.asks and isinstance(inner := self.env.unwrapped, DummyVecEnv):
            inner.envs = [each if isinstance(each, FinalMasks) else FinalMasks(each) for each in inner.envs]

    def find(self, observations: Any, infos: Any = None, dones: Any = None) -> np.ndarray | None:
        """What is legal (n_envs, columns) after a reset, or after the step with these infos. None without masks."""
        if self.asks:
            return as_masks([_flat(mask) for mask in self.env.env_method(_METHOD)], self.env.num_envs, self.choices)
        rows, self.resets = [], list(self.env.unwrapped.reset_infos)
        observations = observations if self.normalize is None else self.normalize.get_original_obs()
        for i, at_reset in enumerate(self.resets):
            mask = masks_in(at_reset if infos is None or dones[i] else infos[i], self.choices)
            rows.append(masks_in(observations, self.choices, i) if mask is None else mask)
        if all(row is None for row in rows) and all(masks_in(info, self.choices) is None for info in infos or ()):
            return None
        rows = [self.everything()[0] if row is None else row for row in rows]
        return as_masks(rows, len(rows), self.choices)

    def read(self, observations: Any, infos: Any = None, dones: Any = None) -> np.ndarray:
        """For an agent that needs masks. An environment may give none at a reset."""
        masks = self.find(observations, infos, dones)
        if masks is None and infos is not None and not np.any(dones):
            raise ValueError(NO_MASKS)
        return self.everything() if masks is None else masks

    def everything(self) -> np.ndarray:
        return np.ones((self.env.num_envs, self.choices.n_columns), bool)

    def successors(self, before: np.ndarray, now: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """The masks of the states that a step led to. Where an episode was cut, ``now`` is the next episode's."""
        masks = now.copy()
        for i in (i for i, info in enumerate(infos) if info.get("TimeLimit.truncated")):
            last: Any = infos[i].get("terminal_observation")
            holders = infos[i], last if self.normalize is None else self.normalize.unnormalize_obs(last)
            found = [infos[i].get(_FINAL), *(masks_in(holder, self.choices) for holder in holders)]
            if (final := next((mask for mask in found if mask is not None), None)) is None:
                warnings.warn(
                    "The legal actions of an episode's last state were lost in the reset, so those of the state "
                    "before stand in for them. Wrap each environment in sb3_dtqn.envs.masks.FinalMasks to keep them",
                    stacklevel=2,
                )
            masks[i] = before[i] if final is None else final > 0.5
        return masks


def has_masks(env: VecEnv) -> bool:
    """For an environment that is about to be reset anyway, since this may take a step in it."""
    reader = MaskReader(env)
    if reader.asks or reader.find(env.reset()) is not None:
        return True
    observations, _, dones, infos = env.step(reader.choices.best(reader.everything()))
    return reader.find(observations, infos, dones) is not None


def masks_unasked(observations: Any, choices: Choices) -> Any:
    """For a ``predict`` that is given none. It gives None if there are none to be found."""
    if loop := calling_loop():
        env, infos, dones = loop
        return MaskReader(env).read(observations, infos, dones)
    for mask in with_mask_of(observations, {}).values():
        if not mask.size % choices.n_columns and np.isin(mask, (0, 1)).all():
            return mask.reshape(-1, choices.n_columns)
    return None
