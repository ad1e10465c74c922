"""The time that finding sprites takes beside the emulator's, on every single-player game. Writes results/finder.csv."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from machine import RESULTS, describe_commit, describe_machine

from sb3_dtqn import AtariSprites
from sb3_dtqn.envs.tracking import find_sprites, no_tracks
from sb3_dtqn.spaces import MAX_PIECES, N_COLUMNS, WIDTH

STEPS = 500  # of random play
TWO_PLAYERS = ("Combat", "Joust", "MazeCraze", "Warlords")


def measure(env_id: str) -> dict[str, Any]:
    """The two take turns at each step, so that a change in the machine's speed meets both."""
    env = AtariSprites(gym.make(env_id))
    env.reset(seed=0)  # which compiles the finder
    ale, tracks, steps = env.get_wrapper_attr("ale"), no_tracks(), []
    frames = np.zeros((4, *ale.getScreenDims()), np.uint8)
    for button in np.random.default_rng(0).choice(ale.getMinimalActionSet(), STEPS):
        if ale.game_over():
            ale.reset_game()
        start = time.perf_counter()
        for frame in frames:
            ale.act(button)
            ale.getScreen(frame)
        played = time.perf_counter()
        tracks = find_sprites(frames, tracks, sprites := np.zeros((MAX_PIECES, N_COLUMNS), np.int16))
        steps.append((1e6 * (played - start), 1e6 * (time.perf_counter() - played), (sprites[:, WIDTH] > 0).sum()))
    emulator, finder, count = np.median(steps, axis=0)
    return dict(game=env_id[4:-3], sprites=count, emulator_us=emulator, finder_us=finder, ratio=finder / emulator)


def main() -> None:
    ids = [name for name in gym.registry if name.startswith("ALE/") and name[4:-3] not in TWO_PLAYERS]
    table = pd.DataFrame(map(measure, ids)).round(2)
    table.assign(commit=describe_commit(), machine=describe_machine()).to_csv(RESULTS / "finder.csv", index=False)
    print(table.describe().round(2).to_string())


if __name__ == "__main__":
    main()
