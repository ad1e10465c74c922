"""Which actions are legal, from an environment's ``action_masks()``."""

import warnings
from typing import Any, SupportsFloat

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_dtqn.actions import Choices
from sb3_dtqn.envs.unseen import UnseenWrapper

_METHOD, _FINAL = "action_masks", "final_action_masks"


class FinalMasks(UnseenWrapper):
    """Keeps the legal actions of the state where a time limit cuts an episode, before a ``VecEnv`` resets it."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, _FINAL: np.array(self.env.get_wrapper_attr(_METHOD)())}
        return observation, reward, terminated, truncated, info


def has_masks(env: VecEnv) -> bool:
    if isinstance(env.unwrapped, SubprocVecEnv):  # whose get_attr would pickle the whole environment
        return env.has_attr(_METHOD)
    try:
        return all(map(callable, env.get_attr(_METHOD)))
    except Exception:  # a batched VecEnv of the user's may answer None to any name, or refuse in any way
        return False


def prepare_masks(env: VecEnv) -> None:
    """Checks that it has masks, and adds ``FinalMasks`` to the environments that run in this process."""
    if not has_masks(env):
        raise ValueError(
            "action_masking=True needs an environment with a method action_masks(), which returns True for each "
            "action that is legal now. Add that method, or pass action_masking=False"
        )
    if isinstance(inner := env.unwrapped, DummyVecEnv):
        inner.envs = [each if isinstance(each, FinalMasks) else FinalMasks(each) for each in inner.envs]


def as_masks(masks: Any, n_envs: int, choices: Choices) -> np.ndarray:
    """Checked booleans, (n_envs, columns)."""
    rows, n_columns = np.asarray(masks), choices.n_columns
    shapes = [(n_envs, n_columns), *([(n_columns,)] if n_envs == 1 else [])]
    if rows.shape not in shapes or (rows.dtype != bool and not np.isin(rows, (0, 1)).all()):
        raise ValueError(
            f"Action masks must hold True or False for each of the {n_columns} actions of each of the {n_envs} "
            f"environments, not {masks!r}"
        )
    rows = rows.astype(bool).reshape(n_envs, n_columns)
    if not (playable := rows[:, choices.options].any(axis=-1).all(axis=-1)).all():
        raise ValueError(
            f"No action is legal in environment {playable.argmin()}, though its episode hasn't ended. "
            "Return terminated=True in such a state, or allow an action that passes"
        )
    return rows


def read_masks(env: VecEnv) -> np.ndarray:
    """The actions that are legal now, as booleans (n_envs, columns)."""
    return as_masks(env.env_method(_METHOD), env.num_envs, Choices(env.action_space))


class MaskReader:
    """Asks the environment once for each state, since working out the legal moves can be slow."""

    observation: Any = None

    def at(self, observation: Any, env: Any) -> np.ndarray:
        if observation is not self.observation:
            self.masks, self.observation = read_masks(env), observation
        return self.masks


def successor_masks(before: np.ndarray, now: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
    """The masks of the states that a step led to. Where an episode was cut, ``now`` is the next episode's."""
    masks = now.copy()
    for i, info in enumerate(infos):
        if info.get("TimeLimit.truncated"):
            if _FINAL not in info:
                warnings.warn(
                    "The legal actions of an episode's last state were lost in the reset, so those of the state "
                    "before stand in for them. Wrap each environment in sb3_dtqn.envs.masks.FinalMasks to keep them",
                    stacklevel=2,
                )
            masks[i] = info.get(_FINAL, before[i])
    return masks


def draw_legal(masks: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The column of one legal action for each row, each as likely as the others."""
    return np.where(masks, random.random(masks.shape), -1).argmax(axis=1)
