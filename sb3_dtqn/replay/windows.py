"""Replay for ``HistoryWrapper``: only each window's newest step is stored, and windows are rebuilt on sampling."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3.common.type_aliases import TensorDict

from sb3_dtqn.nets.history import MASK, one_step, window_length
from sb3_dtqn.replay.store import Observations, StepStore


class WindowSamples(NamedTuple):
    """A transition for every step of each window. The tensors are (batch, steps, 1)."""

    observations: TensorDict
    actions: th.Tensor
    next_observations: TensorDict
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    next_positions: th.Tensor  # of each step's successor, in the window and the next window laid end to end


class WindowStore(StepStore):
    def __init__(
        self,
        capacity: int,
        n_envs: int,
        windows: dict[str, spaces.Space],
        action: tuple[np.dtype, tuple[int, ...]],
        folder: Path | None,
    ) -> None:
        self.length = window_length(spaces.Dict(windows))
        steps: dict[str, spaces.Space] = {key: one_step(window) for key, window in windows.items()}
        # The oldest transition's window reaches back this much further.
        super().__init__(capacity + self.length - 1, n_envs, steps, action, folder)

    def append(self, obs: Observations, next_obs: Observations, **values: np.ndarray) -> None:
        slid = all(np.array_equal(obs[key][:, 1:], next_obs[key][:, :-1], equal_nan=True) for key in obs)
        just_reset = self.columns["done"][(self.end - 1) % self.capacity]
        if not slid or obs[MASK][just_reset, :-1].any():
            raise ValueError(
                "The window didn't slide by one step, or start empty, so it can't be rebuilt from replay. "
                "Put wrappers that change observations or take steps of their own inside HistoryWrapper"
            )
        newest, next_newest = ({key: rows[:, -1] for key, rows in side.items()} for side in (obs, next_obs))
        super().append(newest, next_newest, **values)

    def observations(self, first: np.ndarray, last: np.ndarray, envs: np.ndarray) -> list[Observations]:
        past, lanes = np.concatenate([first, last])[:, None] + np.arange(1 - self.length, 1), np.tile(envs, 2)
        # A step is in the window if each one after it follows on.
        follows = self.get("follows", past[:, 1:], lanes[:, None])
        valid = np.ones(past.shape, bool)
        valid[:, :-1] = np.logical_and.accumulate(follows[:, ::-1], axis=1)[:, ::-1]
        stored, newest = self.read(("obs", past[valid], lanes.repeat(valid.sum(axis=1))), ("next", last, envs))
        windows, slid = {}, {}
        for key, values in stored.items():
            windows[key], before = np.split(padded(values, valid), 2)
            slid[key] = np.concatenate([before[:, 1:], newest[key][:, None]], axis=1)
        return [windows, slid]


def padded(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The values, one for each true cell of the mask, with zeros in the other cells."""
    result = np.zeros(mask.shape + values.shape[1:], values.dtype)
    result[mask] = values
    return result


def window_returns(
    rewards: np.ndarray, ahead: np.ndarray, terminal: np.ndarray, n_steps: int, gamma: float
) -> dict[str, np.ndarray]:
    """The n-step ``rewards``, ``dones``, ``discounts`` and ``next_positions`` of each step of a window.

    :param rewards: (batch, length + n_steps - 1), from the window's first step on
    :param ahead: (batch, 1), how many steps the next window lies ahead: ``n_steps``, or fewer at an episode's end
    :param terminal: (batch, 1), whether the next window ends in a terminal state
    """
    length = rewards.shape[1] - n_steps + 1
    positions, end = np.arange(length), length - 1 + ahead
    rewards = np.where(np.arange(rewards.shape[1]) < end, rewards, 0)
    successors = np.minimum(positions + n_steps, end)
    return {
        "rewards": sliding_window_view(rewards, n_steps, axis=1) @ gamma ** np.arange(n_steps, dtype=np.float32),
        "dones": (terminal & (successors == end)).astype(np.float32),
        "discounts": gamma ** (successors - positions).astype(np.float32),
        # A successor is valued in the first window if it is there, since that one shows more of its past.
        "next_positions": np.where(successors < length, successors, length + successors - ahead),
    }
