"""Replay for ``HistoryWrapper``: only each window's newest step is stored, and windows are rebuilt on sampling."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from sb3_dtqn.replay.store import Observations, StepStore
from sb3_dtqn.spaces import MASK, one_step, window_length


class WindowStore(StepStore):
    def __init__(
        self,
        capacity: int,
        n_envs: int,
        windows: dict[str, spaces.Space],
        action: tuple[np.dtype, tuple[int, ...]],
        folder: Path | None,
        extras: Sequence[tuple] = (),
    ) -> None:
        self.length = window_length(spaces.Dict(windows))
        steps: dict[str, spaces.Space] = {key: one_step(window) for key, window in windows.items()}
        super().__init__(capacity, n_envs, steps, action, folder, extras)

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

    def observations(
        self, first: np.ndarray, last: np.ndarray, envs: np.ndarray, cut_lists: bool = False
    ) -> list[Observations]:
        past, lanes = np.concatenate([first, last])[:, None] + np.arange(1 - self.length, 1), np.tile(envs, 2)
        # A past step belongs to the window if every later step continues the same episode.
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
    """Puts the values into the true cells of the mask, and zeros into the other cells."""
    result = np.zeros(mask.shape + values.shape[1:], values.dtype)
    result[mask] = values
    return result
