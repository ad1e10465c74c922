"""SequentialReplayBuffer on real Atari frames: bytes, times and memory as it fills and wraps around. Linux only.

Each game is played at random for 4,000 steps, and those steps are added over and over. A frame is only ever
shared with the step before, so repeating them saves no space. The figures replace results/replay.csv.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from machine import RESULTS, describe_commit, describe_machine

from sb3_dtqn import DTQN, HistoryWrapper, SequentialReplayBuffer, make_atari

N_ENVS, RECORDED_STEPS = 8, 4_000


def record(game: str) -> tuple[Any, list[tuple]]:
    env, steps = make_atari(f"{game}NoFrameskip-v4", seed=0), []
    random, observation = np.random.default_rng(0), env.reset()
    for _ in range(RECORDED_STEPS):
        action = random.integers(env.action_space.n, size=1)  # type: ignore[attr-defined]
        following, reward, done, infos = env.step(action)
        reached = infos[0]["terminal_observation"][None] if done[0] else following
        steps.append((observation, reached, action, reward, done))
        observation = following
    return env, steps


def side_by_side(steps: list[tuple]) -> Iterator[list[Any]]:
    """The arguments of ``add`` for several environments at once, each at its own place in it."""
    for start in cycle(range(len(steps))):
        rows = [steps[(start + lane * len(steps) // N_ENVS) % len(steps)] for lane in range(N_ENVS)]
        yield [*(np.concatenate(column) for column in zip(*rows, strict=True)), [{}] * N_ENVS]


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def anonymous_megabytes() -> float:
    """Memory that isn't the page cache."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024 / 1e6


def measure(game: str, capacity: int, marks: list[int]) -> Iterator[dict[str, Any]]:
    env, steps = record(game)
    stream, memory = side_by_side(steps), anonymous_megabytes()
    buffer = SequentialReplayBuffer(capacity, env.observation_space, env.action_space, "cpu", N_ENVS)
    for mark in marks:
        adds = []
        while buffer.store.end * N_ENVS < mark:
            adds.append(milliseconds(partial(buffer.add, *next(stream))))
        samples = []
        for buffer.n_steps in (1, 10):
            samples.append(median(milliseconds(partial(buffer.sample, 32)) for _ in range(300)))
        disk = sum(len(segment.data) for segment in buffer.store.segments.values())
        yield {
            "game": game,
            "capacity": capacity,
            "added": mark,
            # The rows of a buffer that isn't full yet are allocated but untouched.
            "bytes_each": buffer.nbytes / capacity if buffer.full else None,
            "disk_mb": disk / 1e6,
            "memory_mb": anonymous_megabytes() - memory,
            "add_us": 1000 * median(adds[-1000:]) / N_ENVS,
            "sample_32_ms": samples[0],
            "sample_32_with_10_steps_ms": samples[1],
        }


def measure_window(context_length: int, steps: int = 20_000) -> dict[str, Any]:
    env = HistoryWrapper(gym.make("CartPole-v1"), context_length)
    model = DTQN("HistoryPolicy", env, buffer_size=steps, learning_starts=steps, seed=0).learn(steps)
    assert isinstance(model.replay_buffer, SequentialReplayBuffer)
    game = f"CartPole with a window of {context_length}"
    return {"game": game, "capacity": steps, "added": steps, "bytes_each": model.replay_buffer.nbytes / steps}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [
        *measure("SpaceInvaders", 1_000_000, [100_000, 500_000, 1_000_000, 1_250_000]),
        *measure("Centipede", 100_000, [125_000]),
        *measure("Asteroids", 100_000, [125_000]),
        *map(measure_window, (8, 80)),
    ]
    table = pd.DataFrame(rows).round(2)
    print(table.to_string(index=False))
    table.assign(commit=describe_commit(), machine=describe_machine()).to_csv(RESULTS / "replay.csv", index=False)


if __name__ == "__main__":
    main()
