"""The time and the memory of an update on long lists, with no settings. Each case runs in a process of its own."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from machine import describe_commit, describe_machine

from sb3_dtqn import DTQN, PadLists

# The items, their columns, the room for them, and the columns that are named as a position.
CASES = [(200, 4, 256, ()), (600, 4, 600, ()), (2_000, 4, 2_000, ()), (200, 4, 256, (0, 1)), (600, 4, 600, (0, 1))]
CASES += [(12, 64, 256, ()), (12, 64, 4_096, ())]


class Items(gym.Env):
    action_space = gym.spaces.Discrete(12)

    def __init__(self, items: int, columns: int) -> None:
        self.observation_space = gym.spaces.Sequence(gym.spaces.Box(0, 1, (columns,)), stack=True)
        self.shape = items, columns

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        return self.np_random.random(self.shape, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.reset()[0], 1.0, False, False, {}


def measure(items: int, columns: int, room: int, position: tuple[int, ...]) -> tuple[float, float]:
    """The CPU seconds of one update, and the most megabytes that the process has held."""
    th.set_num_threads(1)
    network = dict(features_extractor_kwargs={"position": position} if position else {})
    with redirect_stdout(None):
        model = DTQN("AutoPolicy", PadLists(Items(items, columns), room), policy_kwargs=network, device="cpu")
    model.learn(64).train(1, batch_size=1)  # which loads any compiled code
    start, updates = time.process_time(), 1 + 1_000 // items**2 * 5
    model.train(updates)
    return (time.process_time() - start) / updates, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    print(f"{describe_machine()}, commit {describe_commit()}\n")
    print("| Items | Columns | Room | Position | Seconds | MB |\n|--:|--:|--:|---|--:|--:|")
    for case in CASES:
        with ProcessPoolExecutor(1) as process:
            seconds, megabytes = process.submit(measure, *case).result()
        position = "named" if case[3] else "learned"
        print("", *case[:3], position, f"{seconds:.3f}", f"{megabytes:.0f}", "", sep=" | ")


if __name__ == "__main__":
    main()
